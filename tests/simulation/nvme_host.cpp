#include "simulation/nvme_host.h"

#include <algorithm>

#include "protocol/nvme/names.h"
#include "protocol/nvme/nvm_command.h"

namespace farblock::simulation {
namespace {

using PathState = NvmePath::State;

constexpr std::size_t kHostQueueDepth = 6;

Errc result_of(const Io& io, nvme::Status status) {
  if (status == nvme::Status::kSuccess) return Errc::kOk;
  if (status == nvme::status_of(Errc::kReadOnly, io.kind)) return Errc::kFenced;
  if (status != nvme::status_of(Errc::kIo, io.kind)) return Errc::kProtocol;
  return io.kind == block::Op::kFlush ? Errc::kDataLost : Errc::kIo;
}

}  // namespace

NvmeHost::NvmeHost(Network& network, Model& model, Server& server)
    : world_(network.world),
      model_(model),
      process_(world_),
      shared_{.network = network,
              .server = server,
              .process = process_,
              .subsystem_nqn = nvme::default_nqn(server.disk.info().identity),
              .on_done = std::bind_front(&NvmeHost::finish, this),
              .loses_answers = !model.is_orderly} {
  begin_application();
  shared_.nqn = "nqn.2026-12.org.example:" + shared_.application->name;
  model_.add_writer();
  for (std::size_t port = 1 + world_.below(kNvmePorts); port > 0; --port) {
    paths_.emplace_back(shared_, port);
  }
  process_.add_thread([this] { return turn(); });
  process_.stir();
}

void NvmeHost::begin_application() {
  shared_.application = &model_.new_application();
  shared_.application->is_nvme_host = true;
  world_.trace("{} connects over NVMe {}", shared_.application->name, shared_.nqn);
  mount_ = Mount::kNone;
  wants_to_connect_anew_ = is_fenced_ = false;
}

void NvmeHost::request(std::size_t count) {
  wanted_ += count;
  process_.stir();
}

void NvmeHost::connect_anew() {
  wants_to_connect_anew_ = true;
  process_.stir();
}

void NvmeHost::stall_a_path() {
  if (current_ != nullptr) current_->stall(world_.one_in(2));
}

void NvmeHost::drop_a_path() {
  if (current_ == nullptr || !current_->is_live()) return;
  if (world_.one_in(2)) current_->stall(true);
  current_->tear_down();
  process_.stir();
}

void NvmeHost::kill() {
  if (ended()) return;
  world_.trace("{} is gone", shared_.application->name);
  process_.kill();
  shared_.network.sever(process_, world_.one_in(2));
  for (const auto& [id, io] : in_flight_) model_.orphan(*io);
  current_ = nullptr;
}

bool NvmeHost::done() const {
  return ended() ||
         (wanted_ == 0 && in_flight_.empty() && !wants_to_connect_anew_ && mount_ != Mount::kNone);
}

bool NvmeHost::all_paths_are(PathState state) const {
  return std::ranges::all_of(paths_, [&](const NvmePath& path) { return path.state() == state; });
}

bool NvmeHost::turn() {
  bool worked = false;
  for (NvmePath& path : paths_) worked |= path.poll();
  if (shared_.was_refused && model_.counts.restored_volumes == 0) {
    world_.violate("{} was refused for good, with no cause", shared_.application->name);
  }
  // After a shutdown that has failed, an operator could not say what the target has heard of it.
  if (shared_.was_refused || shared_.has_failed_shutdown) {
    kill();
    return false;
  }
  follow_mount();
  const bool is_mounted = mount_ == Mount::kReadOnly || mount_ == Mount::kWritable;
  if (is_mounted && !wants_to_connect_anew_ && wanted_ != 0 &&
      in_flight_.size() < kHostQueueDepth) {
    Io chosen = choose_request(world_, *shared_.application, mount_ == Mount::kWritable);
    // Linux has one flush under way on each queue. Here it is one in all: a flush that overlaps
    // another's failure may succeed.
    if (chosen.kind != block::Op::kFlush || !std::exchange(is_flushing_, true)) {
      chosen.id = model_.next_id();
      shared_.unsent.push_back(in_flight_[chosen.id] = &model_.begin(chosen));
      --wanted_;
      worked = true;
    }
  }
  while (!shared_.unsent.empty()) {
    NvmePath* const path = choose_path();
    if (path == nullptr) break;
    Io& io = *shared_.unsent.front();
    shared_.unsent.pop_front();
    path->send(io);
    // The path that is still being set up may be the active one, and get this write next.
    if (io.kind != block::Op::kRead && !path->is_optimized() && !model_.is_orderly &&
        std::ranges::count(paths_, PathState::kConnecting, &NvmePath::state) != 0 &&
        world_.one_in(2)) {
      path->abandon();
      worked = true;
    }
  }
  return worked;
}

void NvmeHost::follow_mount() {
  Application& application = *shared_.application;
  if (mount_ == Mount::kNone) {
    const auto first = std::ranges::find_if(paths_, &NvmePath::is_live);
    if (first == paths_.end()) return;
    mount_ = first->is_write_protected() ? Mount::kReadOnly : Mount::kWritable;
    if (mount_ == Mount::kReadOnly) return model_.fenced(application);
    model_.claimed(application);
    application.relies_on = model_.landed();
  } else if (mount_ == Mount::kLeaving) {
    if (!all_paths_are(PathState::kRemoved)) return;
    begin_application();
    for (NvmePath& path : paths_) path.add_again();
    process_.stir();
  } else if (wants_to_connect_anew_ && in_flight_.empty() && all_paths_are(PathState::kLive)) {
    mount_ = Mount::kLeaving;
    for (NvmePath& path : paths_) path.shut_down();
  }
}

// It stays on a path until that is lost, or until a better one is live.
NvmePath* NvmeHost::choose_path() {
  const auto rank = [](const NvmePath* path) {
    return path == nullptr || !path->is_live() ? 0 : path->is_optimized() ? 2 : 1;
  };
  NvmePath* best = current_;
  for (NvmePath& path : paths_) {
    if (rank(&path) > rank(best)) best = &path;
  }
  if (rank(best) == 0) return nullptr;
  if (best != current_ && current_ != nullptr && rank(best) == 1) ++model_.counts.failovers;
  return current_ = best;
}

void NvmeHost::finish(Io& io, nvme::Status status, Bytes data) {
  const Errc result = result_of(io, status);
  in_flight_.erase(io.id);
  if (io.kind == block::Op::kFlush) is_flushing_ = false;
  if (result == Errc::kFenced && !std::exchange(is_fenced_, true)) ++model_.counts.superseded_hosts;
  if (result == Errc::kDataLost) ++model_.counts.failed_host_flushes;
  model_.end(io, result, data);
}

}  // namespace farblock::simulation
