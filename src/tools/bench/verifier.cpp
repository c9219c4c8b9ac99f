#include "tools/bench/verifier.h"

#include <algorithm>
#include <array>

#include "os/error.h"
#include "tools/random.h"

namespace farblock::tools {
namespace {

/// The smallest block size, so that a stamp means the same through every path to a volume.
constexpr std::size_t kSectorBytes = 512;
constexpr std::uint64_t kMagic = 0x31706d6174736266;  // "fbstamp1"

struct Stamp {
  Le64 magic;
  Le64 offset_bytes;
  Le64 generation;
  Le64 seed;
};
static_assert(sizeof(Stamp) == 32);

void write_sector(const Stamp& stamp, std::span<std::byte> sector) {
  std::memcpy(sector.data(), &stamp, sizeof(stamp));
  const std::uint64_t write_seed = Random::mix(Random::mix(stamp.seed) + stamp.generation);
  Random(Random::mix(write_seed + stamp.offset_bytes)).fill(sector.subspan(sizeof(stamp)));
}

bool is_intact(const Stamp& stamp, Bytes sector) {
  std::array<std::byte, kSectorBytes> expected;
  write_sector(stamp, expected);
  return std::memcmp(expected.data(), sector.data(), kSectorBytes) == 0;
}

Stamp stamp_of(Bytes sector) { return *take<Stamp>(sector); }

/// Never returns zero, which stands for no fingerprint.
std::uint32_t fingerprint_of(Bytes data) {
  std::uint64_t hash = 0;
  while (const auto word = take<std::uint64_t>(data)) hash = Random::mix(hash + *word + 1);
  return std::max<std::uint32_t>(hash, 1);
}

class StampVerifier final : public Verifier {
 public:
  /// What is known of one unit. All zeros at first.
  struct Record {
    std::uint64_t writes;
    std::uint32_t fingerprint;  // Of its first read, if it has had no write.
  };

  StampVerifier(const StampOptions& options, os::Mapping records)
      : options_(options), records_(std::move(records)) {}

  void fill(std::uint64_t offset_bytes, std::span<std::byte> data) override {
    const std::uint64_t generation = options_.first_generation + record_of(offset_bytes).writes++;
    for (std::size_t at = 0; at < data.size(); at += kSectorBytes) {
      write_sector({kMagic, offset_bytes + at, generation, options_.seed},
                   data.subspan(at, kSectorBytes));
    }
  }

  CheckResult check(std::uint64_t offset_bytes, Bytes data) override {
    Record& record = record_of(offset_bytes);
    std::uint64_t unstamped_bytes = 0;
    for (std::size_t at = 0; at < data.size(); at += kSectorBytes) {
      const Bytes sector = data.subspan(at, kSectorBytes);
      if (record.writes == 0 && stamp_of(sector).magic != kMagic) {
        unstamped_bytes += kSectorBytes;
      } else if (const auto fault = fault_of(offset_bytes + at, sector, record); !fault.empty()) {
        return {fmt::format("the block at offset {} {}", offset_bytes + at, fault)};
      }
    }
    if (record.writes > 0) return {};
    const std::uint32_t fingerprint = fingerprint_of(data);
    const std::uint32_t before = std::exchange(record.fingerprint, fingerprint);
    if (before == 0) return {"", unstamped_bytes};
    if (before == fingerprint) return {};
    return {fmt::format("the data at offset {} changed between two reads", offset_bytes)};
  }

 private:
  Record& record_of(std::uint64_t offset_bytes) {
    return reinterpret_cast<Record*>(records_.data())[offset_bytes / options_.unit_bytes];
  }

  /// Describes what is wrong with the sector, or returns "".
  [[nodiscard]] std::string fault_of(std::uint64_t offset_bytes, Bytes sector,
                                     const Record& record) const {
    const Stamp stamp = stamp_of(sector);
    const bool written = record.writes > 0;
    if (stamp.magic != kMagic) return "has no stamp: its write was lost or overwritten";
    if (!is_intact(stamp, sector)) return "is damaged: its data does not match its stamp";
    if (stamp.offset_bytes != offset_bytes) {
      return fmt::format("is misplaced: it was written for offset {}", stamp.offset_bytes.get());
    }
    if ((written || options_.only_this_seed) && stamp.seed != options_.seed) {
      return fmt::format("is stale: it has seed {}, not {}", stamp.seed.get(), options_.seed);
    }
    const std::uint64_t latest = options_.first_generation + record.writes - 1;
    if (written && stamp.generation != latest) {
      return fmt::format("is stale: it has generation {}, not {}", stamp.generation.get(), latest);
    }
    return {};
  }

  StampOptions options_;
  os::Mapping records_;
};

class ContentVerifier final : public Verifier {
 public:
  ContentVerifier(os::Mapping content, std::string name)
      : content_(std::move(content)), name_(std::move(name)) {}

  void fill(std::uint64_t offset_bytes, std::span<std::byte> data) override {
    const Bytes content = content_at(offset_bytes, data.size());
    std::fill(std::copy(content.begin(), content.end(), data.begin()), data.end(), std::byte{0});
  }

  CheckResult check(std::uint64_t offset_bytes, Bytes data) override {
    const Bytes content = content_at(offset_bytes, data.size());
    if (std::memcmp(content.data(), data.data(), content.size()) == 0) {
      return {"", data.size() - content.size()};
    }
    const auto differs = std::mismatch(content.begin(), content.end(), data.begin()).first;
    return {fmt::format("the byte at offset {} differs from {}",
                        offset_bytes + (differs - content.begin()), name_)};
  }

 private:
  [[nodiscard]] Bytes content_at(std::uint64_t offset_bytes, std::size_t size_bytes) const {
    const Bytes rest = content_.bytes().subspan(offset_bytes);
    return rest.first(std::min(size_bytes, rest.size()));
  }

  os::Mapping content_;
  std::string name_;
};

}  // namespace

Result<std::unique_ptr<Verifier>> make_stamp_verifier(const StampOptions& options) {
  const std::uint64_t units = options.volume_bytes / options.unit_bytes + 1;
  auto records = os::Mapping::anonymous(units * sizeof(StampVerifier::Record));
  if (!records) {
    return fail(records.error().code, "{} to verify this volume; use a larger --io-size",
                records.error().message);
  }
  return std::make_unique<StampVerifier>(options, std::move(*records));
}

std::unique_ptr<Verifier> make_content_verifier(os::Mapping content, std::string name) {
  return std::make_unique<ContentVerifier>(std::move(content), std::move(name));
}

}  // namespace farblock::tools
