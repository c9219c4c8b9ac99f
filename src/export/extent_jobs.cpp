#include "export/extent_jobs.h"

#include "block/range.h"
#include "export/session_views.h"
#include "os/error.h"

namespace farblock::exports {
namespace {

constexpr std::size_t kMaxExtentJobs = 4;

}  // namespace

Result<> ExtentJobs::submit(ConnectionId id, ExtentsRequest request) {
  const Session* const session = table_.wake(id)->session;
  if (session == nullptr || !session->attached) {
    return fail(Errc::kProtocol, "received extents, but expected attach");
  }
  const ExportedVolume& exported = *session->state->exported;
  const block::Bounds bounds{session->view ? session->view->size_bytes : exported.size().size_bytes,
                             exported.volume->info().block_size_bytes};
  const auto [offset_bytes, length_bytes] = request.range;
  const Errc checked =
      length_bytes == 0 || request.max_extents == 0
          ? Errc::kInvalidArgument
          : block::check_range(block::Op::kRead, offset_bytes, length_bytes, bounds);
  if (checked != Errc::kOk) {
    return fail(checked, "ask for one or more extents in whole blocks of {} within {} bytes",
                bounds.block_size_bytes, bounds.size_bytes);
  }
  if (session->reads_snapshot && !session->view)
    return fail(Errc::kCancelled, "the session is ending");
  std::deque<Waiting>& waiting = by_volume_[exported.id].waiting;
  std::erase_if(waiting, [this](const Waiting& each) { return has_left(each.client); });
  waiting.push_back({id, session->id, std::move(request)});
  start_waiting(exported.id);
  return {};
}

bool ExtentJobs::has_left(ConnectionId id) const {
  const auto found = table_.clients_.find(id);
  return found == table_.clients_.end() || found->second.gone.has_value();
}

void ExtentJobs::start_waiting(std::uint64_t volume) {
  Jobs& jobs = by_volume_.at(volume);
  while (jobs.running < kMaxExtentJobs && !jobs.waiting.empty()) {
    Waiting next = std::move(jobs.waiting.front());
    jobs.waiting.pop_front();
    if (has_left(next.client)) continue;
    Session* const session = table_.clients_.at(next.client).session;
    // A detach closes the snapshot before it ends the session.
    if (session == nullptr || session->id != next.session ||
        (session->reads_snapshot && !session->view)) {
      next.request.done(fail(Errc::kCancelled, "the session has ended"));
      continue;
    }
    ++jobs.running;
    start(*session, std::move(next));
  }
  if (jobs.running == 0) by_volume_.erase(volume);
}

void ExtentJobs::start(Session& session, Waiting next) {
  table_.run_job(session,
                 [this, exported = session.state->exported, view = session.view,
                  asked = std::move(next)]() -> Effects::Completion {
                   volume::Volume& read = view ? *view->volume : *exported->volume;
                   auto map = read.extents(asked.request.range, asked.request.max_extents);
                   if (!map) map = fail(map.error(), "volume {}", exported->name);
                   return [this, asked, volume = exported->id, found = std::move(map)] {
                     if (!has_left(asked.client)) asked.request.done(found);
                     --by_volume_.at(volume).running;
                     start_waiting(volume);
                   };
                 });
}

}  // namespace farblock::exports
