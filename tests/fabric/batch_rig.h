// Scattered ranges between two nodes, and what their memory must hold afterwards.
#pragma once

#include <algorithm>
#include <deque>
#include <random>

#include "fabric/fixture.h"

namespace farblock::fabric {

/// The client posts batches, and the server owns the remote regions.
class BatchTest : public FabricTest {
 protected:
  static constexpr std::size_t kPageBytes = 4096;

  /// A region of the server's on its heap, which shm reaches only in frames.
  Region heap_region(std::size_t size_bytes) {
    std::vector<std::byte>& heap = heaps_.emplace_back(test::random_bytes(size_bytes, ++seed_));
    return test::must(server_node->domain.register_memory(heap, {.access = Access::kReadWrite}));
  }

  BatchRange range(const Region& local, std::size_t local_offset_bytes, const Region& owned,
                   std::size_t offset_bytes, std::size_t size_bytes) {
    const RemoteRegion remote = owned.remote();
    auto known = std::ranges::find(owned_, remote.key, [](const Owned& o) { return o.remote.key; });
    if (known == owned_.end()) known = owned_.insert(known, {remote, owned.data()});
    return {local.slice(local_offset_bytes, size_bytes), &known->remote, offset_bytes};
  }

  /// Pairs the first `count` slots of the two regions at random. Each range fills its slot.
  std::vector<BatchRange> scatter(const Region& local, const Region& owned, std::size_t count,
                                  std::size_t slot_bytes = kPageBytes) {
    std::vector<BatchRange> ranges;
    for (const std::size_t slot : shuffled(count)) {
      ranges.push_back(
          range(local, ranges.size() * slot_bytes, owned, slot * slot_bytes, slot_bytes));
    }
    std::ranges::shuffle(ranges, random_);
    return ranges;
  }

  std::vector<std::size_t> shuffled(std::size_t count) {
    std::vector<std::size_t> numbers(count);
    for (std::size_t i = 0; i < count; ++i) numbers[i] = i;
    std::ranges::shuffle(numbers, random_);
    return numbers;
  }

  /// The owner's bytes of a range that came from range().
  std::span<std::byte> remote_bytes(const BatchRange& of) const {
    const auto known =
        std::ranges::find(owned_, of.region, [](const Owned& o) { return &o.remote; });
    return {known->data + of.offset_bytes, of.local.size_bytes};
  }

  ::testing::AssertionResult both_ends_agree(std::span<const BatchRange> ranges) const {
    for (const BatchRange& each : ranges) {
      auto same = same_bytes({each.local.data, each.local.size_bytes}, remote_bytes(each));
      if (!same) return same << " in range " << &each - ranges.data();
    }
    return ::testing::AssertionSuccess();
  }

  /// Returns once the bytes are at their destination.
  ::testing::AssertionResult moves(Operation operation, std::span<const BatchRange> ranges) {
    const Errc posted = post(operation, ranges, {.context = 77});
    if (posted != Errc::kOk) return ::testing::AssertionFailure() << describe(posted);
    const Completion done = next(client);
    std::size_t total_bytes = 0;
    for (const BatchRange& each : ranges) total_bytes += each.local.size_bytes;
    EXPECT_OK(done.status);
    EXPECT_EQ(done.operation, operation);
    EXPECT_EQ(done.context, 77U);
    EXPECT_EQ(done.size_bytes, total_bytes);
    if (operation == Operation::kWrite) {
      if (auto flushed = completes(client, client->flush()); !flushed) return flushed;
    }
    return both_ends_agree(ranges);
  }

  Errc post(Operation operation, std::span<const BatchRange> ranges, Post how = {}) {
    return operation == Operation::kRead ? client->read_batch(ranges, how)
                                         : client->write_batch(ranges, how);
  }

  void expect_next(std::uint64_t context, Errc status) {
    const Completion completion = next(client);
    EXPECT_EQ(completion.context, context);
    EXPECT_EQ(completion.status, status);
  }

  std::mt19937_64 random_{1};

 private:
  struct Owned {
    RemoteRegion remote;
    std::byte* data;
  };

  std::deque<Owned> owned_;
  std::deque<std::vector<std::byte>> heaps_;
  std::uint64_t seed_ = 1000;
};

inline constexpr std::array kBothWays = {Operation::kWrite, Operation::kRead};

}  // namespace farblock::fabric
