// Gives the core access to the private members of the public classes.
#pragma once

#include <memory>

#include "farblock/fabric.h"

namespace farblock::fabric::detail {

struct Internals {
  template <typename Public>
  static auto& state(Public& object) {
    return object.state_;
  }

  template <typename Public, typename State>
  static Public make(State state) {
    Public object;
    object.state_ = std::move(state);
    return object;
  }

  static Region make_region(std::shared_ptr<RegionHead> state, std::span<std::byte> bytes) {
    auto region = make<Region>(std::move(state));
    region.bytes_ = bytes;
    return region;
  }

  static Message make_message(std::span<const std::byte> header, std::span<const std::byte> payload,
                              std::size_t payload_bytes, void* arrival) {
    return {header, payload, payload_bytes, arrival};  // Never by a copy, which would keep it.
  }
  /// The ReceiveMatcher::Arrival of a message that has not been kept.
  static void* arrival_of(const Message& message) { return message.arrival_; }
};

}  // namespace farblock::fabric::detail
