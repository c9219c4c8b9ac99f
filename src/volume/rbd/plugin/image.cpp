// Implements RbdImage with librbd, and exports the plug-in's entry point.
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <vector>

#include "blocklist.h"
#include "client.h"
#include "fingerprint.h"
#include "os/bytes.h"
#include "volume/rbd/image.h"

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

// The lock has gone to another client, or away, since it was looked at.
Result<> check_race(int returned, const char* action) {
  if (returned == -EBUSY || returned == -EAGAIN || returned == -EROFS || returned == -ENOENT) {
    return fail(Errc::kBusy, "cannot {}: another client was quicker", action);
  }
  return check(returned, action);
}

// Ceph's encoding of a count, and of a string.
std::string encoded(std::uint32_t count) { return raw_text_of(Le32(count)); }
std::string encoded(const std::string& text) { return encoded(text.size()) + text; }

Result<RbdImage::Properties> properties_of(const Client& client, rbd_image_t image,
                                           const RbdSpec& spec) {
  std::array<char, 64> cluster{};
  FARBLOCK_TRY(check(rados_cluster_fsid(client.rados.get(), cluster.data(), cluster.size()),
                     "read the cluster's id"));
  std::array<char, 256> id{};
  FARBLOCK_TRY(check(rbd_get_id(image, id.data(), id.size()), "read its id (is it format 1?)"));
  std::uint64_t snapshot = 0;
  if (!spec.snapshot.empty()) {
    FARBLOCK_TRY(
        check(rbd_snap_get_id(image, spec.snapshot.c_str(), &snapshot), "read the snapshot's id"));
  }
  const std::string name =
      fmt::format("rbd {} {} {} {} {}", cluster.data(), rados_ioctx_get_id(client.pool.get()),
                  spec.name_space, id.data(), snapshot);
  RbdImage::Properties properties{.identity = XXH64(name.data(), name.size(), 0) | 1,
                                  .id = id.data(),
                                  .watched = client.watches};
  FARBLOCK_TRY(check(rbd_get_size(image, &properties.size_bytes), "read its size"));
  return properties;
}

class Image final : public RbdImage {
 public:
  Image(Client client, RbdSpec spec) : spec_(std::move(spec)), client_(std::move(client)) {}

  ~Image() override {
    for (const auto& [handle, watch] : watches_) rbd_update_unwatch(handle, watch);
  }

  Result<> examine() {
    for (rbd_image_t handle : {image_, client_.reader.get()}) {
      if (handle == nullptr || !client_.watches) continue;
      std::uint64_t watch = 0;
      FARBLOCK_TRY(check(rbd_update_watch(handle, &watch, on_update, this), "watch it"));
      watches_.emplace_back(handle, watch);
    }
    return assign(properties_, properties_of(client_, reader_, spec_));
  }

  [[nodiscard]] const Properties& properties() const override { return properties_; }

  void start(Request& request) override {
    rbd_completion_t completion = nullptr;
    int returned = rbd_aio_create_completion(&request, on_complete, &completion);
    if (returned < 0) return complete(request, -returned);
    returned = issue(request, completion);
    if (returned >= 0) return;
    rbd_aio_release(completion);
    complete(request, -returned);
  }

  void watch(std::function<void()> changed) override {
    const std::lock_guard lock(mutex_);
    changed_ = std::move(changed);
  }

  // The two handles hear of growth one after the other.
  Result<std::uint64_t> size_bytes() override {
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
    const auto ignore = [](std::uint64_t, std::uint64_t, void*) { return 0; };
    return check(rbd_resize2(image_, size_bytes, false, ignore, nullptr), "resize the image");
  }

  Result<std::optional<LockOwner>> lock_owner() override {
    rbd_lock_mode_t mode{};
    char* address = nullptr;
    std::size_t count = 1;
    const int returned = rbd_lock_get_owners(image_, &mode, &address, &count);
    if (returned == -ENOENT || (returned >= 0 && count == 0)) return std::optional<LockOwner>();
    if (returned == -EBUSY) {
      return fail(Errc::kBusy, "the image has a lock made by hand; see `rbd lock ls`");
    }
    FARBLOCK_TRY(check(returned, "find the owner of the image's lock"));
    LockOwner owner{address};
    rbd_lock_get_owners_cleanup(&address, count);
    FARBLOCK_TRY(assign(owner.alive, is_watching(owner.address)));
    return std::optional(owner);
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
    const std::string one_pair = encoded(1) + encoded(name) + encoded(value);
    return change_header(client_, properties_.id, "write the image's metadata",
                         [&](rados_write_op_t write) {
                           rados_write_op_exec(write, "rbd", "metadata_set", one_pair.data(),
                                               one_pair.size(), nullptr);
                         });
  }

 private:
  static void on_update(void* context) {
    auto& self = *static_cast<Image*>(context);
    const std::lock_guard lock(self.mutex_);
    if (self.changed_) self.changed_();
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

  // A handle that does not watch would read zeros from an image or a snapshot that was removed.
  [[nodiscard]] Result<> check_for_changes() const {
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

  Result<bool> is_watching(const std::string& address) const {
    std::vector<rbd_image_watcher_t> watchers;
    std::size_t count = 8;
    int returned = -ERANGE;
    while (returned == -ERANGE) {
      watchers.resize(count);
      returned = rbd_watchers_list(image_, watchers.data(), &count);
    }
    FARBLOCK_TRY(check(returned, "list the image's clients"));
    const auto matches = [&](const auto& watcher) { return address == watcher.addr; };
    const bool found = std::any_of(watchers.data(), watchers.data() + count, matches);
    rbd_watchers_list_cleanup(watchers.data(), count);
    return found;
  }

  std::mutex mutex_;
  std::function<void()> changed_;
  const RbdSpec spec_;
  const Client client_;
  void* const image_ = client_.image.get();
  void* const reader_ = client_.reader ? client_.reader.get() : image_;
  std::vector<std::pair<rbd_image_t, std::uint64_t>> watches_;
  Properties properties_;
};

Result<std::unique_ptr<RbdImage>> open_for_volume(const Spec& spec, std::atomic<bool>& connected) {
  auto client = connect(spec, connected);
  FARBLOCK_TRY(client);
  auto image = std::make_unique<Image>(std::move(*client), spec.rbd);
  FARBLOCK_TRY(image->examine());
  return std::unique_ptr<RbdImage>(std::move(image));
}

}  // namespace

extern "C" const RbdPlugin farblock_rbd_v3 = {open_for_volume};

}  // namespace farblock::volume::rbd
