// A packed blob is a BlobHeader followed by the content.
#include "fabric/providers/ucx/setup/checked_blob.h"

#include <ucs/algorithm/crc.h>

#include <algorithm>

namespace farblock::fabric::ucx {
namespace {

struct BlobHeader {
  Le32 checksum;  // Of all that follows it.
  Le32 content_bytes;
  Le64 label;
  Le64 number;
};
static_assert(sizeof(BlobHeader) == 24);

constexpr std::string_view kDigits = "0123456789abcdef";

std::uint32_t checksum_of(const BlobHeader& header, Bytes content) {
  const Bytes rest = bytes_of(header).subspan(sizeof(header.checksum));
  return ucs_crc32(ucs_crc32(0, rest.data(), rest.size()), content.data(), content.size());
}

}  // namespace

std::vector<std::byte> pack_blob(std::uint64_t label, const CheckedBlob& blob) {
  BlobHeader header{0, static_cast<std::uint32_t>(blob.content.size()), label, blob.number};
  header.checksum = checksum_of(header, blob.content);
  std::vector<std::byte> bytes(sizeof(header) + blob.content.size());
  std::memcpy(bytes.data(), &header, sizeof(header));
  std::copy(blob.content.begin(), blob.content.end(), bytes.begin() + sizeof(header));
  return bytes;
}

std::optional<CheckedBlob> unpack_blob(std::uint64_t label, Bytes bytes) {
  const auto header = take<BlobHeader>(bytes);
  if (!header || header->label != label || bytes.empty() || header->content_bytes != bytes.size() ||
      header->checksum != checksum_of(*header, bytes)) {
    return std::nullopt;
  }
  return CheckedBlob{header->number, bytes};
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
