// The count of a file's changes, to which each worker adds on its own.
#include "volume/file/write_tracker.h"

#include <thread>

#include "rig.h"

namespace farblock::volume {
namespace {

TEST(WriteTracker, has_no_count_while_a_change_of_any_thread_is_under_way) {
  WriteTracker tracker({});
  EXPECT_EQ(tracker.settled_count(), 0U);
  std::thread([&] { tracker.of_this_worker().begin(); }).join();
  tracker.shared().begin();
  EXPECT_EQ(tracker.settled_count(), std::nullopt);
  tracker.shared().end();
  EXPECT_EQ(tracker.settled_count(), std::nullopt);
  tracker.of_this_worker().end();
  EXPECT_EQ(tracker.settled_count(), 2U);
}

TEST(WriteTracker, loses_no_change_when_there_are_more_workers_than_tallies) {
  WriteTracker tracker({});
  constexpr unsigned kWorkers = detail::kWorkerSlots + 3;
  for (unsigned i = 0; i < kWorkers; ++i) {
    std::thread([&] {
      tracker.of_this_worker().begin();
      tracker.of_this_worker().end();
    }).join();
  }
  EXPECT_EQ(tracker.settled_count(), kWorkers);
}

TEST(WriteTracker, knows_the_last_writes_whichever_threads_made_them) {
  using Offsets = LastWrites::Offsets;
  WriteTracker tracker({10, 20});
  TimePoint now = os::now();
  const auto write = [&](WriteTracker::Tally& tally, std::uint64_t offset_bytes) {
    tally.note_write(offset_bytes, now += Duration(1));
  };
  EXPECT_EQ(tracker.last_offsets(), (Offsets{10, 20}));
  write(tracker.of_this_worker(), 7);
  EXPECT_EQ(tracker.last_offsets(), (Offsets{7, 10}));
  write(tracker.shared(), 6);
  std::thread([&] { write(tracker.of_this_worker(), 5); }).join();
  EXPECT_EQ(tracker.last_offsets(), (Offsets{5, 6}));
  for (const std::uint64_t offset_bytes : {4, 3, 2}) write(tracker.of_this_worker(), offset_bytes);
  EXPECT_EQ(tracker.last_offsets(), (Offsets{2, 3}));
}

}  // namespace
}  // namespace farblock::volume
