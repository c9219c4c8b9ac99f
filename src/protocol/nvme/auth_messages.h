// The messages of DH-HMAC-CHAP, which Authentication Send and Receive commands carry.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "farblock/result.h"
#include "protocol/nvme/command.h"

namespace farblock::nvme::auth {

enum class Hash : std::uint8_t { kSha256 = 1, kSha384, kSha512 };

constexpr std::size_t size_bytes_of(Hash hash) { return 16 + 16 * static_cast<std::size_t>(hash); }

/// The Diffie-Hellman groups of RFC 7919. kNull means that there is no key exchange.
enum class Group : std::uint8_t { kNull, k2048, k3072, k4096, k6144, k8192 };

/// Why one side gives up.
enum class Reason : std::uint8_t {
  kFailed = 1,
  kUnusableProtocol,
  kConcatenationMismatch,
  kUnusableHash,
  kUnusableGroup,
  kIncorrectPayload,
  kIncorrectMessage,
};

// What a host sends. The spans point into the command's data.

struct Negotiate {
  /// Those of its offers that we know, in ascending order. Neither list is empty.
  std::vector<Hash> hashes;
  std::vector<Group> groups;
};

struct HostReply {
  Bytes response;
  /// Empty unless the controller must answer too. Otherwise it is as long as `response`.
  Bytes challenge;
  std::uint32_t sequence = 0;  ///< Of `challenge`.
  Bytes public_value;
};

/// The host accepts the controller's response.
struct HostSuccess {};

struct HostFailure {
  Reason reason;  ///< It can have any value.
};

/// A message that is malformed, or asks for what we do not have.
struct Fault {
  Reason reason;
  std::string why;
};

struct HostMessage {
  std::uint16_t transaction = 0;
  std::variant<Fault, Negotiate, HostReply, HostSuccess, HostFailure> body;
};

/// Checks the fields of an Authentication Send or Receive. Returns the length of its data, which
/// is at most kMaxParameterBytes.
Result<std::size_t> check_command(const Command& command);

HostMessage parse_host_message(Bytes data);

// What a controller sends.

std::vector<std::byte> challenge_message(std::uint16_t transaction, Hash hash, Group group,
                                         std::uint32_t sequence, Bytes challenge,
                                         Bytes public_value);
/// `response` is empty if the host has sent no challenge.
std::vector<std::byte> success_message(std::uint16_t transaction, Hash hash, Bytes response);
std::vector<std::byte> failure_message(std::uint16_t transaction, Reason reason);

}  // namespace farblock::nvme::auth
