// The limit on the segment lists that one session makes a target hold.
#include "os/thread/thread.h"
#include "protocol/native/io.h"
#include "rig.h"

namespace farblock::test {
namespace {

class SegmentLimit : public OnEachTransport {};
ON_EACH_TRANSPORT(SegmentLimit);

TEST_P(SegmentLimit, a_request_past_it_fails_alone_and_the_room_comes_back) {
  constexpr std::size_t kDepth = 1024;
  constexpr std::size_t kPieceBytes = kBlock / protocol::kMaxSegments;
  settings.cpus = {os::usable_cpus().back()};
  serve_faulty(GetParam());
  Disk disk = open();
  const Buffer buffer = must(disk.allocate(kBlock));
  std::vector<Segment> pieces;
  for (std::size_t at = 0; at < kBlock; at += kPieceBytes) {
    pieces.push_back(buffer.segment(at, kPieceBytes));
  }
  std::array full{must(disk.open_queue(kDepth)), must(disk.open_queue(kDepth))};
  faulty->stall(2 * kDepth);
  std::size_t held = 0;
  for (Queue& queue : full) {
    for (std::size_t i = 0; i < kDepth; ++i) ASSERT_OK(queue.read(0, pieces, i));
    held += kDepth;
    ASSERT_TRUE(poll_until(queue, [&] { return faulty->stalled() == held; }));
  }
  Queue last = must(disk.open_queue(1));
  ASSERT_OK(last.read(0, pieces, 0));
  EXPECT_EQ(next(last).status, Errc::kNoResources);
  EXPECT_TRUE(target_log.shows("too many segments in flight"));

  Disk other = open(false);
  const Buffer others = must(other.allocate(kBlock));
  const std::array halves{others.segment(0, kBlock / 2), others.segment(kBlock / 2, kBlock / 2)};
  Queue bystander = must(other.open_queue(1));
  ASSERT_OK(bystander.read(0, halves, 0));
  EXPECT_OK(next(bystander).status);

  faulty->resume();
  for (Queue& queue : full) {
    for (std::size_t i = 0; i < kDepth; ++i) ASSERT_OK(next(queue).status);
  }
  ASSERT_OK(last.read(0, pieces, 0));
  EXPECT_OK(next(last).status);
}

}  // namespace
}  // namespace farblock::test
