// Implements RbdImage with librbd, and exports the plug-in's entry point.
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <tuple>
#include <vector>

#include "blocklist.h"
#include "client.h"
#include "directory.h"
#include "encoding.h"
#include "extents.h"
#include "fingerprint.h"
#include "pool.h"
#include "snapshots.h"
#include "space.h"
#include "volume/rbd/image.h"
#include "volume/rbd/own_names.h"
#include "watchers.h"
#include "write_pause.h"

namespace farblock::volume::rbd {
namespace {

void complete(Request& request, int error) {
  static_cast<RbdRequester*>(request.volume)->on_done(request, error);
}

void on_complete(rbd_completion_t completion, void* context) {
  Request& request = *static_cast<Request*>(context);
  const ssize_t returned = rbd_aio_get_return_value(completion);
  rbd_aio_release(completion);
  if (returned < 0) return complete(request, static_cast<int>(-returned));
  const bool cut_short =
      request.operation == block::Op::kRead && std::cmp_less(returned, request.length_bytes);
  complete(request, cut_short ? ENODATA : 0);
}

// A request that changes the image, while librbd has it.
struct Change {
  Change(Request& started, std::shared_ptr<WritePause> counted_in)
      : request(started), pause(std::move(counted_in)) {}

  Request& request;
  std::shared_ptr<WritePause> pause;
};

void on_change_complete(rbd_completion_t completion, void* context) {
  const std::unique_ptr<Change> change(static_cast<Change*>(context));
  change->pause->end_write();
  on_complete(completion, &change->request);
}

int ignore_progress(std::uint64_t /*done*/, std::uint64_t /*total*/, void* /*context*/) {
  return 0;
}

// The lock has gone to another client, or away, since it was looked at.
Result<> check_race(int returned, const char* action) {
  if (returned == -EBUSY || returned == -EAGAIN || returned == -EROFS || returned == -ENOENT) {
    return fail(Errc::kBusy, "cannot {}: another client was quicker", action);
  }
  return check(returned, action);
}

Result<RbdImage::Properties> properties_of(const Client& client, rbd_image_t image,
                                           const RbdSpec& spec) {
  const auto location = location_of(client);
  FARBLOCK_TRY(location);
  std::array<char, 256> id{};
  FARBLOCK_TRY(check(rbd_get_id(image, id.data(), id.size()), "read its id (is it format 1?)"));
  std::uint64_t snapshot = 0;
  if (!spec.snapshot.empty()) {
    FARBLOCK_TRY(
        check(rbd_snap_get_id(image, spec.snapshot.c_str(), &snapshot), "read the snapshot's id"));
  }
  const std::string name = fmt::format("{} {} {}", *location, id.data(), snapshot);
  RbdImage::Properties properties{.identity = XXH64(name.data(), name.size(), 0) | 1,
                                  .id = id.data(),
                                  .location = *location,
                                  .client_id = rados_get_instance_id(client.rados.get()),
                                  .watched = client.watches};
  FARBLOCK_TRY(check(rbd_get_size(image, &properties.size_bytes), "read its size"));
  return properties;
}

class Image final : public RbdImage {
 public:
  Image(Client client, RbdSpec spec) : spec_(std::move(spec)), client_(std::move(client)) {}

  ~Image() override {
    pause_->stop_listening();
    for (const auto& [handle, watch] : watches_) rbd_update_unwatch(handle, watch);
  }

  /// `wanted_id` may be empty.
  Result<> examine(const std::string& wanted_id) {
    for (rbd_image_t handle : {image_, client_.reader.get()}) {
      if (handle == nullptr || !client_.watches) continue;
      std::uint64_t watch = 0;
      FARBLOCK_TRY(check(rbd_update_watch(handle, &watch, on_update, this), "watch it"));
      watches_.emplace_back(handle, watch);
    }
    FARBLOCK_TRY(assign(properties_, properties_of(client_, reader_, spec_)));
    if (!spec_.snapshot.empty()) {
      FARBLOCK_TRY(check(rbd_snap_get_id(image_, spec_.snapshot.c_str(), &snapshot_id_),
                         "read the snapshot's id"));
    }
    if (client_.watches) FARBLOCK_TRY(pause_->listen(client_, properties_.id));
    // A pool takes the name away and then looks for watchers, so one of us sees the other.
    const auto named = leads_to(client_, spec_.image, properties_.id);
    FARBLOCK_TRY(named);
    if (!*named || (!wanted_id.empty() && wanted_id != properties_.id)) {
      return fail(Errc::kNotFound, "it has just been deleted or replaced");
    }
    return {};
  }

  [[nodiscard]] const Properties& properties() const override { return properties_; }

  void start(Request& request) override {
    std::unique_ptr<Change> change;
    if (request.operation != block::Op::kRead) change = std::make_unique<Change>(request, pause_);
    rbd_completion_t completion = nullptr;
    int returned = change ? rbd_aio_create_completion(change.get(), on_change_complete, &completion)
                          : rbd_aio_create_completion(&request, on_complete, &completion);
    if (returned < 0) return complete(request, -returned);
    if (change && pause_->begin_write()) returned = catch_up();
    if (returned >= 0) returned = issue(request, completion);
    if (returned >= 0) {
      std::ignore = change.release();  // To on_change_complete().
      return;
    }
    if (change) pause_->end_write();
    rbd_aio_release(completion);
    complete(request, -returned);
  }

  void watch(std::function<void()> changed) override {
    const std::lock_guard lock(mutex_);
    changed_ = std::move(changed);
  }

  // The two handles hear of growth one after the other.
  Result<std::uint64_t> size_bytes() override {
    pause_->renew_watch();
    if (!client_.watches) FARBLOCK_TRY(check_for_changes());
    std::uint64_t for_writes = 0;
    std::uint64_t for_reads = 0;
    FARBLOCK_TRY(check(rbd_get_size(image_, &for_writes), "read the image's size"));
    FARBLOCK_TRY(check(rbd_get_size(reader_, &for_reads), "read the image's size"));
    return std::min(for_writes, for_reads);
  }

  Result<std::uint64_t> fingerprint(std::uint64_t size_bytes) override {
    return fingerprint_of(client_, properties_.id, size_bytes);
  }

  Result<> backdate() override { return backdate_modification(client_, properties_.id); }

  Result<> grow(std::uint64_t size_bytes) override {
    return check(rbd_resize2(image_, size_bytes, false, ignore_progress, nullptr),
                 "resize the image");
  }

  Result<std::optional<LockOwner>> lock_owner() override {
    const auto owner = lock_owner_of(image_);
    FARBLOCK_TRY(owner);
    if (!*owner) return std::optional<LockOwner>();
    return std::optional(LockOwner{(*owner)->address, (*owner)->id != 0});
  }

  Result<bool> has_lock() override {
    int owns = 0;
    FARBLOCK_TRY(check(rbd_is_exclusive_lock_owner(image_, &owns), "check the image's lock"));
    return owns != 0;
  }

  Result<> lock() override {
    return check_race(rbd_lock_acquire(image_, RBD_LOCK_MODE_EXCLUSIVE), "take the image's lock");
  }

  Result<> unlock() override { return check(rbd_lock_release(image_), "free the image's lock"); }

  Result<> break_lock(const std::string& address) override {
    const int returned = rbd_lock_break(image_, RBD_LOCK_MODE_EXCLUSIVE, address.c_str());
    if (returned == -EACCES || returned == -EPERM) {
      return fail(Errc::kAccessDenied,
                  "Ceph's user may not blocklist the last writer; it needs mon 'profile rbd'");
    }
    return check_race(returned, "break the image's lock");
  }

  Result<> fence(const std::string& address) override {
    return fence_client(client_.rados.get(), address);
  }

  Result<bool> is_fenced(const std::string& address) override {
    return is_fenced_client(client_.rados.get(), address);
  }

  Result<std::string> metadata(const char* name) override {
    std::vector<char> value;
    std::size_t size = 1024;
    int returned = -ERANGE;
    while (returned == -ERANGE) {
      value.resize(size);
      returned = rbd_metadata_get(image_, name, value.data(), &size);
    }
    if (returned == -ENOENT) return std::string();
    FARBLOCK_TRY(check(returned, "read the image's metadata"));
    return std::string(value.data());
  }

  // As rbd_metadata_set() does it, but that then notifies every client of the image, and waits 5 s
  // for one that is silent. No client caches our entries.
  Result<> set_metadata(const char* name, const std::string& value) override {
    const std::string one_pair = encoded32(1) + encoded(name) + encoded(value);
    return change_header(client_, properties_.id, "write the image's metadata",
                         [&](rados_write_op_t write) { call(write, "metadata_set", one_pair); });
  }

  Result<block::ExtentMap> extents(block::Extent range, std::uint32_t block_size_bytes,
                                   std::size_t max_extents) override {
    return extents_of(client_, properties_.id, snapshot_id_, range, block_size_bytes, max_extents);
  }

  Result<std::uint64_t> used_bytes() override {
    return used_bytes_of(client_, properties_.id, snapshot_id_);
  }

  Result<std::uint64_t> free_bytes() override {
    const auto space = space_of(client_, rbd_get_data_pool_id(image_));
    FARBLOCK_TRY(space);
    return space->free_bytes;
  }

  Result<bool> is_lockable() override { return has_features(image_, RBD_FEATURE_EXCLUSIVE_LOCK); }

  Result<bool> lock_owner_is_silent() override {
    const auto owner = lock_owner_of(image_);
    FARBLOCK_TRY(owner);
    if (!*owner) return false;
    const auto answers = ping_watchers(client_, header_object(properties_.id));
    FARBLOCK_TRY(answers);
    return answers->silent.contains((*owner)->id);
  }

  Result<Snapshot> snapshot_during_pause(const std::string& name) override {
    return rbd::snapshot_during_pause(client_, properties_.id, name);
  }

  // Otherwise every client would be asked to freeze its filesystem, and a silent one would fail it.
  Result<> snapshot_under_lock(const std::string& name) override {
    return check(rbd_snap_create2(image_, name.c_str(), RBD_SNAP_CREATE_SKIP_QUIESCE,
                                  ignore_progress, nullptr),
                 "take a snapshot");
  }

  Result<> remove_snapshot(const std::string& name) override {
    return rbd::remove_snapshot(client_, image_, properties_.id, name);
  }

  Result<std::vector<std::string>> unused_snapshots() override {
    return rbd::unused_snapshots(client_, properties_.id);
  }

 private:
  static void on_update(void* context) {
    auto& self = *static_cast<Image*>(context);
    const std::lock_guard lock(self.mutex_);
    if (self.changed_) self.changed_();
  }

  // Some releases of librbd give a write its list of snapshots before they read a changed header.
  [[nodiscard]] int catch_up() const {
    std::uint64_t size_bytes = 0;
    return rbd_get_size(image_, &size_bytes);
  }

  int issue(const Request& request, rbd_completion_t completion) const {
    const std::uint64_t offset = request.offset_bytes;
    const int count = static_cast<int>(request.segments.size());
    switch (request.operation) {
      case block::Op::kRead:
        return rbd_aio_readv(reader_, request.segments.data(), count, offset, completion);
      case block::Op::kWrite:
        return rbd_aio_writev(image_, request.segments.data(), count, offset, completion);
      case block::Op::kDiscard:
        return rbd_aio_discard(image_, offset, request.length_bytes, completion);
      // A discard will not do: librbd skips the parts of one that are not aligned.
      case block::Op::kWriteZeroes:
        return rbd_aio_write_zeroes(image_, offset, request.length_bytes, completion, 0, 0);
      case block::Op::kFlush: break;
    }
    return -EINVAL;
  }

  // Its name is never used again, so one request tells.
  [[nodiscard]] Result<> check_own_snapshot() const {
    const auto header = read_header(client_, properties_.id);
    FARBLOCK_TRY(header);
    if (std::ranges::count(header->snapshots, spec_.snapshot, &Header::Snapshot::name) != 0)
      return {};
    return fail(Errc::kDisconnected, "its snapshot has been removed");
  }

  // A handle that does not watch would read zeros from an image or a snapshot that was removed.
  [[nodiscard]] Result<> check_for_changes() const {
    if (creator_of_snapshot(spec_.snapshot)) return check_own_snapshot();
    const auto fresh = open_handle(client_, spec_);
    if (!fresh && fresh.error().code == Errc::kNotFound) {
      return fail(Errc::kDisconnected, "it has been removed or renamed");
    }
    FARBLOCK_TRY(fresh);
    const auto now = properties_of(client_, fresh->get(), spec_);
    FARBLOCK_TRY(now);
    if (now->identity == properties_.identity && now->size_bytes == properties_.size_bytes)
      return {};
    return fail(Errc::kDisconnected, "it has been resized or replaced");
  }

  std::mutex mutex_;
  std::function<void()> changed_;
  const RbdSpec spec_;
  const Client client_;
  void* const image_ = client_.image.get();
  void* const reader_ = client_.reader ? client_.reader.get() : image_;
  std::vector<std::pair<rbd_image_t, std::uint64_t>> watches_;
  const std::shared_ptr<WritePause> pause_ = std::make_shared<WritePause>();
  Properties properties_;
  std::uint64_t snapshot_id_ = LIBRADOS_SNAP_HEAD;
};

Result<std::unique_ptr<RbdImage>> open_for_volume(const Spec& spec, std::atomic<bool>& connected) {
  auto client = connect(spec, connected);
  FARBLOCK_TRY(client);
  auto image = std::make_unique<Image>(std::move(*client), spec.rbd);
  FARBLOCK_TRY(image->examine(spec.id));
  return std::unique_ptr<RbdImage>(std::move(image));
}

}  // namespace

extern "C" const RbdPlugin farblock_rbd_v3 = {open_for_volume, open_pool_client};

}  // namespace farblock::volume::rbd
