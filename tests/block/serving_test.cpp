// A target that changes while it serves, what it reports, and how it shares its memory.
#include <cstring>

#include "export/staging/buddy_allocator.h"
#include "export/state_file.h"
#include "os/thread/thread.h"
#include "raw_peer.h"

namespace farblock::test {
namespace {

class Serving : public RawInitiator {
 protected:
  Wire& open_writer(const std::string& volume) {
    return open_queue(must(attach_to(volume, attach_request(protocol::Attach::kWrite))).session);
  }

  static Errc result_at(Wire& queue, block::Op kind, std::uint64_t offset_bytes) {
    OneSegment message = request(kind);
    message.request.offset_bytes = offset_bytes;
    return result_of(queue, message);
  }

  static std::uint64_t size_in(const Control& message) {
    return message.body_as<protocol::VolumeDescriptor>().value().size_bytes;
  }
};
ON_EACH_TRANSPORT(Serving);

TEST_P(Serving, a_list_of_many_pages_has_each_volume_once) {
  const auto volume = open_volume("ram");
  std::vector<std::string> names;
  for (char letter = 'A'; letter <= 'Z'; ++letter) {
    settings.volumes.push_back({names.emplace_back(protocol::kMaxNameBytes, letter), volume});
  }
  names.emplace_back("v");
  serve(listen, "ram");
  EXPECT_EQ(list(), names);
}

TEST_P(Serving, a_volume_grows_under_its_writer_who_is_told) {
  settings.volumes.push_back({"r", open_volume("ram")});
  serve(listen, "file");
  for (const char* volume : {"v", "r"}) {
    const Attachment writer = must(attach_to(volume, attach_request(protocol::Attach::kWrite)));
    Wire& queue = open_queue(writer.session);
    EXPECT_EQ(result_at(queue, block::Op::kWrite, kVolumeBytes), Errc::kOutOfRange);
    Wire& latecomer = control_link();
    Wire& admin = control_link();
    EXPECT_TRUE(failed_with(resize(admin, 2 * kVolumeBytes), Errc::kProtocol, "expected query"));
    for (Wire* each : {&latecomer, &admin})
      ASSERT_OK(each->ask({.step = Step::kQuery, .text = volume}));
    EXPECT_TRUE(failed_with(resize(admin, kVolumeBytes - 512), Errc::kInvalidArgument));
    EXPECT_TRUE(failed_with(resize(admin, kVolumeBytes + 1), Errc::kInvalidArgument));
    EXPECT_EQ(size_in(must(resize(admin, 2 * kVolumeBytes))), 2 * kVolumeBytes);

    ASSERT_OK(latecomer.ask(attach_request(0, "late")));
    for (Wire* each : {&writer.control, &latecomer}) {
      const Control notice = each->next_control();
      EXPECT_EQ(notice.step, Step::kGrown);
      EXPECT_EQ(size_in(notice), 2 * kVolumeBytes);
    }
    std::memset(memory.data(), 5, kBlock);
    EXPECT_OK(result_at(queue, block::Op::kWrite, 2 * kVolumeBytes - kBlock));
    EXPECT_OK(result_at(queue, block::Op::kRead, kVolumeBytes));
    EXPECT_EQ(memory.data()[0], std::byte{0});
    EXPECT_OK(result_at(queue, block::Op::kRead, 2 * kVolumeBytes - kBlock));
    EXPECT_EQ(memory.data()[0], std::byte{5});
    EXPECT_EQ(result_at(queue, block::Op::kRead, 2 * kVolumeBytes), Errc::kOutOfRange);
  }
}

TEST_P(Serving, volumes_come_and_go_while_another_is_in_use) {
  settings.volumes.push_back({"w", nullptr, "its cluster is silent"});
  serve(listen, "ram");
  Wire& bystander = open_writer("v");
  EXPECT_TRUE(failed_with(attach_to("w", attach_request(0)), Errc::kRefused, "cluster is silent"));
  EXPECT_TRUE(failed_with(attach_to("", attach_request(0)), Errc::kInvalidArgument, "v, w"));
  EXPECT_EQ(target->status().volumes.at(1).state, "opening");
  EXPECT_TRUE(failed_with(target->add_volume({"v", open_volume("ram")}), Errc::kInvalidArgument));
  // The second round can open the file only if the first has let go of it.
  for (std::uint64_t generation = 1; generation <= 2; ++generation) {
    ASSERT_OK(target->add_volume({"w", open_volume("file", "w")}));
    Wire& queue = open_writer("w");
    EXPECT_OK(result_of(queue, request(block::Op::kWrite)));
    EXPECT_EQ(target->status().volumes.at(1).claim.value().generation, generation);
    ASSERT_OK(target->remove_volume("w", 30s));
    EXPECT_TRUE(queue.ends());
    EXPECT_TRUE(failed_with(attach_to("w", attach_request(0)), Errc::kNotFound));
  }
  EXPECT_TRUE(failed_with(target->remove_volume("w", 30s), Errc::kNotFound));
  EXPECT_OK(result_of(bystander, request(block::Op::kWrite)));
}

TEST_P(Serving, a_stuck_volume_is_removed_at_once_and_flushed_and_closed_when_it_can_be) {
  serve_faulty(listen);
  settings.volumes.clear();
  Wire& queue = open_writer("v");
  faulty->stall(1);
  queue.send(bytes_of(request(block::Op::kWrite)));
  ASSERT_TRUE(queue.pump([&] { return faulty->stalled() == 1; }));
  EXPECT_TRUE(failed_with(target->remove_volume("v", 50ms), Errc::kTimedOut, "is removed"));
  EXPECT_TRUE(target->status().volumes.empty());
  EXPECT_EQ(faulty->flushes, 0);
  faulty->resume();
  EXPECT_TRUE(queue.pump([&] { return faulty.use_count() == 1; }));
  EXPECT_EQ(faulty->flushes, 1);
}

TEST_P(Serving, the_status_has_sessions_the_claim_and_counts_that_outlast_them) {
  serve(listen, "file");
  Wire& queue = open_writer("v");
  for (const block::Op kind : {block::Op::kRead, block::Op::kRead, block::Op::kWrite})
    ASSERT_OK(result_of(queue, request(kind)));
  ASSERT_OK(result_of(queue, {{block::Op::kFlush, 0, 0, 9, 0, kMiB}, {}}));
  ASSERT_EQ(result_at(queue, block::Op::kRead, kVolumeBytes), Errc::kOutOfRange);
  const target::Status before = target->status();
  const exports::SessionStatus& session = before.volumes.at(0).sessions.at(0);
  EXPECT_EQ(std::tie(session.initiator, session.transport, session.state),
            std::make_tuple("raw", scheme_of(listen), "attached"));
  EXPECT_EQ(session.queues, 1U);
  EXPECT_TRUE(before.volumes[0].claim.value().connected);
  EXPECT_EQ(before.connections, 2U);
  EXPECT_EQ(before.workers.size(), target->worker_count());

  ASSERT_OK(attach_to("v", attach_request(protocol::Attach::kAgain)));
  const exports::VolumeStatus volume = target->status().volumes.at(0);
  using ByKind = std::array<std::uint64_t, block::kOpCount>;
  EXPECT_EQ(volume.io.operations, (ByKind{2, 1, 1, 0, 0}));
  EXPECT_EQ(volume.io.bytes, (ByKind{2 * kBlock, kBlock, 0, 0, 0}));
  EXPECT_EQ(volume.io.errors[static_cast<int>(Errc::kOutOfRange)], 1U);
  EXPECT_EQ(volume.io.latency.count(), 1U);
  EXPECT_EQ(volume.attaches, 2U);
  EXPECT_EQ(volume.reconnects, 1U);
  EXPECT_FALSE(volume.claim.value().connected);
}

TEST_P(Serving, stuck_sessions_that_hold_all_staging_memory_delay_no_other_for_long) {
  settings.cpus = {os::usable_cpus().front()};
  settings.staging_bytes = 0;
  const auto healthy_volume = std::make_shared<FaultyVolume>(open_volume("file", "w"));
  healthy_volume->require_staging();
  settings.volumes.push_back({"w", healthy_volume});
  serve_faulty(listen);
  faulty->require_staging();
  constexpr std::uint32_t kLargest = protocol::kMaxRequestBytes;
  constexpr int kStuck = 6;
  memory = must(domain.allocate(kLargest, fabric::Access::kReadWrite));
  faulty->stall(kStuck);
  for (int i = 0; i < kStuck; ++i) {
    open_queue(must(attach_to("v", attach_request(0, std::to_string(i)))).session)
        .send(bytes_of(OneSegment{{block::Op::kRead, 0, 1, 9, 0, kLargest}, {0, kLargest, 0}}));
  }
  ASSERT_TRUE(wires.back().pump([&] { return faulty->stalled() == kStuck; }));

  Disk healthy = must(Disk::open(address("w"), options()));
  const Data data = random_bytes(kLargest, 4);
  EXPECT_OK(healthy.write(0, data));
  EXPECT_TRUE(read(healthy, 0, data.size()) == data);
  faulty->resume();
  EXPECT_OK(errc_from_wire(wires.back().next_header<protocol::Response>().status));
}

TEST(BuddyAllocator, trims_idle_memory_and_never_what_is_held) {
  using exports::BuddyAllocator;
  BuddyAllocator staging = must(BuddyAllocator::create(0));
  std::array<BuddyAllocator::Account, 3> accounts{};
  std::vector<BuddyAllocator::Block> blocks;
  const auto last_byte = [&](std::size_t index) -> std::byte& {
    const std::size_t start = BuddyAllocator::offset_of(blocks[index]);
    return staging.memory()[start + protocol::kMaxRequestBytes - 1];
  };
  for (BuddyAllocator::Account& account : accounts) {
    blocks.push_back(staging.allocate(protocol::kMaxRequestBytes, account).value());
    last_byte(blocks.size() - 1) = std::byte{1};
  }
  for (const std::size_t index : {0, 2}) staging.free(blocks[index], accounts[index]);
  staging.trim_after(2);
  EXPECT_EQ(last_byte(0), std::byte{1});
  staging.trim_after(2);
  EXPECT_EQ(last_byte(0), std::byte{0});
  EXPECT_EQ(last_byte(1), std::byte{1});
  EXPECT_EQ(last_byte(2), std::byte{0});
  EXPECT_FALSE(staging.can_trim());
}

TEST(Histogram, a_time_goes_to_the_first_bucket_that_can_hold_it) {
  using block::Histogram;
  EXPECT_EQ(Histogram::bucket_of(0ns), 0U);
  EXPECT_EQ(Histogram::bucket_of(24h), Histogram::kBuckets - 1);
  for (std::size_t bucket = 0; bucket + 1 < Histogram::kBuckets; ++bucket) {
    EXPECT_EQ(Histogram::bucket_of(Histogram::bound(bucket)), bucket);
    EXPECT_EQ(Histogram::bucket_of(Histogram::bound(bucket) + 1ns), bucket + 1);
  }
}

TEST(StateFile, a_noted_count_is_there_at_once_and_no_earlier_state_lowers_it) {
  const Scratch scratch;
  exports::StateFile file(scratch.path("state"));
  const auto as_next_process = [&] {
    return must(exports::StateFile(scratch.path("state")).load());
  };
  ASSERT_OK(file.note_failed_syncs(1));
  EXPECT_EQ(as_next_process(), (exports::VolumeState{0, 1}));
  ASSERT_OK(file.save({7, 0, true, "vm (key a)"}));
  EXPECT_EQ(as_next_process(), (exports::VolumeState{7, 1, true, "vm (key a)"}));
  ASSERT_OK(file.note_failed_syncs(2));
  EXPECT_EQ(as_next_process(), (exports::VolumeState{7, 2, true, "vm (key a)"}));
}

}  // namespace
}  // namespace farblock::test
