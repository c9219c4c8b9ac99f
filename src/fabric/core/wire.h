// The frames that two fabric cores exchange. Each head starts with a Prefix.
#pragma once

#include <cstdint>

#include "fabric/provider.h"
#include "os/bytes.h"

namespace farblock::fabric::wire {

inline constexpr std::uint32_t kMagic = 0x62616666;  // "ffab"
inline constexpr std::uint32_t kVersion = 1;

enum class Type : std::uint8_t {
  // The connection.
  kHello = 1,    // Greeting; the payload is private data.
  kWelcome = 2,  // The same, in answer.
  kFailure = 3,  // `value` is an Errc, the payload its reason. The sender waits for us to close.
  kBye = 4,      // A graceful close. The sender waits for us to close.
  kPing = 5,
  kPong = 6,
  kProof = 7,  // A ProofMessage, before the greetings.
  // Messages. With kLarge an Offer stands in for the payload, and `value` names it.
  kSend = 16,
  kTagged = 17,  // The tag follows the prefix, or the offer.
  kActive = 18,  // The user's header does.
  kCredit = 19,  // `value` more bytes may wait for a receive.
  kPull = 20,    // Pull: stream offer `value` to me.
  kTaken = 21,   // Offer `value` is no longer needed.
  kPulled = 22,  // The next payload for the receive `value`.
  kPause = 23,   // With kPauses: send no active message while `value` is 1.
  // Remote keys.
  kAsk = 32,      // Ask.
  kGrant = 33,    // Grant: `value` is the rights; with kDirect the payload is the rkey.
  kDeny = 34,     // Named.
  kRevoke = 35,   // Named: drop this rkey.
  kDropped = 36,  // Named.
  // One-sided operations, carried out by the owner. `value` names the operation in the answer.
  kWrite = 48,      // Target, and the payload.
  kWriteWord = 49,  // The same with 8 bytes, stored all at once.
  kImmediate = 50,  // Two Named: the write's length and its region. `value` is the immediate.
  kRead = 51,       // Range.
  kReadData = 52,   // The next payload.
  kFlush = 53,
  kSync = 54,  // Range.
  kFlushed = 55,
  kSettle = 56,  // An internal flush, before a fence.
  kSettled = 57,
  kDenied = 58,  // With kDenials, in place of kReadData or kFlushed: a region was withdrawn.
  // With kAtomics. The owner answers with kOldValue or kDenied.
  kCompareSwap = 59,  // WordChange.
  kFetchAdd = 60,     // WordChange.
  kOldValue = 61,     // OldValue.
};

inline constexpr std::uint8_t kLarge = 1;      // Of a message.
inline constexpr std::uint8_t kPlaced = 1;     // Of kPull and kRead: answer in placed frames.
inline constexpr std::uint8_t kDirect = 1;     // Of kGrant.
inline constexpr std::uint8_t kWithdrawn = 1;  // Of kDeny: the region existed once.
inline constexpr std::uint8_t kForRead = 1;    // Of kFlush: it is an empty read, and proves less.
/// Of kWrite: it may land before the active messages in front of it have been handled.
inline constexpr std::uint8_t kUnfenced = 1;
/// Of kRead: the answer's place is known before those in front of it have arrived. It is a hint,
/// which older owners ignore.
inline constexpr std::uint8_t kLookAhead = 2;
/// Of kPause: send no write with an immediate either. Its receiver queues those as it does
/// messages.
inline constexpr std::uint8_t kImmediatesToo = 1;
inline constexpr std::uint8_t kDroppedWrite = 1;  // Of kSettled: the next flush will be denied.
/// Of kCompareSwap and kFetchAdd: if it is denied, it counts as a dropped write.
inline constexpr std::uint8_t kSilent = 1;

// Features.
/// The owner drops an access to a withdrawn region, instead of ending the connection.
inline constexpr std::uint64_t kDenials = 1;
inline constexpr std::uint64_t kPauses = 2;
inline constexpr std::uint64_t kAtomics = 4;

struct Prefix {
  Type type;
  std::uint8_t flags = 0;
  Le16 reserved = 0;
  Le32 value = 0;
};

/// Later versions may append fields.
struct Greeting {
  Le32 magic;
  Le32 version;
  Le64 features;  // One is in use when both sides name it.
  Le64 instance;
  Le64 client_id;
  Le32 unexpected_bytes;
  Le32 reserved;
};

struct Offer {
  Le64 size_bytes;
  Le64 region;  // Zero if the payload can only be pulled.
  Le64 secret;
  Le64 offset_bytes;
};

struct Pull {
  Le64 size_bytes;
  Le32 receive;
  Le32 reserved;
};

struct Named {
  Le64 id;
};

struct Ask {
  Le64 region;
  Le64 secret;
};

struct Grant {
  Le64 region;
  Le64 size_bytes;
};

struct Target {
  Le64 region;
  Le64 offset_bytes;
};

struct Range {
  Le64 region;
  Le64 offset_bytes;
  Le64 size_bytes;
};

struct WordChange {
  Le64 region;
  Le64 offset_bytes;
  Le64 operand;   // The value to store, or to add.
  Le64 expected;  // Zero in a kFetchAdd.
};

struct OldValue {
  Le64 word;
};

static_assert(sizeof(WordChange) == 32 && sizeof(OldValue) == 8);
static_assert(sizeof(Prefix) == 8 && sizeof(Greeting) == 40 && sizeof(Offer) == 32 &&
              sizeof(Pull) == 16 && sizeof(Named) == 8 && sizeof(Ask) == 16 &&
              sizeof(Grant) == 16 && sizeof(Target) == 16 && sizeof(Range) == 24);

/// What a waiting message costs of `unexpected_bytes`, besides its inline payload.
inline constexpr std::uint32_t kMessageOverheadBytes = 128;
/// Two of the largest inline messages fit, so that credit not yet returned never blocks a sender.
inline constexpr std::uint32_t kMinUnexpectedBytes =
    2 * (kMinFramePayloadBytes + kMessageOverheadBytes);

}  // namespace farblock::fabric::wire
