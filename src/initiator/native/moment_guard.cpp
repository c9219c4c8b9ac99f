#include "initiator/native/moment_guard.h"

#include "os/error.h"
#include "protocol/native/history.h"

namespace farblock::initiator::native {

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
  offered_ = view->moment;
  if (view_.moment == 0) {
    view_ = *view;
    confirmed_ = offered_;
  }
  // A volume that is served read-only from now on is no longer guarded against other programs.
  if ((view->flags & protocol::ViewState::kLive) != 0) view_.flags = view->flags;
  return offered_ == confirmed_;
}

Result<> MomentGuard::confirm(const block::WriteMark& mark) {
  const block::Written written =
      block::written_between(first_mark_.value_or(block::WriteMark{}), mark);
  if (written != block::Written::kNo) {
    return fail(Errc::kDataLost, "the volume {} written since",
                written == block::Written::kYes ? "was" : "may have been");
  }
  confirmed_ = offered_;
  return {};
}

std::optional<block::WriteMark> MomentGuard::fixed_mark(std::uint64_t identity) const {
  if ((view_.flags & protocol::ViewState::kLive) != 0) return std::nullopt;
  block::WriteMark mark = first_mark_.value_or(block::WriteMark{});
  // The snapshot has waited for the changes that were in flight.
  mark.flags = mark.flags & ~block::WriteMark::kChanging;
  if (block::written_between(mark, mark) == block::Written::kNo) return mark;
  return block::WriteMark{.identity = identity, .counter = view_.moment};
}

}  // namespace farblock::initiator::native
