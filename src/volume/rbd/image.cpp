// volume/rbd_image.h in librbd's calls, and the plug-in's entry.
#include <algorithm>
#include <array>
#include <mutex>
#include <vector>

#include "client.h"
#include "volume/rbd_image.h"

namespace farblock::volume::rbd {
namespace {

void end(Request& request, int error) {
  static_cast<RbdRequester*>(request.volume)->on_done(request, error);
}

void on_complete(rbd_completion_t completion, void* context) {
  Request& request = *static_cast<Request*>(context);
  const ssize_t returned = rbd_aio_get_return_value(completion);
  rbd_aio_release(completion);
  if (returned < 0) return end(request, static_cast<int>(-returned));
  const bool cut_short =
      request.operation == Operation::kRead && std::cmp_less(returned, request.length_bytes);
  end(request, cut_short ? ENODATA : 0);
}

// The lock has gone to another client, or away, since it was looked at.
Result<> check_race(int returned, const char* action) {
  if (returned == -EBUSY || returned == -EAGAIN || returned == -EROFS || returned == -ENOENT) {
    return fail(Errc::kBusy, "cannot {}: another client was quicker", action);
  }
  return check(returned, action);
}

class Image final : public RbdImage {
 public:
  explicit Image(Client client) : client_(std::move(client)), image_(client_.image.get()) {}

  ~Image() override {
    if (watch_) rbd_update_unwatch(image_, *watch_);
  }

  Result<> examine(const RbdSpec& spec) {
    if (client_.watches) {
      std::uint64_t handle = 0;
      FARBLOCK_TRY(check(rbd_update_watch(image_, &handle, on_update, this), "watch it"));
      watch_ = handle;
    }
    std::array<char, 64> cluster{};
    std::array<char, 256> id{};
    std::uint64_t snapshot = 0;
    FARBLOCK_TRY(check(rados_cluster_fsid(client_.rados.get(), cluster.data(), cluster.size()),
                       "read the cluster's id"));
    FARBLOCK_TRY(check(rbd_get_id(image_, id.data(), id.size()), "read its id (is it format 1?)"));
    if (!spec.snapshot.empty()) {
      FARBLOCK_TRY(check(rbd_snap_get_id(image_, spec.snapshot.c_str(), &snapshot),
                         "read the snapshot's id"));
    }
    facts_.unique_name =
        fmt::format("rbd {} {} {} {} {}", cluster.data(), rados_ioctx_get_id(client_.pool.get()),
                    spec.name_space, id.data(), snapshot);
    return check(rbd_get_size(image_, &facts_.size_bytes), "read its size");
  }

  [[nodiscard]] const Facts& facts() const override { return facts_; }

  void start(Request& request) override {
    rbd_completion_t completion = nullptr;
    int returned = rbd_aio_create_completion(&request, on_complete, &completion);
    if (returned < 0) return end(request, -returned);
    returned = issue(request, completion);
    if (returned >= 0) return;
    rbd_aio_release(completion);
    end(request, -returned);
  }

  void watch(std::function<void()> changed) override {
    const std::lock_guard lock(mutex_);
    changed_ = std::move(changed);
  }

  Result<std::uint64_t> size_bytes() override {
    std::uint64_t size = 0;
    FARBLOCK_TRY(check(rbd_get_size(image_, &size), "read the image's size"));
    return size;
  }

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
    const auto alive = is_watching(owner.address);
    FARBLOCK_TRY(alive);
    owner.alive = *alive;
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
    int returned = blocklist_for_long(address);
    if (returned >= 0) returned = rbd_lock_break(image_, RBD_LOCK_MODE_EXCLUSIVE, address.c_str());
    if (returned == -EACCES || returned == -EPERM) {
      return fail(Errc::kAccessDenied,
                  "Ceph's user may not blocklist the last writer; it needs mon 'profile rbd'");
    }
    return check_race(returned, "break the image's lock");
  }

  Result<std::string> metadata(const char* key) override {
    std::vector<char> value;
    std::size_t size = 1024;
    int returned = -ERANGE;
    while (returned == -ERANGE) {
      value.resize(size);
      returned = rbd_metadata_get(image_, key, value.data(), &size);
    }
    if (returned == -ENOENT) return std::string();
    FARBLOCK_TRY(check(returned, "read the image's metadata"));
    return std::string(value.data());
  }

  Result<> set_metadata(const char* key, const std::string& value) override {
    return check(rbd_metadata_set(image_, key, value.c_str()), "write the image's metadata");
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
      case Operation::kRead:
        return rbd_aio_readv(image_, request.segments.data(), count, offset, completion);
      case Operation::kWrite:
        return rbd_aio_writev(image_, request.segments.data(), count, offset, completion);
      case Operation::kDiscard:
        return rbd_aio_discard(image_, offset, request.length_bytes, completion);
      // A discard will not do: librbd skips the parts of one that are not aligned.
      case Operation::kWriteZeroes:
        return rbd_aio_write_zeroes(image_, offset, request.length_bytes, completion, 0, 0);
      case Operation::kFlush: break;
    }
    return -EINVAL;
  }

  // After Ceph's one hour, a target that is still paused could write again. This has to come
  // before librbd's own entry, because the first one for an address stays.
  [[nodiscard]] int blocklist_for_long(const std::string& address) const {
    constexpr int kSeconds = 30 * 24 * 3600;
    const std::string text = fmt::format(
        R"({{"prefix": "osd blocklist", "blocklistop": "add", "addr": "{}", "expire": {}.0}})",
        address, kSeconds);
    const char* command = text.c_str();
    return rados_mon_command(client_.rados.get(), &command, 1, "", 0, nullptr, nullptr, nullptr,
                             nullptr);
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
    watchers.resize(count);
    const bool found = std::any_of(watchers.begin(), watchers.end(),
                                   [&](const auto& watcher) { return address == watcher.addr; });
    rbd_watchers_list_cleanup(watchers.data(), count);
    return found;
  }

  std::mutex mutex_;
  std::function<void()> changed_;
  const Client client_;
  void* const image_;
  std::optional<std::uint64_t> watch_;
  Facts facts_;
};

Result<std::unique_ptr<RbdImage>> open_for_volume(const Spec& spec, std::atomic<bool>& connected) {
  auto client = connect(spec, connected);
  FARBLOCK_TRY(client);
  auto image = std::make_unique<Image>(std::move(*client));
  FARBLOCK_TRY(image->examine(spec.rbd));
  return std::unique_ptr<RbdImage>(std::move(image));
}

}  // namespace

extern "C" const RbdPlugin farblock_rbd_v1 = {open_for_volume};

}  // namespace farblock::volume::rbd
