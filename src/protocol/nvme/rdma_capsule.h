// Checks a command capsule of NVMe/RDMA, and finds its data.
#pragma once

#include <optional>

#include "protocol/nvme/command.h"
#include "protocol/nvme/limits.h"

namespace farblock::nvme::rdma {

inline constexpr std::uint32_t kMaxCapsuleBytes = sizeof(Command) + kMaxInCapsuleBytes;

struct Capsule {
  /// Whether a valid command's data has to be read from the host's memory.
  [[nodiscard]] bool needs_fetch() const {
    return command.direction() == Direction::kToController && data.empty() &&
           command.sgl.length_bytes() != 0;
  }

  Command command;
  Bytes data;  ///< The part of the message that the command's SGL selects.
  /// If it is kSuccess, all other data that the command moves has a keyed SGL.
  Status status = Status::kSuccess;
};

/// Returns nothing if the message is too short for a command, and so cannot be answered.
inline std::optional<Capsule> parse_capsule(Bytes message) {
  const std::optional<Command> command = take<Command>(message);
  if (!command) return std::nullopt;
  Capsule capsule{*command};
  const Sgl& sgl = command->sgl;
  const Direction direction = command->direction();
  const std::uint32_t length_bytes = sgl.length_bytes();
  // We implement no opcode that moves data both ways, so that one fails later.
  if (length_bytes == 0 || direction == Direction::kNone || direction == Direction::kBoth) {
    return capsule;
  }
  if (sgl.type() == Sgl::kKeyedInvalidate || sgl.type() == Sgl::kKeyed) {
    if (length_bytes > kMaxTransferBytes) capsule.status = error(NVME_SC_INVALID_FIELD);
  } else if (sgl.type() != Sgl::kInCapsule || direction != Direction::kToController) {
    capsule.status = error(NVME_SC_SGL_INVALID_TYPE);
  } else if (sgl.address > message.size()) {
    capsule.status = error(NVME_SC_SGL_INVALID_OFFSET);
  } else if (!within(sgl.address, length_bytes, message.size())) {
    capsule.status = error(NVME_SC_SGL_INVALID_DATA);
  } else {
    capsule.data = message.subspan(sgl.address, length_bytes);
  }
  return capsule;
}

}  // namespace farblock::nvme::rdma
