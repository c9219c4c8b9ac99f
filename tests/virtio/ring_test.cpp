// A device's ring against a driver's, in one thread: notifications, crashes and hostile contents.
#include <fcntl.h>
#include <sys/eventfd.h>

#include <random>

#include "support/testing.h"
#include "virtio/blk/request.h"
#include "virtio/ring/device_ring.h"
#include "virtio/ring/driver_ring.h"

namespace farblock::virtio {
namespace {

using test::must;

constexpr std::uint32_t kSize = 8;
constexpr std::uint64_t kBase = 0x10000;
constexpr std::size_t kMemoryBytes = 0x4000;

class Rings : public ::testing::Test {
 protected:
  Rings() {
    must(memory_.add({.guest_address = kBase, .bytes = mapping_->bytes(), .mapping = mapping_}));
  }

  DeviceRing device(bool event_index, std::uint16_t next_available = 0) {
    return {{.ring = ring_,
             .next_available = next_available,
             .journal = RingJournal(journal_),
             .resources = {.memory = memory_, .call = call_, .event_index = event_index}},
            *signaller_};
  }

  bool called() {
    eventfd_t count = 0;
    return eventfd_read(call_->get(), &count) == 0;
  }

  std::vector<std::uint16_t> take_all(DeviceRing& from) {
    std::vector<std::uint16_t> heads;
    while (const auto head = from.take(*chain_)) heads.push_back(*head);
    return heads;
  }

  std::shared_ptr<os::Mapping> mapping_ =
      std::make_shared<os::Mapping>(must(os::Mapping::anonymous(kMemoryBytes)));
  Ring ring_{mapping_->data(), mapping_->data() + 0x100, mapping_->data() + 0x200, kSize};
  GuestMemory memory_;
  std::vector<std::uint64_t> journal_ = std::vector<std::uint64_t>(RingJournal::words_for(kSize));
  std::shared_ptr<os::Fd> call_ = std::make_shared<os::Fd>(eventfd(0, EFD_NONBLOCK));
  std::unique_ptr<os::Signaller> signaller_ = must(os::Signaller::create());
  std::unique_ptr<Chain> chain_ = std::make_unique<Chain>();
};

class Notifications : public Rings, public ::testing::WithParamInterface<bool> {};
INSTANTIATE_TEST_SUITE_P(event_index, Notifications, ::testing::Bool());

TEST_P(Notifications, only_a_side_that_has_armed_is_notified_also_when_the_indices_wrap) {
  DriverRing driver(ring_, GetParam());
  DeviceRing served = device(GetParam());
  called();
  for (unsigned round = 0; round < 66000; ++round) {
    const bool device_sleeps = round % 3 == 0;
    const bool driver_sleeps = round % 5 == 0;
    ASSERT_FALSE(served.take(*chain_));
    ASSERT_TRUE(!device_sleeps || served.arm());
    ASSERT_TRUE(!driver_sleeps || driver.arm());
    driver.offer(round % kSize);
    ASSERT_EQ(driver.publish(), device_sleeps) << round;
    ASSERT_EQ(served.take(*chain_), round % kSize);
    served.complete(round % kSize, round);
    served.publish();
    ASSERT_EQ(called(), driver_sleeps) << round;
    driver.disarm();
    ASSERT_EQ(driver.take_used()->written_bytes, round);
  }
}

TEST_P(Notifications, arming_fails_when_work_has_come) {
  DriverRing driver(ring_, GetParam());
  DeviceRing served = device(GetParam());
  driver.offer(1);
  EXPECT_TRUE(driver.publish());
  EXPECT_FALSE(served.arm());
  served.complete(*served.take(*chain_), 0);
  served.publish();
  EXPECT_FALSE(driver.arm());
}

TEST_F(Rings, a_successor_gets_the_unfinished_chains_in_their_order_and_then_the_new_ones) {
  DriverRing driver(ring_, false);
  for (const std::uint16_t head : {5, 0, 3, 2}) driver.offer(head);
  static_cast<void>(driver.publish());
  DeviceRing killed = device(false);
  take_all(killed);
  killed.complete(3, 0);
  killed.publish();
  killed.complete(2, 0);  // Never published.
  driver.offer(3);
  static_cast<void>(driver.publish());

  DeviceRing successor = device(false, ring_.used_index().load());
  EXPECT_EQ(take_all(successor), (std::vector<std::uint16_t>{5, 0, 2, 3}));
}

TEST_F(Rings, a_chain_that_was_published_just_before_a_crash_is_not_served_again) {
  DriverRing driver(ring_, false);
  for (const std::uint16_t head : {4, 6}) driver.offer(head);
  static_cast<void>(driver.publish());
  DeviceRing killed = device(false);
  take_all(killed);
  const std::vector<std::uint64_t> before = journal_;
  killed.complete(6, 0);
  killed.publish();
  std::copy(before.begin(), before.end(), journal_.begin());

  DeviceRing successor = device(false);
  EXPECT_EQ(take_all(successor), std::vector<std::uint16_t>{4});
}

TEST_F(Rings, a_ring_that_was_stopped_starts_where_the_front_end_says) {
  DeviceRing first = device(false);
  first.stop_taking();
  EXPECT_EQ(first.close(), 0);
  ring_.available_head(700).store(2);
  ring_.available_index().store(701);
  DeviceRing second = device(false, 700);
  EXPECT_EQ(take_all(second), std::vector<std::uint16_t>{2});
}

TEST_F(Rings, random_descriptors_never_lead_outside_guest_memory) {
  std::mt19937_64 random(1);
  const auto inside = [&](const std::byte* start, std::size_t size_bytes) {
    return within(start - mapping_->data(), size_bytes, kMemoryBytes);
  };
  unsigned sound = 0;
  for (unsigned round = 0; round < 5000; ++round) {
    // The second half is out of the ring's reach, for indirect tables.
    for (std::uint16_t index = 0; index < 2 * kSize; ++index) {
      const std::array<std::uint64_t, 6> addresses{
          kBase + 16 * kSize,       kBase + 0x1000,
          kBase + 0x1000,           kBase + random() % kMemoryBytes,
          kBase + kMemoryBytes - 8, ~(random() % 32)};
      const std::array<std::uint32_t, 6> sizes{0, 1, 16, 16, 513, UINT32_MAX - 15};
      DriverRing(ring_, false)
          .set_descriptor(index, {addresses[random() % 6], sizes[random() % 6],
                                  static_cast<std::uint16_t>(random() % 5),
                                  static_cast<std::uint16_t>(random() % (kSize + 1))});
    }
    chain_->load(ring_, 0, memory_);
    ASSERT_TRUE(chain_->last_writable() == nullptr || inside(chain_->last_writable(), 1));
    for (block::ScatterList list : {chain_->readable(), chain_->writable()}) {
      while (!list.empty()) {
        const block::ScatterEntry piece = list.take_piece();
        ASSERT_TRUE(inside(piece.data, piece.size_bytes));
      }
    }
    if (blk::Request::parse(*chain_).fault == nullptr) ++sound;
  }
  EXPECT_GT(sound, 0U);
}

TEST_F(Rings, bad_chains_later_in_a_batch_do_not_harm_those_before_them) {
  DriverRing driver(ring_, false);
  DeviceRing served = device(false);
  driver.set_descriptor(0, {kBase + 0x1000, 16, 0, 0});
  driver.set_descriptor(1, {kBase + kMemoryBytes - 1, 48, Descriptor::kIndirect, 0});
  driver.set_descriptor(2, {UINT64_MAX, 16, 0, 0});
  for (const std::uint16_t head : std::array<std::uint16_t, 4>{0, 1, 2, UINT16_MAX}) {
    driver.offer(head);
  }
  static_cast<void>(driver.publish());
  EXPECT_EQ(served.take(*chain_), 0);
  EXPECT_EQ(chain_->fault(), nullptr);
  EXPECT_EQ(take_all(served), (std::vector<std::uint16_t>{1, 2}));
  EXPECT_NE(served.take_fault(), nullptr);
}

TEST_F(Rings, signalling_a_full_blocking_eventfd_returns) {
  const os::Fd full(eventfd(0, 0));
  ASSERT_EQ(eventfd_write(full.get(), UINT64_MAX - 1), 0);
  signaller_->signal(full.get());
  EXPECT_TRUE(os::wait_readable(full.get(), {}));
}

}  // namespace
}  // namespace farblock::virtio
