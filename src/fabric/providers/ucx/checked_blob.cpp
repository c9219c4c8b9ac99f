// The sealed form: checksum, envelope, content.
#include "fabric/providers/ucx/checked_blob.h"

#include <ucs/algorithm/crc.h>

#include <algorithm>

namespace farblock::fabric::ucx {
namespace {

struct Envelope {
  Le32 checksum;  // Of all that follows it.
  Le32 content_bytes;
  Le64 label;
  Le64 number;
};
static_assert(sizeof(Envelope) == 24);

constexpr std::string_view kDigits = "0123456789abcdef";

std::uint32_t checksum_of(const Envelope& envelope, Bytes content) {
  const Bytes rest = bytes_of(envelope).subspan(sizeof(envelope.checksum));
  return ucs_crc32(ucs_crc32(0, rest.data(), rest.size()), content.data(), content.size());
}

}  // namespace

std::vector<std::byte> seal(std::uint64_t label, const Sealed& sealed) {
  Envelope envelope{0, static_cast<std::uint32_t>(sealed.content.size()), label, sealed.number};
  envelope.checksum = checksum_of(envelope, sealed.content);
  std::vector<std::byte> bytes(sizeof(envelope) + sealed.content.size());
  std::memcpy(bytes.data(), &envelope, sizeof(envelope));
  std::copy(sealed.content.begin(), sealed.content.end(), bytes.begin() + sizeof(envelope));
  return bytes;
}

std::optional<Sealed> unseal(std::uint64_t label, Bytes bytes) {
  const auto envelope = take<Envelope>(bytes);
  if (!envelope || envelope->label != label || bytes.empty() ||
      envelope->content_bytes != bytes.size() ||
      envelope->checksum != checksum_of(*envelope, bytes)) {
    return std::nullopt;
  }
  return Sealed{envelope->number, bytes};
}

std::string to_hex(Bytes bytes) {
  std::string text;
  for (const std::byte byte : bytes) {
    text += kDigits[std::to_integer<unsigned>(byte) / 16];
    text += kDigits[std::to_integer<unsigned>(byte) % 16];
  }
  return text;
}

std::vector<std::byte> from_hex(std::string_view text) {
  if (text.size() % 2 != 0 || text.find_first_not_of(kDigits) != std::string_view::npos) return {};
  std::vector<std::byte> bytes;
  for (; !text.empty(); text.remove_prefix(2)) {
    bytes.push_back(static_cast<std::byte>(kDigits.find(text[0]) * 16 + kDigits.find(text[1])));
  }
  return bytes;
}

}  // namespace farblock::fabric::ucx
