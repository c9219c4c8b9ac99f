// A volume's hold on its RBD image: the client of the moment, and what is noticed about it.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>

#include "volume/cluster_lock.h"
#include "volume/rbd/image.h"

namespace farblock::volume {

/// Has a thread, which follows the image's size and lock. The cluster can hold that thread up, so
/// it owns a share of this. Thread: any.
class RbdLink final : public Cluster, public std::enable_shared_from_this<RbdLink> {
 public:
  static Result<std::shared_ptr<RbdLink>> open(const Spec& spec, const LogCallback& log);
  RbdLink(Spec spec, LogCallback log) : spec_(std::move(spec)), log_(std::move(log)) {}
  virtual ~RbdLink() = default;

  /// No callback is called afterwards. Waits a moment for the image to close, which frees its lock.
  void close();

  [[nodiscard]] const Info& info() const { return info_; }
  [[nodiscard]] std::uint64_t size_bytes() const { return size_bytes_; }
  /// Less than size_bytes() if someone has shrunk the image.
  [[nodiscard]] std::uint64_t image_bytes() const { return image_bytes_; }
  /// Without the claim, librbd would take the lock by itself.
  [[nodiscard]] bool may_write() const { return info_.shared || held_; }
  /// See RbdImage::Facts.
  [[nodiscard]] bool watched() const { return watched_; }
  /// Null while it is lost.
  [[nodiscard]] std::shared_ptr<RbdImage> image() const;
  /// Only while a request is under way, which keeps reopen() away. Does not block.
  void lose(std::string why) { lose(image(), std::move(why)); }
  Result<> grow(std::uint64_t size_bytes);
  /// Blocks. Errors: kDisconnected if an image that is not watched has been removed or resized.
  Result<> look_for_changes();

  void watch(Events events) override;
  Result<Record> read_claim() override;
  Result<std::uint64_t> take_claim(const Ask& ask) override;
  Result<> drop_claim(bool released, const std::string& note) override {
    return let_go(released, note);
  }
  Result<> reopen() override;

 private:
  // What librbd's threads tell, perhaps after all else has gone.
  struct Bell {
    std::mutex mutex;
    std::condition_variable rung;
    bool look = false;
    bool closing = false;
    int open_images = 0;
  };

  void tend();
  [[nodiscard]] Result<std::uint64_t> usable_image_size(std::uint64_t image_bytes) const;
  Result<> measure(RbdImage& current);
  bool note_size(std::uint64_t image_bytes);  // With `mutex_` held. Whether it has shrunk.
  Result<> let_go(bool released, const std::optional<std::string>& note);
  void lose(const std::shared_ptr<RbdImage>& image, std::string why);
  template <typename Action>
  auto with_image(Action action);

  const Spec spec_;
  Info info_;
  const std::shared_ptr<Bell> bell_ = std::make_shared<Bell>();
  std::atomic<std::uint64_t> size_bytes_{0};
  std::atomic<std::uint64_t> image_bytes_{0};
  std::atomic<bool> held_{false};
  std::atomic<bool> watched_{true};

  std::mutex turn_;     // Held through each series of blocking calls.
  std::string client_;  // See RbdStanding::client. With `turn_` held.

  mutable std::mutex mutex_;  // For what follows; never held while the cluster is waited for.
  std::shared_ptr<RbdImage> image_;
  std::string why_lost_;
  Events events_;
  LogCallback log_;
};

}  // namespace farblock::volume
