#include "initiator/native/moment_guard.h"

#include "os/error.h"
#include "protocol/native/history.h"

namespace farblock::initiator::native {

// The target may have kept the snapshot of an attach whose answer was lost. Only the older mark is
// from before that one.
void MomentGuard::note_first_mark(const block::WriteMark& mark) {
  needs_first_mark_ = false;
  if (mark.identity != first_mark_.identity) first_mark_ = mark;
}

Result<bool> MomentGuard::note_attached(const protocol::Control& reply,
                                        const protocol::VolumeDescriptor& volume) {
  Bytes rest = reply.body;
  const auto view = take<protocol::Attached>(rest) && take<protocol::InheritedState>(rest)
                        ? take<protocol::ViewState>(rest)
                        : std::nullopt;
  if (!view || view->moment == 0 || view->size_bytes == 0 || view->size_bytes < view_.size_bytes ||
      view->size_bytes % volume.block_size_bytes != 0) {
    return fail(Errc::kProtocol, "the target's description of the snapshot is malformed");
  }
  offered_ = *view;
  // A volume that is served read-only from now on is no longer guarded against other programs.
  if ((view->flags & protocol::ViewState::kLive) != 0) view_.flags = view->flags;
  return view->moment == confirmed_;
}

Result<> MomentGuard::confirm(const block::WriteMark& mark) {
  const block::Written written = block::written_between(first_mark_, mark);
  if (view_.moment == 0) {
    view_ = offered_;
    second_mark_ = mark;
  } else if (written != block::Written::kNo) {
    return fail(Errc::kDataLost, "the volume {} written since",
                written == block::Written::kYes ? "was" : "may have been");
  }
  confirmed_ = offered_.moment;
  return {};
}

std::optional<block::WriteMark> MomentGuard::fixed_mark(std::uint64_t identity) const {
  if ((view_.flags & protocol::ViewState::kLive) != 0) return std::nullopt;
  block::WriteMark mark = second_mark_;
  if (block::written_between(first_mark_, mark) != block::Written::kNo) {
    // The snapshot may hold any of the changes between the two, so it equals no mark of the volume.
    mark.changes = view_.moment | (std::uint64_t{1} << 63);
    mark.stamp = 0;
    mark.flags = mark.flags & ~block::WriteMark::kChanging;
  }
  if (block::written_between(mark, mark) == block::Written::kNo) return mark;
  return block::WriteMark{.identity = identity, .counter = view_.moment};
}

}  // namespace farblock::initiator::native
