// NVMe's submission and completion queue entries, as both transports carry them.
#pragma once

#include <nvme/types.h>

#include <cstddef>
#include <cstdint>

#include "os/bytes.h"

namespace farblock::nvme {

/// A completion's status field, without the phase bit.
enum class Status : std::uint16_t { kSuccess = 0 };

/// A failure after which the host may send the command again. `type` is an NVME_SCT value.
constexpr Status transient_error(unsigned code, unsigned type = NVME_SCT_GENERIC) {
  return static_cast<Status>(type << NVME_SCT_SHIFT | code);
}

/// A failure with the bit "do not retry".
constexpr Status error(unsigned code, unsigned type = NVME_SCT_GENERIC) {
  return transient_error(code | NVME_SC_DNR, type);
}

/// A scatter-gather list descriptor: says where a command's data is.
struct Sgl {
  // The values of type().
  static constexpr std::uint8_t kInCapsule =
      0x01;                                     ///< `address` is an offset in the capsule's data.
  static constexpr std::uint8_t kKeyed = 0x40;  ///< In the host's registered memory.
  static constexpr std::uint8_t kKeyedInvalidate = 0x4f;  ///< The response invalidates the key.
  static constexpr std::uint8_t kTransport = 0x5a;        ///< In TCP's data PDUs.

  Le64 address = 0;
  Le64 rest = 0;

  [[nodiscard]] constexpr std::uint8_t type() const { return rest >> 56; }
  [[nodiscard]] constexpr bool is_keyed() const { return type() >> 4 == kKeyed >> 4; }
  [[nodiscard]] constexpr std::uint32_t length_bytes() const {
    return rest & (is_keyed() ? 0xffffff : 0xffffffff);
  }
  /// Only if is_keyed().
  [[nodiscard]] constexpr std::uint32_t key() const { return rest >> 24 & 0xffffffff; }
};

enum class Direction : std::uint8_t { kNone, kToController, kToHost, kBoth };

struct Command {
  static constexpr std::uint8_t kFabrics = 0x7f;  ///< An opcode on every queue.

  std::uint8_t opcode = 0;
  std::uint8_t flags = 0;
  Le16 id = 0;
  Le32 nsid = 0;
  Le32 cdw2 = 0;
  Le32 cdw3 = 0;
  Le64 metadata = 0;
  Sgl sgl;
  Le32 cdw10 = 0;
  Le32 cdw11 = 0;
  Le32 cdw12 = 0;
  Le32 cdw13 = 0;
  Le32 cdw14 = 0;
  Le32 cdw15 = 0;

  [[nodiscard]] constexpr bool is_fabrics() const { return opcode == kFabrics; }
  /// An nvme_fabrics_type value. Only if is_fabrics().
  [[nodiscard]] constexpr std::uint8_t fabrics_type() const { return nsid & 0xff; }
  [[nodiscard]] constexpr bool is_fused() const { return (flags & 3) != 0; }
  /// Every opcode has its data's direction in its two low bits.
  [[nodiscard]] constexpr Direction direction() const {
    return static_cast<Direction>((is_fabrics() ? fabrics_type() : opcode) & 3);
  }
};
static_assert(sizeof(Command) == 64 && WireStruct<Command>);

/// The fields of a Connect command.
struct Connect {
  static constexpr bool is(const Command& command) {
    return command.is_fabrics() && command.fabrics_type() == nvme_fabrics_type_connect;
  }
  explicit constexpr Connect(const Command& command)
      : format(command.cdw10 & 0xffff),
        queue_id(command.cdw10 >> 16),
        entries((command.cdw11 & 0xffff) + 1),
        without_flow_control((command.cdw11 >> 16 & 4) != 0),
        keep_alive_ms(command.cdw12) {}

  std::uint16_t format;
  std::uint16_t queue_id;  ///< 0 is the admin queue.
  std::uint32_t entries;
  bool without_flow_control;  ///< The host wants no submission queue head in completions.
  std::uint32_t keep_alive_ms;
};

struct Completion {
  Le64 result = 0;
  Le16 queue_head = 0;
  Le16 queue_id = 0;
  Le16 command_id = 0;
  Le16 status_and_phase = 0;

  [[nodiscard]] constexpr Status status() const { return Status(status_and_phase >> 1); }
};
static_assert(sizeof(Completion) == 16);

}  // namespace farblock::nvme
