// A volume's connection to its RBD image, which is reopened after this target was fenced.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>

#include "volume/cluster_lock.h"
#include "volume/rbd/image.h"
#include "volume/rbd/snapshots.h"

namespace farblock::volume {

/// A thread monitors the image's size and lock. The cluster can block that thread for any length of
/// time, so the thread shares the ownership of this object. Thread: any.
class RbdConnection final : public ClusterLock, public std::enable_shared_from_this<RbdConnection> {
 public:
  static Result<std::shared_ptr<RbdConnection>> open(const Spec& spec, const LogCallback& log);
  RbdConnection(Spec spec, LogCallback log) : spec_(std::move(spec)), log_(std::move(log)) {}
  virtual ~RbdConnection() = default;

  /// No callback is called afterwards. Waits a moment for the image to close, which frees its lock.
  void close();

  [[nodiscard]] const Spec& spec() const { return spec_; }
  [[nodiscard]] const Info& info() const { return info_; }
  [[nodiscard]] std::uint64_t size_bytes() const { return size_bytes_; }
  /// Less than size_bytes() if someone has shrunk the image.
  [[nodiscard]] std::uint64_t image_bytes() const { return image_bytes_; }
  /// Without the claim, librbd would take the lock by itself.
  [[nodiscard]] bool may_write() const { return info_.shared || held_; }
  /// See RbdImage::Properties.
  [[nodiscard]] bool watched() const { return watched_; }
  /// Null while it is lost.
  [[nodiscard]] std::shared_ptr<RbdImage> image() const;
  /// Call it only while a request is in flight, which excludes reopen(). Does not block.
  void lose(std::string why) { lose(image(), std::move(why)); }
  Result<> grow(std::uint64_t size_bytes);
  /// Runs an operation that needs the image's lock and changes no data, whoever has the claim.
  Result<> maintain(const std::function<Result<>(RbdImage&)>& operation);
  [[nodiscard]] RbdSnapshots& snapshots() { return snapshots_; }
  /// Blocks. Errors: kDisconnected if an image that is not watched has been removed or resized.
  Result<> check_for_changes();

  void watch(Events events) override;
  Result<Record> read_claim() override;
  Result<std::uint64_t> take_claim(const ClaimRequest& request) override;
  Result<> drop_claim(bool released, const std::string& note) override {
    return release_claim(released, note);
  }
  Result<> reopen() override;

 private:
  // Shared with librbd's threads, which may signal after the connection is destroyed.
  struct Signals {
    std::mutex mutex;
    std::condition_variable changed;
    bool check_now = false;
    bool closing = false;
    int open_images = 0;
  };

  void monitor();
  [[nodiscard]] Result<std::uint64_t> usable_image_size(std::uint64_t image_bytes) const;
  Result<> with_lock(RbdImage& current, const std::function<Result<>()>& operation);
  Result<> refresh_size(RbdImage& current);
  bool update_size(std::uint64_t image_bytes);  // With `mutex_` held. Whether it has shrunk.
  Result<> release_claim(bool released, const std::optional<std::string>& note);
  void lose(const std::shared_ptr<RbdImage>& image, std::string why);
  template <typename Action>
  auto with_image(Action action);

  const Spec spec_;
  Info info_;
  const std::shared_ptr<Signals> signals_ = std::make_shared<Signals>();
  std::atomic<std::uint64_t> size_bytes_{0};
  std::atomic<std::uint64_t> image_bytes_{0};
  std::atomic<bool> held_{false};
  std::atomic<bool> watched_{true};
  RbdSnapshots snapshots_{*this};

  std::mutex call_mutex_;  // Held through each series of blocking calls.
  std::string client_;     // See RbdOwnState::client. With `call_mutex_` held.

  mutable std::mutex mutex_;  // For what follows; never held during a call to Ceph.
  std::shared_ptr<RbdImage> image_;
  std::string why_lost_;
  Events events_;
  LogCallback log_;
};

}  // namespace farblock::volume
