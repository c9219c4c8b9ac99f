// Requests of every kind, from a real Disk to a real target.
#include <cstring>
#include <filesystem>
#include <set>
#include <thread>

#include "os/fd.h"
#include "os/thread/thread.h"
#include "rig.h"

namespace farblock::test {
namespace {

class Io : public Rig, public ::testing::WithParamInterface<std::tuple<std::string, std::string>> {
 protected:
  void start(const std::string& extras = "") {
    serve(std::get<0>(GetParam()), std::get<1>(GetParam()) + extras);
  }
};

INSTANTIATE_TEST_SUITE_P(, Io,
                         ::testing::Combine(::testing::ValuesIn(listen_addresses()),
                                            ::testing::Values("ram", "file")),
                         [](const auto& each) {
                           return scheme_of(std::get<0>(each.param)) + "_" +
                                  std::get<1>(each.param);
                         });

// `count` pieces of odd sizes at odd places, which hold `total_bytes` between them.
std::vector<Segment> scatter(const std::vector<Buffer>& buffers, std::uint32_t count,
                             std::uint32_t total_bytes) {
  std::vector<Segment> segments;
  std::uint64_t at = 1;
  for (std::uint32_t i = 0; i < count; ++i) {
    const std::uint32_t size = i + 1 == count ? total_bytes : (total_bytes / (count - i) - 3) | 1;
    segments.push_back(buffers[i % buffers.size()].segment(at, size));
    at += size + 7;
    total_bytes -= size;
  }
  return segments;
}

Data gather(const std::vector<Segment>& segments) {
  Data data;
  for (const Segment& segment : segments) {
    const auto piece = segment.memory->bytes.subspan(segment.offset_bytes, segment.size_bytes);
    data.insert(data.end(), piece.begin(), piece.end());
  }
  return data;
}

TEST_P(Io, a_long_batch_completes_whole_though_tcp_holds_back_what_would_not_fill_a_packet) {
  constexpr std::uint32_t kDepth = 47;
  start();
  Disk disk = open();
  const Data data = random_bytes(std::size_t{kDepth} * kBlock, 1);
  const Buffer written = buffer_with(disk, data);
  const Buffer read_back = buffer_with(disk, Data(data.size()));
  Queue queue = must(disk.open_queue(kDepth));
  for (const bool writes : {true, false}) {
    for (std::uint64_t at = 0; at < data.size(); at += kBlock) {
      ASSERT_OK(writes ? queue.write(at, written.segment(at, kBlock), at)
                       : queue.read(at, read_back.segment(at, kBlock), at));
    }
    std::array<IoCompletion, kDepth> done;
    for (std::size_t left = kDepth; left != 0;) {
      const std::size_t count = queue.wait(done, 30s);
      ASSERT_NE(count, 0U);
      ASSERT_LE(count, left);
      if (writes && disk.info().transport == "tcp" && count > 15) {
        EXPECT_TRUE(count % 15 == 0 || count % 15 >= 7) << count;
      }
      for (const IoCompletion& each : std::span(done).first(count)) EXPECT_OK(each.status);
      left -= count;
    }
  }
  EXPECT_EQ(std::memcmp(read_back.data(), data.data(), data.size()), 0);
}

TEST_P(Io, blocking_calls_move_any_length) {
  start();
  Disk disk = open();
  const DiskInfo info = disk.info();
  EXPECT_EQ(info.size_bytes, kVolumeBytes);
  EXPECT_EQ(info.in_ram, std::get<1>(GetParam()) == "ram");
  EXPECT_EQ(info.transport, scheme_of(std::get<0>(GetParam())));
  for (const std::size_t size : {512UL, 4096UL, 65 * kKiB, 5 * kMiB + 512}) {
    const Data data = random_bytes(size, size);
    ASSERT_OK(disk.write(1536, data, {.force_unit_access = size == 4096}));
    EXPECT_TRUE(read(disk, 1536, size) == data) << size;
  }
  EXPECT_OK(disk.flush());
  EXPECT_TRUE(read(disk, 0, 1536) == Data(1536));
}

TEST_P(Io, zeroing_and_discarding_spare_the_neighbours) {
  start();
  Disk disk = open();
  for (const bool unmap : {false, true}) {
    Data expected = random_bytes(kMiB, 1);
    ASSERT_OK(disk.write(0, expected));
    ASSERT_OK(disk.write_zeroes(512, 300 * kKiB, {.force_unit_access = unmap, .unmap = unmap}));
    std::memset(expected.data() + 512, 0, 300 * kKiB);
    EXPECT_TRUE(read(disk, 0, kMiB) == expected);
  }
  const Data before = read(disk, 0, kMiB);
  ASSERT_OK(disk.discard(kMiB, kVolumeBytes - kMiB));
  EXPECT_TRUE(read(disk, 0, kMiB) == before);
}

TEST_P(Io, segments_may_have_any_alignment_and_number) {
  start();
  Disk disk = open();
  const DiskInfo info = disk.info();
  ASSERT_GE(info.max_segments, 128U);
  ASSERT_GE(info.max_request_bytes, 4 * kMiB);
  std::vector<Buffer> out;
  std::vector<Buffer> in;
  for (int i = 0; i < 2; ++i) {
    out.push_back(buffer_with(disk, random_bytes(info.max_request_bytes + 8 * kKiB, i)));
    in.push_back(must(disk.allocate(info.max_request_bytes + 8 * kKiB)));
  }
  Queue queue = must(disk.open_queue(2));
  const std::vector<std::pair<std::uint32_t, std::uint32_t>> shapes = {
      {1, 512},   {2, 4096},       {14, 8192},
      {15, 8192}, {3, 256 * kKiB}, {info.max_segments, info.max_request_bytes}};
  for (const auto& [count, size] : shapes) {
    const std::vector<Segment> source = scatter(out, count, size);
    std::vector<Segment> destination = scatter(in, count == 1 ? 1 : count - 1, size);
    destination.push_back(in[0].segment(0, 0));
    ASSERT_OK(queue.write(512, source, 0));
    ASSERT_OK(next(queue).status);
    ASSERT_OK(queue.read(512, destination, 0));
    ASSERT_OK(next(queue).status);
    EXPECT_TRUE(gather(destination) == gather(source)) << count;
    EXPECT_TRUE(read(disk, 512, size) == gather(source)) << count;
  }
  EXPECT_EQ(in[0].data()[0], std::byte{0});
}

TEST_P(Io, every_block_size_works_and_is_enforced) {
  for (const std::uint32_t block : {512U, 4096U, 65536U}) {
    settings = {};
    start(fmt::format(",block-size={}", block));
    {
      Disk disk = open();
      EXPECT_EQ(disk.info().block_size_bytes, block);
      const Data data = random_bytes(block, block);
      ASSERT_OK(disk.write(kVolumeBytes - block, data));
      EXPECT_TRUE(read(disk, kVolumeBytes - block, block) == data);
      EXPECT_TRUE(failed_with(disk.write(block / 2, data), Errc::kInvalidArgument, "block size"));
    }
    stop_target();
  }
}

TEST_P(Io, a_deep_queue_completes_each_tag_once) {
  start();
  Disk disk = open();
  const std::uint32_t depth = disk.info().max_depth;
  const Data data = random_bytes(depth * kBlock, 2);
  const Buffer out = buffer_with(disk, data);
  const Buffer in = must(disk.allocate(data.size()));
  Queue queue = must(disk.open_queue(depth));
  for (const bool writes : {true, false}) {
    for (std::uint64_t at = 0; at < data.size(); at += kBlock) {
      ASSERT_OK(writes ? queue.write(at, out.segment(at, kBlock), at)
                       : queue.read(at, in.segment(at, kBlock), at));
    }
    EXPECT_EQ(queue.flush(0), Errc::kQueueFull);
    std::set<std::uint64_t> tags;
    for (std::uint32_t i = 0; i < depth; ++i) {
      const IoCompletion done = next(queue);
      ASSERT_OK(done.status);
      tags.insert(done.tag);
    }
    EXPECT_EQ(tags.size(), depth);
  }
  EXPECT_EQ(std::memcmp(in.data(), data.data(), data.size()), 0);
}

TEST_P(Io, more_large_requests_than_staging_holds_take_turns) {
  settings.staging_bytes = 0;
  start();
  Disk disk = open();
  const Data data = random_bytes(kVolumeBytes, 3);
  const Buffer out = buffer_with(disk, data);
  const Buffer in = must(disk.allocate(kVolumeBytes));
  Queue queue = must(disk.open_queue(128));
  // The small ones come with their data, when there is no room left for it.
  std::vector<std::pair<std::uint64_t, std::uint32_t>> ranges;
  for (std::uint64_t at = 0; at < kVolumeBytes; at += ranges.back().second) {
    ranges.emplace_back(at, at < 12 * kMiB ? 3 * kMiB : 64 * kKiB);
  }
  for (const auto& [at, size] : ranges) ASSERT_OK(queue.write(at, out.segment(at, size), 0));
  for (std::size_t i = 0; i < ranges.size(); ++i) ASSERT_OK(next(queue).status);
  for (const auto& [at, size] : ranges) ASSERT_OK(queue.read(at, in.segment(at, size), 0));
  for (std::size_t i = 0; i < ranges.size(); ++i) ASSERT_OK(next(queue).status);
  EXPECT_EQ(std::memcmp(in.data(), data.data(), data.size()), 0);
}

TEST_P(Io, buffers_come_and_go_while_a_queue_lives) {
  start();
  Disk disk = open();
  Queue queue = must(disk.open_queue(4));
  for (std::uint64_t round = 0; round < 8; ++round) {
    const Data data = random_bytes(128 * kKiB, round);
    Buffer out = buffer_with(disk, data);
    Data heap(data.size());
    Buffer in = must(disk.register_memory(heap));
    ASSERT_OK(queue.write(0, out.segment(0, data.size()), 0));
    ASSERT_OK(next(queue).status);
    ASSERT_OK(queue.read(0, in.segment(0, data.size()), 0));
    ASSERT_OK(next(queue).status);
    ASSERT_OK(out.release());
    ASSERT_OK(in.release());
    EXPECT_EQ(in.data(), nullptr);
    EXPECT_TRUE(heap == data);
  }
  EXPECT_TRUE(client_log.lines_with("lost").empty());
}

TEST_P(Io, a_request_past_the_end_fails_alone) {
  start();
  Disk disk = open();
  const Buffer buffer = must(disk.allocate(2 * kBlock));
  Queue queue = must(disk.open_queue(8));
  ASSERT_OK(queue.read(kVolumeBytes - kBlock, buffer.segment(0, 2 * kBlock), 1));
  ASSERT_OK(queue.write(kVolumeBytes, buffer.segment(0, kBlock), 1));
  ASSERT_OK(queue.write_zeroes(UINT64_MAX - 511, 1024, 1));
  ASSERT_OK(queue.discard(512, UINT64_MAX - 511, 1));
  ASSERT_OK(queue.read(kVolumeBytes - kBlock, buffer.segment(0, kBlock), 0));
  for (int i = 0; i < 5; ++i) {
    const IoCompletion done = next(queue);
    EXPECT_EQ(done.status, done.tag == 1 ? Errc::kOutOfRange : Errc::kOk);
  }
  EXPECT_TRUE(target_log.shows("a write of 4096 bytes at offset 16777216"));
  const Data two_blocks(2 * kBlock, std::byte{1});
  EXPECT_TRUE(failed_with(disk.write(kVolumeBytes - kBlock, two_blocks), Errc::kOutOfRange));
  EXPECT_TRUE(read(disk, kVolumeBytes - kBlock) == Data(kBlock));
}

using Disks = OnEachTransport;
ON_EACH_TRANSPORT(Disks);

TEST_P(Disks, direct_volumes_work_at_any_alignment_in_memory) {
  try {
    serve(GetParam(), "file,direct,block-size=4096");
  } catch (const std::runtime_error& error) {
    GTEST_SKIP() << "the scratch folder has no direct I/O: " << error.what();
  }
  Disk disk = open();
  std::vector<Buffer> buffers;
  buffers.push_back(buffer_with(disk, random_bytes(kMiB, 4)));
  Queue queue = must(disk.open_queue(1));
  for (const std::uint32_t size : {4096U, 512U * 1024}) {
    const std::vector<Segment> source = scatter(buffers, 5, size);
    ASSERT_OK(queue.write(kBlock, source, 0));
    ASSERT_OK(next(queue).status);
    EXPECT_TRUE(read(disk, kBlock, size) == gather(source));
  }
}

TEST_P(Disks, a_queue_refuses_what_is_wrong_before_it_starts) {
  serve(GetParam(), "ram");
  Disk disk = open();
  Disk other = open(false);
  const Buffer buffer = must(disk.allocate(8 * kMiB));
  const Buffer foreign = must(other.allocate(kBlock));
  Queue queue = must(disk.open_queue(1));
  const std::vector<Segment> too_many(512, buffer.segment(0, 1));
  EXPECT_EQ(queue.read(0, buffer.segment(8 * kMiB - 1, kBlock), 0), Errc::kInvalidArgument);
  EXPECT_EQ(queue.read(0, buffer.segment(UINT64_MAX, kBlock), 0), Errc::kInvalidArgument);
  EXPECT_EQ(queue.read(0, buffer.segment(0, 8 * kMiB), 0), Errc::kInvalidArgument);
  EXPECT_EQ(queue.read(0, buffer.segment(0, 100), 0), Errc::kInvalidArgument);
  EXPECT_EQ(queue.read(1, buffer.segment(0, kBlock), 0), Errc::kInvalidArgument);
  EXPECT_EQ(queue.read(0, foreign.segment(0, kBlock), 0), Errc::kInvalidArgument);
  EXPECT_EQ(queue.read(0, Segment{}, 0), Errc::kInvalidArgument);
  EXPECT_EQ(queue.read(0, too_many, 0), Errc::kInvalidArgument);
  EXPECT_EQ(must(other.open_queue(1)).write(0, foreign.segment(0, kBlock), 0), Errc::kReadOnly);
  EXPECT_TRUE(failed_with(other.discard(0, kBlock), Errc::kReadOnly, "not opened for writing"));
  EXPECT_TRUE(failed_with(disk.open_queue(0), Errc::kInvalidArgument, "depth"));
  EXPECT_TRUE(failed_with(disk.allocate(0), Errc::kInvalidArgument));
}

TEST_P(Disks, each_failure_to_open_names_the_address_and_its_cause) {
  settings.volumes.push_back({"fixed", open_volume("ram,read-only")});
  serve(GetParam(), "ram");
  const auto unknown = Disk::open(address("nope"));
  EXPECT_TRUE(failed_with(unknown, Errc::kNotFound, address("nope")));
  EXPECT_TRUE(failed_with(unknown, Errc::kNotFound, "the target has: fixed, v"));
  EXPECT_TRUE(failed_with(Disk::open(settings.listen[0]), Errc::kInvalidArgument, "/VOLUME"));
  EXPECT_TRUE(failed_with(Disk::open(address("fixed"), options()), Errc::kReadOnly, "read-only"));
  EXPECT_TRUE(must(Disk::open(address("fixed"))).info().read_only);
  EXPECT_TRUE(failed_with(Disk::open(address(), {.control_timeout = 0s}), Errc::kInvalidArgument));
  EXPECT_TRUE(failed_with(Disk::open(address(), {.name = "a\nb"}), Errc::kInvalidArgument, "name"));
  stop_target();
  EXPECT_TRUE(failed_with(Disk::open(address()), Errc::kRefused, address()));
}

TEST_P(Disks, the_only_volume_needs_no_name) {
  serve(GetParam(), "ram");
  EXPECT_EQ(must(Disk::open(settings.listen[0])).info().size_bytes, kVolumeBytes);
}

TEST_P(Disks, the_volumes_own_result_reaches_the_application) {
  serve_faulty(GetParam());
  Disk disk = open();
  const Data data = random_bytes(kBlock, 5);
  faulty->fail_next(Errc::kNoSpace);
  EXPECT_TRUE(failed_with(disk.write(0, data), Errc::kNoSpace, "no space"));
  ASSERT_OK(disk.write(0, data));
  EXPECT_EQ(faulty->durable_writes, 0);
  ASSERT_OK(disk.write(0, data, {.force_unit_access = true}));
  EXPECT_EQ(faulty->durable_writes, 1);
  faulty->fail_next(Errc::kIo);
  Data lost(kBlock);
  EXPECT_TRUE(failed_with(disk.read(0, lost), Errc::kIo));
  EXPECT_TRUE(read(disk, 0) == data);
}

TEST_P(Disks, requests_complete_out_of_order_and_wake_an_epoll_loop) {
  serve_faulty(GetParam());
  Disk disk = open();
  const Buffer buffer = must(disk.allocate(2 * kBlock));
  Queue queue = must(disk.open_queue(2));
  faulty->stall(1);
  ASSERT_OK(queue.read(0, buffer.segment(0, kBlock), 1));
  ASSERT_OK(queue.read(0, buffer.segment(kBlock, kBlock), 2));
  EXPECT_EQ(next(queue).tag, 2U);

  IoCompletion done{};
  while (queue.poll({&done, 1}) == 0) {
    if (!queue.arm()) continue;
    faulty->resume();
    ASSERT_TRUE(os::wait_readable(queue.fd(), 30s));
  }
  EXPECT_EQ(done.tag, 1U);
}

TEST_P(Disks, blocking_calls_of_many_threads_run_in_parallel) {
  serve_faulty(GetParam());
  Disk disk = open();
  constexpr int kThreads = 6;
  faulty->stall(kThreads);
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (int i = 0; i < kThreads; ++i) {
    threads.emplace_back([&, i] {
      const Data data = random_bytes(kBlock, i);
      EXPECT_OK(disk.write(i * kBlock, data));
      EXPECT_TRUE(read(disk, i * kBlock) == data);
    });
  }
  EXPECT_TRUE(eventually([&] { return faulty->stalled() == kThreads; }));
  faulty->resume();
}

TEST_P(Disks, clients_of_several_listeners_see_the_same_volumes) {
  settings.listen = {"tcp://127.0.0.1:0", "shm:" + scratch.path("more.sock")};
  settings.volumes.push_back({"w", open_volume("file", "w")});
  serve(GetParam(), "ram");
  std::vector<Disk> readers;
  for (const std::string name : {"v", "w"}) {
    const Data data = random_bytes(kBlock, name[0]);
    ASSERT_OK(must(Disk::open(address(name), options())).write(0, data));
    for (const std::string& listener : target->addresses()) {
      readers.push_back(must(Disk::open(fmt::format("{}/{}", listener, name))));
      EXPECT_TRUE(read(readers.back(), 0) == data) << listener;
    }
  }
}

TEST_P(Disks, queues_are_spread_over_the_workers_whose_totals_are_logged) {
  const unsigned cpu = os::usable_cpus().back();
  settings.cpus = {cpu, cpu};
  serve(GetParam(), "ram");
  {
    Disk disk = open();
    const Buffer buffer = must(disk.allocate(kBlock));
    std::array queues{must(disk.open_queue(1)), must(disk.open_queue(1))};
    for (Queue& queue : queues) {
      for (int i = 0; i < 10; ++i) {
        ASSERT_OK(queue.read(0, buffer.segment(0, kBlock), 0));
        ASSERT_OK(next(queue).status);
      }
      EXPECT_GE(initiator::counters_of(queue).work_requests, 10U);
    }
  }
  for (const int worker : {0, 1}) {
    EXPECT_TRUE(
        target_log.shows(fmt::format("worker={} core={} operations=10 poll_hits=", worker, cpu)));
  }
}

TEST_P(Disks, queues_and_buffers_keep_their_disk_attached) {
  serve(GetParam(), "ram");
  std::optional<Disk> disk = open();
  const Buffer buffer = must(disk->allocate(kBlock));
  Queue queue = must(disk->open_queue(1));
  disk.reset();
  ASSERT_OK(queue.write(0, buffer.segment(0, kBlock), 0));
  EXPECT_OK(next(queue).status);
}

TEST_P(Disks, sessions_leave_no_descriptor_behind) {
  serve(GetParam(), "file");
  const auto descriptors = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  };
  const auto use_once = [&] {
    Disk disk = open();
    must(disk.write(0, Data(128 * kKiB)));
  };
  for (std::size_t i = 0; i < 2 * target->worker_count(); ++i) use_once();
  const auto before = descriptors();
  for (int i = 0; i < 20; ++i) use_once();
  EXPECT_TRUE(eventually([&] { return descriptors() <= before; }));
}

}  // namespace
}  // namespace farblock::test
