// The messages of the vhost-user protocol. Their integers are in the host's byte order.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "os/bytes.h"
#include "os/error.h"
#include "os/fd.h"

namespace farblock::virtio::vhost {

// These two are negotiated with the device's features, not with the protocol's.
inline constexpr std::uint64_t kFeatureLogAll = 1U << 26;
inline constexpr std::uint64_t kFeatureProtocol = 1U << 30;

inline constexpr std::uint64_t kProtocolQueues = 1U << 0;
inline constexpr std::uint64_t kProtocolSharedLog = 1U << 1;
inline constexpr std::uint64_t kProtocolReplyAck = 1U << 3;
inline constexpr std::uint64_t kProtocolBackChannel = 1U << 5;
inline constexpr std::uint64_t kProtocolConfig = 1U << 9;
inline constexpr std::uint64_t kProtocolInFlight = 1U << 12;
inline constexpr std::uint64_t kProtocolReset = 1U << 13;
inline constexpr std::uint64_t kProtocolMemorySlots = 1U << 15;

/// A message that carries a ring's eventfd has an 8-bit index. The ninth bit means "no eventfd".
inline constexpr std::uint32_t kMaxRings = 256;
inline constexpr std::uint64_t kNoFd = kMaxRings;
/// Every back end accepts this many regions in one table. cloud-hypervisor sends up to 32.
inline constexpr std::uint32_t kMaxTableRegions = 8;
inline constexpr std::uint32_t kMaxMessageFds = 32;

enum class Request : std::uint32_t {
  kGetFeatures = 1,
  kSetFeatures = 2,
  kSetOwner = 3,
  kResetOwner = 4,
  kSetMemTable = 5,
  kSetLogBase = 6,
  kSetLogFd = 7,
  kSetVringNum = 8,
  kSetVringAddr = 9,
  kSetVringBase = 10,
  kGetVringBase = 11,
  kSetVringKick = 12,
  kSetVringCall = 13,
  kSetVringErr = 14,
  kGetProtocolFeatures = 15,
  kSetProtocolFeatures = 16,
  kGetQueueNum = 17,
  kSetVringEnable = 18,
  kSetBackendReqFd = 21,
  kGetConfig = 24,
  kSetConfig = 25,
  kGetInflightFd = 31,
  kSetInflightFd = 32,
  kResetDevice = 34,
  kGetMaxMemSlots = 36,
  kAddMemReg = 37,
  kRemMemReg = 38,
};

/// The back end sends this on the back channel, whose requests have their own numbering.
inline constexpr auto kConfigChanged = static_cast<Request>(2);

/// Returns the specification's name for the request, without its prefix.
std::string name_of(Request request);

struct Header {
  static constexpr std::uint32_t kVersion = 1;
  static constexpr std::uint32_t kVersionMask = 3;
  static constexpr std::uint32_t kReply = 4;
  static constexpr std::uint32_t kNeedReply = 8;

  Request request;
  std::uint32_t flags;
  std::uint32_t size_bytes;
};
static_assert(sizeof(Header) == 12);

struct RingState {
  std::uint32_t index;
  std::uint32_t value;
};

struct RingAddresses {
  static constexpr std::uint32_t kLogUsed = 1;

  std::uint32_t index;
  std::uint32_t flags;
  std::uint64_t table;
  std::uint64_t used;
  std::uint64_t available;
  std::uint64_t used_log_address;
};
static_assert(sizeof(RingAddresses) == 40);

struct Region {
  bool operator==(const Region&) const = default;

  std::uint64_t guest_address;
  std::uint64_t size_bytes;
  std::uint64_t user_address;
  std::uint64_t fd_offset_bytes;
};

/// Followed by `count` regions.
struct TableHead {
  std::uint32_t count;
  std::uint32_t padding;
};

struct SingleRegion {
  std::uint64_t padding;
  Region region;
};
static_assert(sizeof(SingleRegion) == 40);

/// Followed by `size_bytes` bytes.
struct ConfigRange {
  static constexpr std::uint32_t kMigration = 1;

  std::uint32_t offset_bytes;
  std::uint32_t size_bytes;
  std::uint32_t flags;
};

struct SharedArea {
  std::uint64_t size_bytes;
  std::uint64_t fd_offset_bytes;
};

struct InFlightArea {
  SharedArea area;
  std::uint16_t rings;
  std::uint16_t ring_size;
  std::uint32_t padding;  ///< Some front ends leave it out.
};
static_assert(sizeof(InFlightArea) == 24);

struct Message {
  Header header{};
  std::vector<std::byte> payload;
  std::vector<os::Fd> fds;
};

inline void append(std::vector<std::byte>& payload, Bytes more) {
  payload.insert(payload.end(), more.begin(), more.end());
}

template <WireStruct T>
Result<T> payload_of(const Message& message) {
  Bytes payload = message.payload;
  if (const auto value = take<T>(payload)) return *value;
  return fail(Errc::kProtocol, "it has {} bytes, and needs {}", payload.size(), sizeof(T));
}

inline Result<> expect_fds(const Message& message, std::size_t count) {
  if (message.fds.size() == count) return {};
  return fail(Errc::kProtocol, "it carries {} descriptors, and needs {}", message.fds.size(),
              count);
}

/// Assembles messages from a socket, without blocking.
class MessageReader {
 public:
  /// Returns nothing until a whole message has arrived. Errors: kDisconnected; kProtocol.
  Result<std::optional<Message>> read(int socket);

 private:
  Message message_;
  std::size_t received_bytes_ = 0;
};

/// Adds the version to `flags`. It never blocks: a peer whose socket is full counts as failed.
Result<> send(int socket, Request request, std::uint32_t flags, Bytes payload = {},
              std::span<const int> fds = {});

}  // namespace farblock::virtio::vhost
