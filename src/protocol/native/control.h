// The block protocol's greeting and control steps. docs/protocol.md describes the exchange.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "farblock/result.h"
#include "os/bytes.h"

namespace farblock::protocol {

inline constexpr std::uint32_t kMagic = 0x4b4c4246;  // "FBLK"
inline constexpr std::uint16_t kVersion = 1;
inline constexpr std::size_t kMaxNameBytes = 255;
inline constexpr std::size_t kMaxControlBytes = 4096;
/// The limit on a reply's payload if its request has asked for a large one.
inline constexpr std::size_t kMaxLargeReplyBytes = std::size_t{1} << 20;
/// How many replies above kMaxControlBytes may wait for the initiator to take them.
inline constexpr std::size_t kMaxLargeReplies = 2;

// In a target's Hello. history.h has the first feature.
inline constexpr std::uint64_t kFeatureExtents = 2;  ///< It has Step::kExtents.
inline constexpr std::uint64_t kFeatureViews = 4;    ///< It knows Attach::kSnapshot.
inline constexpr std::uint64_t kFeaturePools = 8;    ///< It knows the steps of pool.h.

enum class Role : std::uint16_t { kControl = 1, kQueue = 2 };

/// The private data of every connection, in both directions. Later versions may append to it.
struct Hello {
  Le32 magic = kMagic;
  Le16 version = kVersion;
  Le16 role = 0;
  Le64 features = 0;  ///< Each side's offer; a feature is on if both offer it. See history.h.
  Le64 session = 0;   ///< For a queue: Attached::session.
  Le32 depth = 0;     ///< For a queue: the most requests in flight.
  Le32 reserved = 0;
};
static_assert(sizeof(Hello) == 32);

/// Errors: kProtocol if the peer is something else; kUnsupported for another version.
Result<Hello> parse_hello(Bytes private_data);

enum class Step : std::uint16_t {
  kQuery = 1,
  kAttach = 2,
  kDrain = 3,
  kDetach = 4,
  /// Allowed at any time. Its text is the last name listed, or empty. listing.h has the reply.
  kList = 5,
  /// Allowed after a query. Its body is Resize, and the reply's is the new VolumeDescriptor.
  kResize = 6,
  /// Not a reply: the target's notice to an attached initiator, with sequence 0 and
  /// VolumeDescriptor as its body. It also follows the attach's reply if the volume has grown since
  /// the query.
  kGrown = 7,
  /// Allowed after a query, even during another step. history.h has both bodies.
  kMark = 8,
  /// Allowed during a session, even during another step. extents.h has both bodies.
  kExtents = 9,
  // These three need no query. pool.h has their bodies.
  kCreate = 10,
  kSnapshot = 11,
  kDelete = 12,
  /// Not a reply: the target's notice that one of those three is still running, with sequence 0.
  kProgress = 13,
};

/// Such as "attach", or "step 99" for one that this version does not know.
std::string name_of(Step step);

/// A control message's header. Its payload is a body, then a text.
struct ControlHeader {
  Le16 step;
  Le16 status;    ///< In a reply. Unless it is kOk there is no body, and the text says why.
  Le32 sequence;  ///< A reply repeats its request's.
  Le32 body_bytes;
  Le32 reserved;
};
static_assert(sizeof(ControlHeader) == 16);

/// The body of the reply to kQuery, whose text, like the request's, is the volume's name.
struct VolumeDescriptor {
  static constexpr std::uint32_t kReadOnly = 1;  ///< For everyone, or for this key.
  static constexpr std::uint32_t kShared = 2;
  static constexpr std::uint32_t kInRam = 4;

  Le64 size_bytes;
  Le64 identity;
  Le32 block_size_bytes;
  Le32 flags;
  Le32 max_request_bytes;
  Le32 max_segments;
  Le32 max_queues;
  Le32 max_depth;
  Le32 max_regions;
  Le32 reserved;
};
static_assert(sizeof(VolumeDescriptor) == 48);

/// Errors: kProtocol if the size, the block size or a limit is invalid.
Result<> check(const VolumeDescriptor& volume);

/// The body of kAttach, whose text is the initiator's name.
struct Attach {
  static constexpr std::uint32_t kWrite = 1;
  static constexpr std::uint32_t kForce = 2;
  static constexpr std::uint32_t kAgain = 4;     ///< This instance has been attached before.
  static constexpr std::uint32_t kSnapshot = 8;  ///< To read one moment; see view.h.

  Le64 instance;    ///< Random; tells apart initiators of one name.
  Le64 generation;  ///< Of the claim to resume; 0 asks for a new one.
  Le32 flags;
  Le32 reserved;
};
static_assert(sizeof(Attach) == 24);

struct Attached {
  Le64 session;     ///< A secret that admits the session's queues.
  Le64 generation;  ///< Of its claim; 0 if it has none.
  Le64 boot;        ///< With `failed_syncs`, the cache epoch.
  Le64 failed_syncs;
};
static_assert(sizeof(Attached) == 32);

/// The body of kResize. It needs the right to write, but no claim. The present size is no error.
struct Resize {
  Le64 size_bytes;
};
static_assert(sizeof(Resize) == 8);

/// A decoded request or reply.
struct Control {
  Step step{};
  Errc status = Errc::kOk;
  std::uint32_t sequence = 0;
  std::vector<std::byte> body;
  std::string text;
  /// Raises a reply's limit to kMaxLargeReplyBytes. Release 0.1.0 cannot take such a reply.
  bool is_large = false;

  /// Errors: kProtocol.
  static Result<Control> parse(Bytes header, Bytes payload,
                               std::size_t max_bytes = kMaxControlBytes);
  [[nodiscard]] ControlHeader head() const;
  /// The body must fit the limit. The text is cut to fit.
  [[nodiscard]] std::vector<std::byte> payload() const;

  template <WireStruct T>
  void set_body(const T& value) {
    body.assign(bytes_of(value).begin(), bytes_of(value).end());
  }
  /// Returns nothing if the body is too short. What a later version has appended is ignored.
  template <WireStruct T>
  [[nodiscard]] std::optional<T> body_as() const {
    Bytes bytes = body;
    return take<T>(bytes);
  }

  template <WireStruct T>
  void append_to_body(const T& value) {
    body.insert(body.end(), bytes_of(value).begin(), bytes_of(value).end());
  }
  /// Returns nothing if the sender has appended no T to its `First`.
  template <WireStruct First, WireStruct T>
  [[nodiscard]] std::optional<T> appended_to() const {
    Bytes bytes = body;
    return take<First>(bytes) ? take<T>(bytes) : std::nullopt;
  }
};

/// 1 to kMaxNameBytes bytes, with no control character.
bool is_initiator_name(std::string_view name);
/// The same, with no slash.
bool is_volume_name(std::string_view name);

}  // namespace farblock::protocol
