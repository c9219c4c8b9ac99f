// Flow control: a message is sent only when the peer has a receive posted for it. No I/O here.
#pragma once

#include <cstdint>
#include <utility>

namespace farblock::fabric::verbs {

/// The largest number of receives that a link offers its peer.
inline constexpr std::uint32_t kMaxWindow = 64;
/// The number of receives that a shared receive queue guarantees to each link.
inline constexpr std::uint32_t kMinWindow = 8;
/// These are posted besides the window, for the one credit update that can be in flight.
inline constexpr std::uint32_t kUpdateReceives = 1;

/// Counts both directions of one link. Credits travel in ordinary messages. An update, which
/// carries nothing else, is sent only when the peer is running short and there is no such message.
/// It costs no credit, so neither side can be left unable to send one.
class Credits {
 public:
  /// The peer starts with `window` credits.
  explicit Credits(std::uint32_t window) : window_(window), granted_(window) {}

  [[nodiscard]] bool can_send() const { return earned_ > 0; }
  void spend() { --earned_; }
  void earn(std::uint32_t credits) { earned_ += credits; }

  /// Counts a message that cost a credit. Returns false if the peer had none.
  [[nodiscard]] bool count_arrival() { return ++arrived_ <= granted_; }

  /// Records that such a message's buffer is free, and changes the window by -1, 0 or 1.
  void release(int window_change = 0) {
    window_ += window_change;
    owed_ += 1 + window_change;
  }

  /// Returns the credits for a message that leaves after the released buffers are posted again.
  std::uint32_t take_grant() {
    granted_ += owed_;
    return std::exchange(owed_, 0);
  }

  /// A peer that has spent a credit of the last update has also reposted the buffer that the update
  /// used. Waiting for that is what lets one receive serve all updates.
  [[nodiscard]] bool update_due() const {
    return peer_credits() <= window_ / 4 && owed_ > 0 && arrived_ > granted_before_update_;
  }

  std::uint32_t take_update() {
    granted_before_update_ = granted_;
    return take_grant();
  }

  [[nodiscard]] std::uint32_t window() const { return window_; }
  [[nodiscard]] std::uint64_t peer_credits() const { return granted_ - arrived_; }

 private:
  std::uint64_t earned_ = 0;
  std::uint32_t window_;
  std::uint32_t owed_ = 0;
  std::uint64_t granted_;
  std::uint64_t arrived_ = 0;
  std::uint64_t granted_before_update_ = 0;
};

/// Gives the busy links those buffers of a shared receive queue that exceed each link's kMinWindow.
class SrqCreditPool {
 public:
  explicit SrqCreditPool(std::uint32_t buffers) : total_(buffers), spare_(buffers) {}

  void join() { ++links_; }
  void leave(const Credits& credits) {
    --links_;
    spare_ += credits.window() - kMinWindow;
  }

  /// Returns how a link's window changes as one of its buffers is released. The last eighth of the
  /// spare buffers is kept for links that have less than an equal share.
  int adjust(const Credits& credits) {
    const std::uint32_t window = credits.window();
    const std::uint32_t extra = window - kMinWindow;
    const std::uint32_t share = total_ / links_;
    const std::uint32_t kept = total_ / 8;
    if (extra > share && spare_ < kept) {
      ++spare_;
      return -1;
    }
    const bool wanted = window < kMaxWindow && credits.peer_credits() <= window / 2;
    if (!wanted || spare_ <= (extra < share ? 0 : kept)) return 0;
    --spare_;
    return 1;
  }

  [[nodiscard]] std::uint32_t links() const { return links_; }

 private:
  std::uint32_t total_;
  std::uint32_t spare_;
  std::uint32_t links_ = 0;
};

}  // namespace farblock::fabric::verbs
