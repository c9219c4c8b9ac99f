// Volumes that several targets serve. Their cluster judges claims and shuts other targets out; the
// registry still fences its own sessions. Each call to the cluster is a Job, one at a time.
#include <algorithm>

#include "os/error.h"
#include "target/registry.h"
#include "volume/cluster.h"

namespace farblock::target {
namespace {

constexpr Duration kAskClusterAgainAfter = std::chrono::seconds(1);

}  // namespace

void Registry::on_grown(std::uint64_t volume) {
  const Shelf* shelf = shelf_of(volume);
  if (shelf != nullptr) FARBLOCK_ASSERT(shelf->served->catch_up().has_value());
}

void Registry::on_lost(std::uint64_t volume, const std::string& why) {
  Shelf* shelf = shelf_of(volume);
  if (shelf == nullptr) return;
  if (!shelf->lost) {
    log(options_.log, LogLevel::kWarning, "volume {} has to be reopened: {}", shelf->served->name,
        why);
    shelf->try_again_at.reset();
  }
  shelf->lost = why;
  ++shelf->losses;
  shelf->locked = false;
  dismiss_all_of(*shelf, "the target has lost the volume");
}

bool Registry::owes_drop(const Shelf& shelf) {
  return shelf.locked &&
         std::none_of(shelf.sessions.begin(), shelf.sessions.end(), [](const Session* each) {
           return each->generation != 0 && each->link.has_value();
         });
}

void Registry::ask_cluster(LinkId link, Client& client, const Claim::Ask& ask) {
  Shelf& shelf = *client.shelf;
  // Until the drop, the cluster takes a writer that has gone for one that is still there.
  if (shelf.busy || owes_drop(shelf)) return;
  shelf.busy = client.awaits_job = true;
  effects_.run([&shelf, link, volume = shelf.served->volume,
                wanted = volume::Cluster::Ask{
                    ask.name, ask.generation, ask.force,
                    client.pending->body_as<protocol::Attach>()->instance}]() -> Event {
    const Result<std::uint64_t> generation = volume->cluster()->take_claim(wanted);
    return [&shelf, link, holder = wanted.holder, generation](Registry& self) {
      self.on_cluster_answer(shelf, link, holder, generation);
    };
  });
}

void Registry::on_cluster_answer(Shelf& shelf, LinkId link, const std::string& holder,
                                 const Result<std::uint64_t>& generation) {
  shelf.busy = false;
  Client* const client = end_wait_for_job(link);
  if (shelf.lost) return;
  if (!generation) {
    if (client == nullptr) return;
    const auto& [code, cause] = generation.error();
    const bool is_verdict = code == Errc::kBusy || code == Errc::kFenced;
    return finish_step(
        link, *client,
        fail(is_verdict ? code : Errc::kRefused, "volume {}: {}", shelf.served->name, cause));
  }
  shelf.locked = true;
  const Claim::Ask granted{holder, *generation, false};
  if (client != nullptr) {
    const Result<> in_order = check_order(*client, holder);
    if (in_order) return begin_session(link, *client, &granted);
    finish_step(link, *client, fail(in_order.error()));
  }
  // Nobody takes the claim up, but the earlier writer has lost it all the same.
  shelf.claim.grant(granted, 0);
  for (Session* session : shelf.sessions) {
    if (session->generation != 0) fence(*session, holder);
  }
}

void Registry::drop_claim(Shelf& shelf) {
  shelf.busy = true;
  effects_.run(
      [&shelf, volume = shelf.served->volume, released = !shelf.claim.claimed()]() -> Event {
        return [&shelf, outcome = volume->cluster()->drop_claim(released)](Registry& self) {
          shelf.busy = false;
          if (!shelf.locked) return;  // It was lost meanwhile.
          // Closing the volume lets go of it too.
          shelf.failed = shelf.locked = !outcome && !self.stopping_ && !shelf.let_go;
          if (outcome) return;
          log(self.options_.log, LogLevel::kWarning, "cannot give up the claim on volume {}: {}",
              shelf.served->name, outcome.error().message);
        };
      });
}

void Registry::reopen(Shelf& shelf) {
  shelf.busy = true;
  effects_.run([&shelf, volume = shelf.served->volume, losses = shelf.losses]() -> Event {
    return [&shelf, losses, outcome = volume->cluster()->reopen()](Registry& self) {
      shelf.busy = false;
      const std::string& name = shelf.served->name;
      if (!outcome) {
        const std::string& cause = outcome.error().message;
        shelf.failed = true;
        if (std::exchange(shelf.lost, cause) == cause) return;
        log(self.options_.log, LogLevel::kError, "cannot reopen volume {}: {}; trying again", name,
            cause);
      } else if (shelf.losses == losses) {
        shelf.lost.reset();
        log(self.options_.log, LogLevel::kInfo, "reopened volume {}", name);
        self.on_grown(shelf.served->id);
      }
    };
  });
}

void Registry::tend_cluster(Shelf& shelf, TimePoint now) {
  if (shelf.busy || (!shelf.lost && !shelf.locked)) return;
  if (std::exchange(shelf.failed, false)) shelf.try_again_at = now + kAskClusterAgainAfter;
  if (shelf.try_again_at && now < *shelf.try_again_at) return wake_by(*shelf.try_again_at);
  shelf.try_again_at.reset();
  // A session stays until the last of its requests has ended.
  if (shelf.lost) {
    if (shelf.sessions.empty() && !stopping_ && !shelf.let_go) reopen(shelf);
  } else if (std::none_of(shelf.sessions.begin(), shelf.sessions.end(),
                          [](const Session* each) { return each->generation != 0; })) {
    drop_claim(shelf);
  }
}

}  // namespace farblock::target
