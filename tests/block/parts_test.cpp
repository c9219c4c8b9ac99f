// The parts that need no connection: addresses, the flush_tracker, claims and staging memory.
#include <algorithm>
#include <random>

#include "export/claim.h"
#include "export/staging/buddy_allocator.h"
#include "initiator/address.h"
#include "initiator/recovery/flush_tracker.h"
#include "os/socket/socket.h"
#include "protocol/native/io.h"
#include "rig.h"

namespace farblock::test {
namespace {

using exports::BuddyAllocator;
using exports::Claim;
using initiator::CacheEpoch;
using initiator::DiskAddress;
using initiator::FlushTracker;

std::string parts_of(const std::string& text) {
  const DiskAddress address = must(DiskAddress::parse(text));
  return address.target + " " + address.volume;
}

TEST(DiskAddress, splits_into_target_and_volume) {
  EXPECT_EQ(parts_of("tcp://host/vm"), "tcp://host:7420 vm");
  EXPECT_EQ(parts_of("RDMA://[::1]:9/vm"), "rdma://[::1]:9 vm");
  EXPECT_EQ(parts_of("ucx://host:1/"), "ucx://host:1 ");
  EXPECT_EQ(parts_of("shm:t.sock/vm"), "shm:t.sock vm");
  EXPECT_EQ(parts_of("shm:t.sock"), "shm:t.sock ");
  EXPECT_EQ(parts_of("vhost:run/vm.sock"), "run/vm.sock ");
}

TEST(DiskAddress, is_printed_so_that_it_reads_the_same) {
  for (const char* text : {"shm:a/b/", "shm:a//", "vhost:////a", "shm:a/b", "tcp://host/"}) {
    EXPECT_EQ(parts_of(must(DiskAddress::parse(text)).to_string()), parts_of(text));
  }
}

TEST(DiskAddress, means_the_same_on_shm_whether_the_target_runs_or_not) {
  const Scratch scratch;
  const std::string path = scratch.path("t.sock");
  for (const bool runs : {false, true}) {
    std::optional<os::UnixListener> socket;
    if (runs) socket.emplace(must(os::UnixListener::open(path, SOCK_SEQPACKET)));
    EXPECT_EQ(parts_of("shm:" + path), "shm:" + path + " ");
    EXPECT_EQ(parts_of("shm:" + path + "/vm"), "shm:" + path + " vm");
  }
}

TEST(DiskAddress, a_wrong_one_is_shown_the_right_form) {
  for (const char* text : {"", "host:1/vm", "nbd://host/vm", "tcp://host/a/b", "tcp:host/vm",
                           "tcp:///vm", "tcp://host:99999/vm", "shm:", "vhost:"}) {
    EXPECT_TRUE(failed_with(DiskAddress::parse(text), Errc::kInvalidArgument, "tcp://HOST[:PORT]"))
        << text;
  }
  EXPECT_TRUE(failed_with(Disk::open(std::vector<std::string>{"shm:a", "tcp://127.0.0.1:0"}),
                          Errc::kInvalidArgument, "share a transport"));
}

TEST(DiskAddress, is_told_from_a_file) {
  for (const char* text : {"tcp://h/v", "shm:s", "vhost:s", "tcp:oops", "nbd://h"}) {
    EXPECT_TRUE(initiator::is_disk_address(text)) << text;
  }
  for (const char* text : {"-", "disk.img", "./shm:s", "backup:1.img", "tcp"}) {
    EXPECT_FALSE(initiator::is_disk_address(text)) << text;
  }
}

CacheEpoch attach_in_boot(FlushTracker& flush_tracker, std::uint64_t boot) {
  return flush_tracker.note_attach(1, {.generation = 1, .boot = boot});
}

Errc flush(FlushTracker& flush_tracker, CacheEpoch epoch) {
  return flush_tracker.end_flush(flush_tracker.begin_flush(), Errc::kOk, epoch, 0);
}

TEST(FlushTracker, a_host_restart_fails_one_flush_if_writes_were_unflushed) {
  FlushTracker flush_tracker;
  flush_tracker.note_write(attach_in_boot(flush_tracker, 1), 0);
  EXPECT_OK(flush(flush_tracker, attach_in_boot(flush_tracker, 1)));
  flush_tracker.note_write(attach_in_boot(flush_tracker, 2), 0);
  const CacheEpoch epoch = attach_in_boot(flush_tracker, 3);
  EXPECT_EQ(flush(flush_tracker, epoch), Errc::kDataLost);
  EXPECT_OK(flush(flush_tracker, epoch));
  EXPECT_OK(flush(flush_tracker, attach_in_boot(flush_tracker, 4)));
}

TEST(FlushTracker, a_flush_does_not_cover_a_write_that_ended_after_it_began) {
  FlushTracker flush_tracker;
  const CacheEpoch epoch = attach_in_boot(flush_tracker, 1);
  flush_tracker.note_write(epoch, 0);
  const auto flush_id = flush_tracker.begin_flush();
  flush_tracker.note_write(epoch, 0);
  EXPECT_OK(flush_tracker.end_flush(flush_id, Errc::kOk, epoch, 0));
  EXPECT_EQ(flush(flush_tracker, attach_in_boot(flush_tracker, 2)), Errc::kDataLost);
}

TEST(FlushTracker, a_write_that_began_after_a_failed_sync_is_not_taken_for_lost) {
  FlushTracker flush_tracker;
  const CacheEpoch epoch = attach_in_boot(flush_tracker, 1);
  flush_tracker.note_write(epoch, 1);
  EXPECT_OK(flush_tracker.end_flush(flush_tracker.begin_flush(), Errc::kOk, epoch, 1));
  flush_tracker.note_write(epoch, 1);
  flush_tracker.note_write(epoch, 2);
  EXPECT_EQ(flush_tracker.end_flush(flush_tracker.begin_flush(), Errc::kOk, epoch, 2),
            Errc::kDataLost);
}

TEST(FlushTracker, an_answer_from_before_the_restart_counts_however_late_it_is_taken) {
  FlushTracker flush_tracker;
  const CacheEpoch before = attach_in_boot(flush_tracker, 1);
  const CacheEpoch now = attach_in_boot(flush_tracker, 2);
  flush_tracker.note_write(now, 0);
  flush_tracker.note_write(before, 0);
  EXPECT_EQ(flush(flush_tracker, now), Errc::kDataLost);
}

TEST(FlushTracker, every_flush_that_began_before_a_loss_was_reported_fails) {
  FlushTracker flush_tracker;
  flush_tracker.note_write(attach_in_boot(flush_tracker, 1), 0);
  const std::array flush_ids{flush_tracker.begin_flush(), flush_tracker.begin_flush()};
  const CacheEpoch epoch = attach_in_boot(flush_tracker, 2);
  for (const auto flush_id : flush_ids) {
    EXPECT_EQ(flush_tracker.end_flush(flush_id, Errc::kOk, epoch, 0), Errc::kDataLost);
  }
  EXPECT_OK(flush(flush_tracker, epoch));
}

TEST(FlushTracker, a_successor_fails_its_flush_only_for_what_was_unflushed) {
  for (const bool flushed : {false, true}) {
    initiator::ResumeState resume{};
    FlushTracker dead;
    dead.mirror_to(&resume);
    const CacheEpoch epoch = attach_in_boot(dead, 1);
    dead.note_write(epoch, 0);
    if (flushed) {
      ASSERT_OK(flush(dead, epoch));
    }
    FlushTracker successor;
    attach_in_boot(successor, 2);
    successor.mirror_to(&resume);
    EXPECT_EQ(flush(successor, attach_in_boot(successor, 2)),
              flushed ? Errc::kOk : Errc::kDataLost);
  }
}

TEST(Claim, a_lost_holder_has_a_moment_to_return_and_is_superseded_after_it) {
  const TimePoint start;
  const std::string x = "x";
  const std::string y = "y";
  Claim claim(0, false, start);
  claim.grant({x, 0, false}, 1);
  EXPECT_EQ(claim.evaluate({y, 0, false}, start + 1h), Claim::Decision::kHeld);
  EXPECT_EQ(claim.evaluate({y, 1, false}, start), Claim::Decision::kSuperseded);
  claim.lose(1, start);
  EXPECT_EQ(claim.evaluate({y, 0, false}, start), Claim::Decision::kWait);
  EXPECT_EQ(claim.evaluate({x, 1, false}, start + 1h), Claim::Decision::kGranted);
  EXPECT_EQ(claim.evaluate({y, 0, false}, claim.kept_until()), Claim::Decision::kGranted);
  claim.grant({y, 0, false}, 2);
  claim.release(1);
  EXPECT_TRUE(claim.claimed());
  claim.release(2);
  EXPECT_EQ(claim.evaluate({x, 1, true}, start + 1h), Claim::Decision::kSuperseded);
}

TEST(BuddyAllocator, blocks_never_overlap_and_merge_again) {
  BuddyAllocator staging = must(BuddyAllocator::create(0));
  std::array<BuddyAllocator::Account, BuddyAllocator::kQuotas> accounts{};
  struct Held {
    BuddyAllocator::Block block;
    std::size_t size_bytes;
    BuddyAllocator::Account* account;
  };
  std::vector<Held> held;
  std::mt19937 random(1);
  for (int i = 0; i < 5000; ++i) {
    const std::size_t size = 1 + random() % (4096U << random() % 11);
    BuddyAllocator::Account& account = accounts[random() % accounts.size()];
    if (const auto block = staging.allocate(size, account)) {
      const std::size_t start = BuddyAllocator::offset_of(*block);
      ASSERT_LE(start + size, staging.memory().size());
      ASSERT_LE(account, staging.memory().size() / BuddyAllocator::kQuotas);
      ASSERT_TRUE(std::all_of(held.begin(), held.end(), [&](const Held& other) {
        const std::size_t other_start = BuddyAllocator::offset_of(other.block);
        return start + size <= other_start || other_start + other.size_bytes <= start;
      }));
      held.push_back({*block, size, &account});
      continue;
    }
    std::swap(held[random() % held.size()], held.back());
    staging.free(held.back().block, *held.back().account);
    held.pop_back();
  }
  for (const Held& each : held) staging.free(each.block, *each.account);
  for (BuddyAllocator::Account& account : accounts) {
    EXPECT_TRUE(staging.allocate(protocol::kMaxRequestBytes, account));
    EXPECT_FALSE(staging.allocate(1, account));
  }
}

}  // namespace
}  // namespace farblock::test
