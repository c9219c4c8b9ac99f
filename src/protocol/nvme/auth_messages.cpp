#include "protocol/nvme/auth_messages.h"

#include <algorithm>
#include <array>

#include "os/error.h"
#include "protocol/nvme/limits.h"

namespace farblock::nvme::auth {
namespace {

// A message's type is in the low byte, and its id in the high byte.
constexpr std::uint16_t kNegotiate = 0x0000;
constexpr std::uint16_t kHostFailure = 0xf000;
constexpr std::uint16_t kControllerFailure = 0xf100;
constexpr std::uint16_t kChallenge = 0x0101;
constexpr std::uint16_t kHostReply = 0x0201;
constexpr std::uint16_t kControllerSuccess = 0x0301;
constexpr std::uint16_t kHostSuccess = 0x0401;

// The fields SECP, SPSP1 and SPSP0 of a command.
constexpr std::uint32_t kNvmeSecurityProtocol = 0xe90101;
constexpr std::uint8_t kDhHmacChap = 1;

struct Head {
  Le16 kind;
  Le16 reserved;
  Le16 transaction;
};

struct NegotiateFields {
  Head head;
  std::uint8_t concatenation;
  std::uint8_t offer_count;
};

struct Offer {
  using Ids = std::array<std::uint8_t, 30>;

  std::uint8_t protocol;
  std::uint8_t reserved;
  std::uint8_t hash_count;
  std::uint8_t group_count;
  Ids hashes;
  Ids groups;
};

struct ChallengeFields {
  Head head;
  std::uint8_t hash_bytes;
  std::uint8_t reserved;
  Hash hash;
  Group group;
  Le16 public_value_bytes;
  Le32 sequence;
};

struct ReplyFields {
  Head head;
  std::uint8_t hash_bytes;
  std::uint8_t reserved;
  std::uint8_t has_challenge;
  std::uint8_t reserved_too;
  Le16 public_value_bytes;
  Le32 sequence;
};

struct SuccessFields {
  Head head;
  std::uint8_t hash_bytes;
  std::uint8_t reserved;
  std::uint8_t has_response;
  std::array<std::uint8_t, 7> reserved_too;
};

struct FailureFields {
  Head head;
  std::uint8_t code;
  Reason reason;
};

static_assert(sizeof(NegotiateFields) == 8 && sizeof(Offer) == 64 && sizeof(FailureFields) == 8);
static_assert(sizeof(ChallengeFields) == 16 && sizeof(ReplyFields) == 16);
static_assert(sizeof(SuccessFields) == 16);

using Body = decltype(HostMessage::body);

Fault cut_short() { return {Reason::kIncorrectPayload, "its message is cut short"}; }

template <typename Id>
std::vector<Id> known_ids(const Offer::Ids& ids, std::size_t count, Id first, Id last) {
  std::vector<Id> known;
  for (auto id = static_cast<std::uint8_t>(first); id <= static_cast<std::uint8_t>(last); ++id) {
    if (std::count(ids.begin(), ids.begin() + count, id) != 0) known.push_back(Id{id});
  }
  return known;
}

Body parse_offer(const Offer& offer) {
  if (offer.hash_count > offer.hashes.size() || offer.group_count > offer.groups.size()) {
    return Fault{Reason::kIncorrectPayload, "its list of hashes or groups is too long"};
  }
  Negotiate negotiate{known_ids(offer.hashes, offer.hash_count, Hash::kSha256, Hash::kSha512),
                      known_ids(offer.groups, offer.group_count, Group::kNull, Group::k8192)};
  if (negotiate.hashes.empty()) {
    return Fault{Reason::kUnusableHash, "it offers none of SHA-256, SHA-384 and SHA-512"};
  }
  if (negotiate.groups.empty()) {
    return Fault{Reason::kUnusableGroup, "it offers none of the groups ffdhe2048 to ffdhe8192"};
  }
  return negotiate;
}

Body parse_negotiate(Bytes data) {
  const auto fields = take<NegotiateFields>(data);
  if (!fields) return cut_short();
  if (fields->concatenation != 0) {
    return Fault{Reason::kConcatenationMismatch,
                 "it wants to start TLS afterwards; use --tls in place of --concat"};
  }
  for (unsigned i = 0; i < fields->offer_count; ++i) {
    const auto offer = take<Offer>(data);
    if (!offer) return cut_short();
    if (offer->protocol == kDhHmacChap) return parse_offer(*offer);
  }
  return Fault{Reason::kUnusableProtocol, "it offers only other protocols"};
}

Body parse_reply(Bytes data) {
  const auto fields = take<ReplyFields>(data);
  if (!fields) return cut_short();
  // The challenge has its place even if it is not valid.
  const std::size_t hash_bytes = fields->hash_bytes;
  if (data.size() < 2 * hash_bytes + fields->public_value_bytes) return cut_short();
  if (fields->has_challenge > 1 || (fields->has_challenge == 1 && fields->sequence == 0)) {
    return Fault{Reason::kIncorrectPayload, "its challenge is malformed"};
  }
  return HostReply{data.first(hash_bytes),
                   data.subspan(hash_bytes, fields->has_challenge * hash_bytes), fields->sequence,
                   data.subspan(2 * hash_bytes, fields->public_value_bytes)};
}

Body parse_body(std::uint16_t kind, Bytes data) {
  switch (kind) {
    case kNegotiate: return parse_negotiate(data);
    case kHostReply: return parse_reply(data);
    case kHostSuccess: return HostSuccess{};
    case kHostFailure:
      if (const auto fields = take<FailureFields>(data)) return HostFailure{fields->reason};
      return cut_short();
    default: return Fault{Reason::kIncorrectMessage, "its message is of an unknown kind"};
  }
}

std::vector<std::byte> joined(std::initializer_list<Bytes> parts) {
  std::vector<std::byte> message;
  for (const Bytes part : parts) std::ranges::copy(part, std::back_inserter(message));
  return message;
}

}  // namespace

Result<std::size_t> check_command(const Command& command) {
  if (command.cdw10 >> 8 != kNvmeSecurityProtocol) {
    return fail(Errc::kProtocol, "its command names another security protocol");
  }
  const std::uint32_t length_bytes = command.cdw11;
  if (length_bytes != command.sgl.length_bytes() || length_bytes > kMaxParameterBytes) {
    return fail(Errc::kProtocol, "its command has a wrong length");
  }
  return length_bytes;
}

HostMessage parse_host_message(Bytes data) {
  Bytes rest = data;
  const auto head = take<Head>(rest);
  if (!head) return {0, cut_short()};
  return {head->transaction, parse_body(head->kind, data)};
}

std::vector<std::byte> challenge_message(std::uint16_t transaction, Hash hash, Group group,
                                         std::uint32_t sequence, Bytes challenge,
                                         Bytes public_value) {
  const ChallengeFields fields{
      .head = {kChallenge, 0, transaction},
      .hash_bytes = static_cast<std::uint8_t>(challenge.size()),
      .hash = hash,
      .group = group,
      .public_value_bytes = static_cast<std::uint16_t>(public_value.size()),
      .sequence = sequence};
  return joined({bytes_of(fields), challenge, public_value});
}

std::vector<std::byte> success_message(std::uint16_t transaction, Hash hash, Bytes response) {
  const SuccessFields fields{.head = {kControllerSuccess, 0, transaction},
                             .hash_bytes = static_cast<std::uint8_t>(size_bytes_of(hash)),
                             .has_response = !response.empty()};
  return joined({bytes_of(fields), response});
}

std::vector<std::byte> failure_message(std::uint16_t transaction, Reason reason) {
  return joined({bytes_of(FailureFields{{kControllerFailure, 0, transaction}, 1, reason})});
}

}  // namespace farblock::nvme::auth
