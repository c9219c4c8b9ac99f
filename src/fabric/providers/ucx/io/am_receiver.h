// A link's incoming messages: put in order, checked, and split into frames.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "fabric/provider.h"

namespace farblock::fabric::ucx {

class AmReceiver {
 public:
  enum class State : std::uint8_t { kSilent, kOpen, kEnded, kBroken };

  explicit AmReceiver(LinkEvents& events) : events_(&events) {}

  /// Delivers the frames of `message` if it is the next in order and `may_deliver` is set.
  /// Otherwise it keeps a copy for deliver_pending().
  void receive(Bytes message, bool may_deliver);
  void deliver_pending();
  void discard_frames() { events_ = nullptr; }

  [[nodiscard]] State state() const { return state_; }
  [[nodiscard]] bool has_pending() const { return !pending_.empty(); }
  /// Valid once the state is no longer kSilent.
  [[nodiscard]] std::uint64_t peer_label() const { return peer_label_; }

 private:
  [[nodiscard]] bool over() const { return state_ == State::kEnded || state_ == State::kBroken; }
  void deliver(Bytes frames);

  LinkEvents* events_;
  State state_ = State::kSilent;
  std::uint64_t peer_label_ = 0;
  std::uint64_t next_sequence_ = 0;
  // With several rails a short message can overtake a long one.
  std::map<std::uint64_t, std::vector<std::byte>> pending_;
};

}  // namespace farblock::fabric::ucx
