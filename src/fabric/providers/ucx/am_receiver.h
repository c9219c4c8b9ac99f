// A link's incoming messages: put in order, checked, and split into frames.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "fabric/provider.h"

namespace farblock::fabric::ucx {

class Inbox {
 public:
  enum class State : std::uint8_t { kSilent, kOpen, kEnded, kBroken };

  explicit Inbox(LinkEvents& sink) : sink_(&sink) {}

  /// Hands the frames of `message` to the sink if it is the next and `may_deliver`, and otherwise
  /// keeps a copy for deliver_kept().
  void receive(Bytes message, bool may_deliver);
  void deliver_kept();
  /// From now on frames are dropped.
  void mute() { sink_ = nullptr; }

  [[nodiscard]] State state() const { return state_; }
  [[nodiscard]] bool keeps_any() const { return !kept_.empty(); }
  /// Known unless it is silent.
  [[nodiscard]] std::uint64_t peer_label() const { return peer_label_; }

 private:
  [[nodiscard]] bool over() const { return state_ == State::kEnded || state_ == State::kBroken; }
  void deliver(Bytes frames);

  LinkEvents* sink_;
  State state_ = State::kSilent;
  std::uint64_t peer_label_ = 0;
  std::uint64_t next_sequence_ = 0;
  // With several rails a short message can overtake a long one.
  std::map<std::uint64_t, std::vector<std::byte>> kept_;
};

}  // namespace farblock::fabric::ucx
