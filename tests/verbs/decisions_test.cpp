// The verbs provider's decisions that need no device: credits, signalling, splitting, negotiation.
#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/mman.h>

#include <deque>
#include <random>

#include "fabric/providers/verbs/on_demand.h"
#include "fabric/providers/verbs/queues/credits.h"
#include "fabric/providers/verbs/queues/splitter.h"
#include "fabric/providers/verbs/setup/negotiated_params.h"
#include "net/rdma/device/topology.h"
#include "net/rdma/queues/send_queue_accounting.h"
#include "os/fd.h"
#include "support/testing.h"

namespace farblock::fabric::verbs {
namespace {

using namespace net::rdma;
using test::failed_with;
using test::must;

/// Receive buffers: posted, or released and waiting for the next doorbell.
struct Buffers {
  int posted = 0;
  int released = 0;
};

/// One end of a link, which uses Credits as VerbsLink and Sender do.
struct End {
  struct Message {
    bool is_update;
    std::uint32_t credits;
  };

  End(std::uint32_t window, Buffers& pool, SrqCreditPool* shared = nullptr)
      : credits(window), buffers(&pool), credit_pool(shared) {
    buffers->posted += static_cast<int>(window + kUpdateReceives);
    if (credit_pool != nullptr) credit_pool->join();
  }

  static void connect(End& one, End& other) {
    one.peer = &other;
    other.peer = &one;
    one.credits.earn(other.credits.window());
    other.credits.earn(one.credits.window());
  }

  void doorbell() {
    const bool sends = unsent > 0 && credits.can_send();
    if (!sends && !credits.update_due()) return;
    buffers->posted += std::exchange(buffers->released, 0);
    for (; unsent > 0 && credits.can_send(); --unsent) {
      credits.spend();
      transmit({false, 0});
    }
    if (sends) {
      peer->arrived.back().credits = credits.take_grant();
    } else {
      transmit({true, credits.take_update()});
      ++updates;
    }
  }

  /// Arriving at once is the worst case.
  void transmit(Message message) const {
    if (--peer->buffers->posted < 0) throw std::runtime_error("receiver not ready");
    peer->arrived.push_back(message);
  }

  void poll(std::size_t max_messages = SIZE_MAX) {
    for (; max_messages > 0 && !arrived.empty(); --max_messages, arrived.pop_front()) {
      credits.earn(arrived.front().credits);
      ++buffers->released;
      if (arrived.front().is_update) continue;
      EXPECT_TRUE(credits.count_arrival());
      credits.release(credit_pool != nullptr ? credit_pool->adjust(credits) : 0);
      ++received;
    }
  }

  Credits credits;
  Buffers* buffers;
  SrqCreditPool* credit_pool;
  End* peer = nullptr;
  std::deque<Message> arrived;
  std::size_t unsent = 0;
  std::size_t received = 0;
  std::size_t updates = 0;
};

/// Links from clients with receives of their own to a server that may share its receives.
struct Network {
  Network(std::size_t links, std::uint32_t pooled) : own(2 * links), credit_pool(pooled) {
    shared.posted = static_cast<int>(pooled);
    for (std::size_t link = 0; link < links; ++link) {
      End& client = ends.emplace_back(kMaxWindow, own[2 * link]);
      End::connect(client, pooled > 0 ? ends.emplace_back(kMinWindow, shared, &credit_pool)
                                      : ends.emplace_back(kMaxWindow, own[2 * link + 1]));
    }
  }

  /// Until nothing moves. False if it never comes to rest.
  bool settle() {
    for (int round = 0; round < 10'000; ++round) {
      for (End& end : ends) end.doorbell();
      bool moved = false;
      for (End& end : ends) {
        moved |= !end.arrived.empty();
        end.poll();
      }
      if (!moved) return true;
    }
    return false;
  }

  std::vector<Buffers> own;
  Buffers shared;
  SrqCreditPool credit_pool;
  std::deque<End> ends;
};

TEST(Credits, any_interleaving_finds_a_receive_posted_and_ends_with_all_delivered) {
  for (unsigned seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    Network network(1 + seed % 3, seed % 2 * 20);
    std::size_t wanted = 0;
    for (int step = 0; step < 3000; ++step) {
      End& end = network.ends[random() % network.ends.size()];
      const unsigned choice = random() % 16;
      const std::size_t burst = choice == 0 ? random() % 100 : 0;
      end.unsent += burst;
      wanted += burst;
      choice < 8 ? end.doorbell() : end.poll(random() % 40);
    }
    ASSERT_TRUE(network.settle());
    std::size_t received = 0;
    for (const End& end : network.ends) received += end.received;
    ASSERT_EQ(received, wanted);
  }
}

TEST(Credits, requests_and_responses_need_no_update) {
  for (const std::size_t depth : {1, 32, 47}) {
    Network network(1, 0);
    for (int turn = 0; turn < 200; ++turn) {
      network.ends[turn % 2].unsent = depth;
      ASSERT_TRUE(network.settle());
    }
    EXPECT_EQ(network.ends[0].received, 100 * depth);
    EXPECT_EQ(network.ends[0].updates + network.ends[1].updates, 0U) << depth;
  }
}

TEST(Credits, a_one_way_stream_takes_one_update_for_most_of_a_window) {
  Network network(1, 0);
  for (int message = 0; message < 4800; ++message) {
    network.ends[0].unsent = 1;
    ASSERT_TRUE(network.settle());
  }
  EXPECT_EQ(network.ends[1].updates, 100U);
  EXPECT_EQ(network.ends[0].updates, 0U);
}

TEST(Credits, a_message_beyond_the_window_is_noticed) {
  Credits credits(2);
  EXPECT_TRUE(credits.count_arrival());
  EXPECT_TRUE(credits.count_arrival());
  EXPECT_FALSE(credits.count_arrival());
}

TEST(Credits, shared_receives_go_to_the_busy_link_and_are_shared_when_another_is_busy) {
  Network network(2, 40);
  const Credits& first = network.ends[1].credits;
  const Credits& second = network.ends[3].credits;
  network.ends[0].unsent = 1000;
  ASSERT_TRUE(network.settle());
  EXPECT_EQ(first.window(), kMinWindow + 35);
  EXPECT_EQ(second.window(), kMinWindow);
  network.ends[0].unsent = network.ends[2].unsent = 10'000;
  ASSERT_TRUE(network.settle());
  EXPECT_EQ(second.window(), kMinWindow + 20);
}

TEST(ByteRing, pieces_are_contiguous_and_wait_for_the_oldest) {
  ByteRing ring(100);
  const auto first = ring.take(40);
  ASSERT_EQ(ring.take(40)->offset_bytes, 40U);
  EXPECT_FALSE(ring.take(30));
  ring.release(first->held_bytes);
  const auto wrapped = ring.take(30);
  ASSERT_TRUE(wrapped);
  EXPECT_EQ(wrapped->offset_bytes, 0U);
  EXPECT_FALSE(ring.take(11));
  EXPECT_EQ(ring.take(10)->offset_bytes, 30U);
}

TEST(SendQueueAccounting, a_chain_asks_for_one_completion_and_only_if_someone_waits) {
  SendQueueAccounting<int> accounting(256, 65536);
  EXPECT_FALSE(accounting.add(0, {.buffer_bytes = 64}));
  EXPECT_FALSE(accounting.end_chain());
  EXPECT_FALSE(accounting.add(1, {.moved_bytes = 4096, .awaited = true}));
  EXPECT_FALSE(accounting.add(2, {.buffer_bytes = 64}));
  EXPECT_TRUE(accounting.end_chain());
  EXPECT_FALSE(accounting.retire());
  accounting.complete(2);
  for (const int entry : {0, 1, 2}) EXPECT_EQ(accounting.retire(), entry);
  EXPECT_FALSE(accounting.retire());
  EXPECT_TRUE(accounting.add(3, {.moved_bytes = kMiB, .awaited = true}));
}

TEST(SendQueueAccounting, a_signalled_request_is_not_ended_by_a_completion_that_overtakes_it) {
  SendQueueAccounting<int> accounting(16, 4096);
  ASSERT_TRUE(accounting.add(0, {.must_signal = true}));
  ASSERT_TRUE(accounting.add(1, {.must_signal = true}));
  accounting.complete(1);
  EXPECT_FALSE(accounting.retire());
  accounting.complete(0);
  EXPECT_EQ(accounting.retire(), 0);
  EXPECT_EQ(accounting.retire(), 1);
}

TEST(SendQueueAccounting, a_full_queue_or_buffer_always_has_a_completion_on_its_way) {
  constexpr std::uint32_t kBufferBytes = 8 * kMessageBytes;
  for (const std::uint32_t largest_bytes : {std::uint32_t{64}, std::uint32_t{kMessageBytes}}) {
    std::mt19937 random(largest_bytes);
    SendQueueAccounting<ByteRing::Piece> accounting(32, kBufferBytes);
    ByteRing ring(kBufferBytes);
    std::deque<std::uint32_t> signalled;
    std::size_t completions = 0;
    for (int posted = 0; posted < 20'000; ++posted) {
      const std::uint32_t size_bytes = 1 + random() % largest_bytes;
      std::optional<ByteRing::Piece> piece;
      while (accounting.free_slots() <= 1 || !(piece = ring.take(size_bytes))) {
        ASSERT_FALSE(signalled.empty()) << "stuck after " << posted;
        accounting.complete(signalled.front());
        signalled.pop_front();
        ++completions;
        while (const auto ended = accounting.retire()) ring.release(ended->held_bytes);
      }
      const std::uint32_t number = accounting.next_number();
      if (accounting.add(*piece, {.buffer_bytes = piece->held_bytes})) signalled.push_back(number);
    }
    EXPECT_LT(completions, 20'000U / 3);
  }
}

/// The sizes of the slices of each request.
std::vector<std::vector<std::size_t>> split(const std::vector<std::size_t>& sizes,
                                            std::size_t max_slices, std::size_t max_bytes) {
  std::array<std::byte, 100> memory{};
  std::vector<Slice> slices;
  std::byte* next = memory.data();
  slices.reserve(sizes.size());
  for (const std::size_t size : sizes) slices.emplace_back(std::exchange(next, next + size), size);
  Splitter splitter;
  splitter.start(slices);
  std::vector<std::vector<std::size_t>> requests;
  for (next = memory.data(); !splitter.done();) {
    const std::byte* start = next;
    auto& request = requests.emplace_back();
    const std::size_t size_bytes = splitter.next(max_slices, max_bytes, [&](const Slice& slice) {
      EXPECT_EQ(slice.data, next);
      next += slice.size_bytes;
      request.push_back(slice.size_bytes);
    });
    EXPECT_EQ(start + size_bytes, next);
  }
  return requests;
}

TEST(Splitter, requests_fit_the_slice_count_and_the_message_size) {
  using Requests = std::vector<std::vector<std::size_t>>;
  EXPECT_EQ(split({1, 2, 3}, 3, 6), (Requests{{1, 2, 3}}));
  EXPECT_EQ(split({1, 2, 3}, 1, 99), (Requests{{1}, {2}, {3}}));
  EXPECT_EQ(split({25}, 4, 10), (Requests{{10}, {10}, {5}}));
  EXPECT_EQ(split({4, 8, 1, 1, 10}, 2, 10), (Requests{{4, 6}, {2, 1}, {1, 9}, {1}}));
}

ibv_gid_entry gid(std::uint32_t port, std::uint32_t index, const char* address, ibv_gid_type type,
                  std::uint32_t interface = 2) {
  ibv_gid_entry entry{
      .gid_index = index, .port_num = port, .gid_type = type, .ndev_ifindex = interface};
  inet_pton(AF_INET6, address, entry.gid.raw);
  return entry;
}

TEST(NegotiatedParams, the_roce_v2_gid_of_the_local_address_is_chosen) {
  const std::vector table = {gid(2, 3, "::ffff:192.0.2.1", IBV_GID_TYPE_ROCE_V2),
                             gid(1, 0, "fe80::1", IBV_GID_TYPE_ROCE_V1),
                             gid(1, 1, "fe80::1", IBV_GID_TYPE_ROCE_V2),
                             gid(1, 2, "::ffff:192.0.2.1", IBV_GID_TYPE_ROCE_V1),
                             gid(1, 3, "::ffff:192.0.2.1", IBV_GID_TYPE_ROCE_V2, 7),
                             gid(1, 4, "::ffff:192.0.2.1", IBV_GID_TYPE_ROCE_V2),
                             gid(1, 5, "::ffff:192.0.2.2", IBV_GID_TYPE_ROCE_V1)};
  for (const std::uint32_t index : {2, 4}) {
    const auto chosen = roce_v2_equivalent(table, 1, index);
    ASSERT_TRUE(chosen);
    EXPECT_EQ(describe_gid(*chosen), "GID 4 (::ffff:192.0.2.1, RoCE v2)");
  }
  EXPECT_FALSE(roce_v2_equivalent(table, 1, 5));
}

TEST(NegotiatedParams, both_ends_negotiate_the_lesser_of_each) {
  const Hello large{.capabilities = kHasImmediates | kHasRoceV2,
                    .credits = 64,
                    .mtu = IBV_MTU_4096,
                    .read_depth = 4};
  const Hello small{
      .capabilities = kHasRoceV2, .credits = 8, .mtu = IBV_MTU_1024, .read_depth = 16};
  for (const NegotiatedParams& params :
       {must(negotiate(large, small)), must(negotiate(small, large))}) {
    EXPECT_EQ(mtu_bytes(params.mtu), 1024U);
    EXPECT_EQ(params.read_depth, 4);
    EXPECT_FALSE(params.immediates);
    EXPECT_TRUE(params.roce_v2);
  }
  EXPECT_TRUE(failed_with(negotiate(large, Hello{}), Errc::kProtocol));
}

TEST(NegotiatedParams, foreign_private_data_is_refused_and_a_reject_is_explained) {
  const Hello ours;
  const Hello newer{.version = kVersion + 1};
  const Hello exhausted{.reject_reason = static_cast<std::uint16_t>(RejectReason::kNoResources)};
  const std::array<std::byte, 56> padding{};
  EXPECT_OK(parse_hello(bytes_of(ours)));
  EXPECT_TRUE(failed_with(parse_hello(bytes_of(ours).first(15)), Errc::kProtocol));
  EXPECT_TRUE(failed_with(parse_hello(padding), Errc::kProtocol));
  EXPECT_TRUE(failed_with(explain_reject(padding), Errc::kRefused, "no farblock listens"));
  EXPECT_TRUE(failed_with(explain_reject(bytes_of(newer)), Errc::kUnsupported, "version 2"));
  EXPECT_TRUE(failed_with(explain_reject(bytes_of(exhausted)), Errc::kNoResources, "locked"));
}

TEST(AckTimeout, is_rounded_up_to_what_a_device_takes_and_never_turned_off) {
  using std::chrono::milliseconds;
  EXPECT_EQ(ack_timeout_exponent(kDefaultAckTimeout), 14);
  EXPECT_EQ(ack_timeout_exponent(milliseconds(68)), 15);
  EXPECT_EQ(ack_timeout_exponent(milliseconds(1)), 8);
  EXPECT_EQ(ack_timeout_exponent(milliseconds(0)), 1);
  EXPECT_EQ(ack_timeout_exponent(milliseconds::max()), 31);
}

TEST(Cookies, follow_the_hello_and_are_zero_if_the_peer_sends_none) {
  const PrivateData data{.cookie = {7, 8}};
  EXPECT_EQ(parse_cookie(bytes_of(data)).answer, 8U);
  EXPECT_EQ(parse_cookie(bytes_of(data.hello)).request, 0U);
  EXPECT_EQ(parse_cookie(bytes_of(data).first(sizeof data - 1)).request, 0U);
}

TEST(OnDemand, only_memory_that_no_disk_backs_is_prefetched) {
  const os::Fd shared(memfd_create("guest", MFD_CLOEXEC));
  EXPECT_TRUE(may_prefetch(-1));
  EXPECT_TRUE(may_prefetch(shared.get()));
  EXPECT_FALSE(has_huge_pages(shared.get()));
  const os::Fd other(open("/proc/self/comm", O_RDWR | O_CLOEXEC));
  ASSERT_GE(other.get(), 0);
  EXPECT_FALSE(may_prefetch(other.get()));
}

TEST(Topology, the_cores_near_a_device_get_its_first_vectors) {
  const std::vector<unsigned> local = parse_cpu_list("2-3,6,8-9");
  EXPECT_EQ(local, (std::vector<unsigned>{2, 3, 6, 8, 9}));
  std::vector<unsigned> ranks;
  for (unsigned cpu = 0; cpu <= 10; ++cpu) ranks.push_back(interrupt_rank(local, cpu));
  EXPECT_EQ(ranks, (std::vector<unsigned>{5, 6, 0, 1, 7, 8, 2, 9, 3, 4, 10}));
  EXPECT_EQ(interrupt_rank(parse_cpu_list(""), 3), 3U);
}

}  // namespace
}  // namespace farblock::fabric::verbs
