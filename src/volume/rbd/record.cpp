#include "volume/rbd/record.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <sstream>

#include "os/error.h"

namespace farblock::volume {
namespace {

constexpr unsigned kRecordVersion = 1;
constexpr std::array<std::string_view, 4> kContentWords = {"unknown", "locked", "unlocked",
                                                           "shrunk"};

std::string percent_encode(std::string_view bytes) {
  std::string word;
  for (const unsigned char byte : bytes) {
    const bool plain = byte > ' ' && byte <= '~' && byte != '%';
    word += plain ? std::string(1, static_cast<char>(byte)) : fmt::format("%{:02X}", byte);
  }
  return word.empty() ? "%" : word;
}

std::string percent_decode(std::string_view word) {
  std::string bytes;
  while (!word.empty()) {
    auto byte = static_cast<unsigned char>(word[0]);
    const bool escaped = byte == '%';
    if (escaped && word.size() < 3) break;
    if (escaped) std::from_chars(word.data() + 1, word.data() + 3, byte, 16);
    bytes += static_cast<char>(byte);
    word.remove_prefix(escaped ? 3 : 1);
  }
  return bytes;
}

Failure damaged_record() {
  return fail(
      Errc::kInvalidArgument,
      "the image's {0} is damaged; stop its writers and run `rbd image-meta remove IMAGE {0}`",
      kRbdClaimKey);
}

}  // namespace

Result<RbdRecord> read_rbd_record(RbdImage& image) {
  const auto text = image.metadata(kRbdClaimKey);
  FARBLOCK_TRY(text);
  RbdRecord record;
  if (text->empty()) return record;
  std::istringstream words(*text);
  unsigned version = 0;
  if (words >> version && version > kRecordVersion) {
    return fail(Errc::kUnsupported, "the image's {} has version {}; upgrade farblock", kRbdClaimKey,
                version);
  }
  std::string state;
  words >> record.generation >> state >> record.client >> record.instance >> record.holder;
  record.holder = percent_decode(record.holder);
  record.claimed = state == "held";
  if (!words || (!record.claimed && state != "free") || record.generation >> 63 != 0) {
    return damaged_record();
  }
  if ((words >> std::ws).eof()) return record;

  std::uint64_t identity = 0;
  std::string content;
  words >> identity >> record.note >> content >> record.size_bytes >> record.fingerprint;
  const auto* const known = std::ranges::find(kContentWords, content);
  if (!words || known == kContentWords.end()) return damaged_record();
  record.note = percent_decode(record.note);
  record.content = static_cast<RbdRecord::Content>(known - kContentWords.begin());
  return identity == image.properties().identity ? record : RbdRecord();
}

Result<> write_rbd_record(RbdImage& image, const RbdRecord& record) {
  return image.set_metadata(
      kRbdClaimKey, fmt::format("{} {} {} {} {} {} {} {} {} {} {}", kRecordVersion,
                                record.generation, record.claimed ? "held" : "free", record.client,
                                record.instance, percent_encode(record.holder),
                                image.properties().identity, percent_encode(record.note),
                                kContentWords[static_cast<std::size_t>(record.content)],
                                record.size_bytes, record.fingerprint));
}

}  // namespace farblock::volume
