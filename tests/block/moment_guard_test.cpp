// What the write marks of a snapshot's disk prove.
#include "initiator/native/moment_guard.h"

#include "protocol/native/history.h"
#include "support/testing.h"

namespace farblock::initiator::native {
namespace {

using block::Written;

block::WriteMark mark_after(std::uint64_t changes, std::uint32_t flags = 0) {
  return {.identity = 1, .counter = 2, .changes = changes, .flags = flags};
}

// Returns whether the guard takes the moment.
bool attach_to_moment(MomentGuard& guard, std::uint64_t moment, const block::WriteMark& after) {
  struct {
    protocol::Attached attached;
    protocol::InheritedState inherited;
    protocol::ViewState view;
  } const body{.view = {.moment = moment, .size_bytes = 512}};
  protocol::Control reply;
  const Bytes bytes = bytes_of(body);
  reply.body = {bytes.begin(), bytes.end()};
  protocol::VolumeDescriptor volume;
  volume.block_size_bytes = 512;
  return test::must(guard.note_attached(reply, volume)) || guard.confirm(after).has_value();
}

block::WriteMark mark_of_snapshot(const block::WriteMark& before, const block::WriteMark& after) {
  MomentGuard guard;
  guard.note_first_mark(before);
  EXPECT_TRUE(attach_to_moment(guard, 9, after));
  const block::WriteMark mark = guard.fixed_mark(1).value_or(block::WriteMark{});
  EXPECT_EQ(block::written_between(mark, mark), Written::kNo);
  return mark;
}

TEST(MomentGuard, a_snapshot_equals_a_live_mark_only_if_no_change_overlapped_its_attach) {
  const block::WriteMark live = mark_after(5);
  EXPECT_EQ(block::written_between(mark_of_snapshot(live, live), live), Written::kNo);
  const block::WriteMark held = mark_after(5, block::WriteMark::kChanging);
  EXPECT_EQ(block::written_between(mark_of_snapshot(held, held), live), Written::kYes);
  EXPECT_EQ(block::written_between(live, mark_of_snapshot(live, mark_after(6))), Written::kYes);
}

TEST(MomentGuard, a_mark_from_after_an_attach_whose_answer_was_lost_confirms_no_other_moment) {
  MomentGuard guard;
  guard.note_first_mark(mark_after(5));
  guard.note_disconnect();
  ASSERT_TRUE(guard.needs_first_mark());
  guard.note_first_mark(mark_after(6));
  EXPECT_TRUE(attach_to_moment(guard, 9, mark_after(6)));
  guard.note_disconnect();
  EXPECT_FALSE(attach_to_moment(guard, 10, mark_after(6)));
}

}  // namespace
}  // namespace farblock::initiator::native
