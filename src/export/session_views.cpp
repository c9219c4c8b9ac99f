#include "export/session_views.h"

#include "export/snapshot/snapshot.h"
#include "os/error.h"

namespace farblock::exports {
namespace {

// Each costs the volume's writers time. One volume's readers cannot take all that a process allows.
constexpr std::size_t kMaxViewsOfAVolume = 32;

Result<std::shared_ptr<const SessionView>> take_view(const std::shared_ptr<ExportedVolume>& source,
                                                     std::uint64_t moment, const LogCallback& log) {
  auto view = std::make_shared<SessionView>();
  view->id = moment;
  view->source = source;
  view->volume = source->volume;
  view->is_live = source->volume->info().read_only && source->volume->cluster_lock() == nullptr;
  if (!view->is_live) FARBLOCK_TRY(assign(view->volume, open_view(*source, log)));
  view->size_bytes = view->volume->size_bytes();
  return view;
}

// Other codes would tell the client something about its address, its key or its claim.
Errc code_for_client(Errc code) {
  const bool keeps =
      code == Errc::kNoSpace || code == Errc::kUnsupported || code == Errc::kNoResources;
  return keeps ? code : Errc::kIo;
}

}  // namespace

Result<bool> SessionViews::open(Session& session) {
  session.reads_snapshot = true;
  if (session.view || session.jobs != 0) return session.view != nullptr;
  ExportState& state = *session.state;
  for (Session* earlier : state.sessions.rivals(session)) {
    earlier->may_return = false;
    if (earlier->instance == session.instance && earlier->view) session.view = earlier->view;
  }
  std::size_t& count = counts_[&state];
  if (!session.view && count >= kMaxViewsOfAVolume) {
    return fail(Errc::kNoResources,
                "volume {} has {} readers of snapshots already; try again later",
                state.exported->name, kMaxViewsOfAVolume);
  }
  ++count;
  if (session.view) return true;
  const auto watched = table_.effects_.watch_job(*state.exported, "a reader's snapshot",
                                                 state.exported->volume->storage_name());
  table_.run_job(session,
                 [this, &session, watched, source = state.exported, log = table_.options_.log,
                  moment = table_.effects_.random_id()]() -> Effects::Completion {
                   // The completion gives its reference away, so that it never holds the last.
                   return [this, &session, view = take_view(source, moment, log)]() mutable {
                     on_opened(session, std::move(view));
                   };
                 });
  return false;
}

void SessionViews::on_opened(Session& session, Result<std::shared_ptr<const SessionView>> view) {
  if (view) {
    session.view = std::move(*view);
    return;
  }
  give_back(*session.state);
  SessionTable::Client* const client =
      session.connection ? table_.wake(*session.connection) : nullptr;
  if (client == nullptr) return;
  table_.complete(
      *client, fail(code_for_client(view.error().code), "cannot take a snapshot of volume {}: {}",
                    session.state->exported->name, view.error().message));
  table_.end_session(*client);
}

void SessionViews::give_back(const ExportState& state) {
  if (--counts_.at(&state) == 0) counts_.erase(&state);
}

void SessionViews::close(Session& session) {
  if (!session.view) return;
  table_.run_job(session,
                 [this, &state = *session.state,
                  view = std::move(session.view)]() mutable -> Effects::Completion {
                   view.reset();
                   return [this, &state] { give_back(state); };
                 });
}

bool SessionViews::retire(Session& session) {
  if (!session.view) return false;
  kept_until_.try_emplace(session.id);
  return true;
}

TimePoint SessionViews::advance(TimePoint now) {
  TimePoint next = TimePoint::max();
  for (auto kept = kept_until_.begin(); kept != kept_until_.end();) {
    Session& session = *table_.sessions_.at(kept->first);
    const TimePoint until = kept->second.value_or(now + kKeptFor);
    if (session.may_return && session.attached && now < until && !table_.volumes_.stopping &&
        !session.state->release && !session.state->lost) {
      kept++->second = until;
      next = std::min(next, until);
    } else {
      kept = kept_until_.erase(kept);
      close(session);
    }
  }
  return next;
}

}  // namespace farblock::exports
