#include "volume/file/write_tracker.h"

#include <algorithm>
#include <utility>

namespace farblock::volume {

void WriteTracker::Tally::note_write(std::uint64_t offset_bytes, TimePoint now) {
  Write& oldest = last_[noted_.fetch_add(1, std::memory_order_relaxed) % last_.size()];
  oldest.time.store(now, std::memory_order_relaxed);
  oldest.offset_bytes.store(offset_bytes, std::memory_order_relaxed);
}

WriteTracker::WriteTracker(const LastWrites::Offsets& earlier) {
  TimePoint long_ago{};
  for (std::size_t i = earlier.size(); i-- > 0;) {
    shared_.note_write(earlier[i], long_ago += Duration(1));
  }
}

std::optional<std::uint64_t> WriteTracker::settled_count() const {
  // The ends are read first, so each of them has its beginning in the other sum.
  std::uint64_t ended = 0;
  for_each([&](const Tally& tally) { ended += tally.ended_; });
  std::uint64_t begun = 0;
  for_each([&](const Tally& tally) { begun += tally.begun_; });
  if (begun != ended) return std::nullopt;
  return begun;
}

LastWrites::Offsets WriteTracker::last_offsets() const {
  using Write = std::pair<TimePoint, std::uint64_t>;
  std::array<Write, LastWrites::kCount> newest{};
  for_each([&](const Tally& tally) {
    for (const Tally::Write& each : tally.last_) {
      Write write{each.time.load(), each.offset_bytes.load()};
      for (Write& kept : newest) {
        if (write > kept) std::swap(write, kept);
      }
    }
  });
  LastWrites::Offsets offsets{};
  std::ranges::transform(newest, offsets.begin(), &Write::second);
  return offsets;
}

}  // namespace farblock::volume
