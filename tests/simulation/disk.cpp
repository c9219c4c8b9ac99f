// A request's stages in the disk, each at a moment of its own.
#include "simulation/disk.h"

#include <algorithm>
#include <cstring>

namespace farblock::simulation {
namespace {

constexpr Duration kStage = 150us;
constexpr std::uint64_t kVolumeBytes = std::uint64_t{1} << 30;

}  // namespace

SimDisk::SimDisk(World& world, Model& model)
    : world_(world),
      model_(model),
      info_{.size_bytes = kVolumeBytes,
            .block_size_bytes = kBlockBytes,
            .shared = model.shared,
            .identity = 1} {}

void SimDisk::open(Process& process) {
  process_ = &process;
  failed_syncs_ = 0;
}

void SimDisk::close() {
  process_ = nullptr;
  for (const auto& [number, job] : std::exchange(jobs_, {})) {
    if (job.stage == Stage::kTransfer && world_.one_in(2)) transfer(job);
    job.request->channel->complete(*job.request, Errc::kIo);
  }
}

void SimDisk::restore() {
  ++info_.identity;
  model_.restore_volume();
}

void SimDisk::execute(volume::Request& request) {
  if (process_ == nullptr) return request.channel->complete(request, Errc::kIo);
  const bool flushes = request.operation == block::Op::kFlush;
  jobs_[++last_job_] = {&request, flushes ? Stage::kSync : Stage::kTransfer, model_.claimant()};
  schedule(last_job_);
}

void SimDisk::schedule(std::uint64_t number) {
  world_.at(std::max(world_.now(), stalled_until_) + world_.latency(kStage),
            [this, number] { work_on(number); });
}

void SimDisk::work_on(std::uint64_t number) {
  const auto found = jobs_.find(number);
  if (found == jobs_.end()) return;
  Job& job = found->second;
  if (world_.now() < stalled_until_) return schedule(number);
  switch (job.stage) {
    case Stage::kTransfer:
      transfer(job);
      job.stage = job.request->force_unit_access ? Stage::kSync : Stage::kFinish;
      return schedule(number);
    case Stage::kSync:
      job.result = sync();
      job.stage = Stage::kFinish;
      return schedule(number);
    case Stage::kFinish:
      job.request->channel->complete(*job.request, job.result);
      jobs_.erase(found);
      return process_->stir();
  }
}

void SimDisk::transfer(const Job& job) {
  const volume::Request& request = *job.request;
  const std::size_t first = request.offset_bytes / kBlockBytes;
  const std::size_t end = first + request.length_bytes / kBlockBytes;
  std::vector<std::byte> data((std::min(end, kBlocks) - first) * kBlockBytes);
  if (request.operation == block::Op::kWriteZeroes) {
    return model_.land(end - kBlocks, first, data, job.claimant);
  }
  const bool reads = request.operation == block::Op::kRead;
  for (std::size_t block = first; reads && block < end; ++block) {
    model_.read(block, std::span(data).subspan((block - first) * kBlockBytes));
  }
  std::byte* at = data.data();
  for (const iovec& piece : request.segments) {
    std::memcpy(reads ? piece.iov_base : at, reads ? at : piece.iov_base, piece.iov_len);
    at += piece.iov_len;
  }
  if (reads) return;
  std::uint64_t id = 0;
  std::memcpy(&id, data.data(), sizeof(id));
  model_.land(id, first, data, job.claimant);
}

Errc SimDisk::sync() {
  const bool fails = std::exchange(fails_next_sync, false);
  world_.trace("disk: a sync {}", fails ? "fails" : "succeeds");
  write_back(!fails);
  if (!fails) return Errc::kOk;
  ++failed_syncs_;
  if (on_failed_sync_) on_failed_sync_(failed_syncs_);
  ++model_.counts.failed_syncs;
  return Errc::kIo;
}

void SimDisk::write_back(bool all) {
  for (std::size_t block = 0; block < kBlocks; ++block) {
    if (all || world_.one_in(3)) {
      model_.persist(block);
    } else {
      model_.drop(block);
    }
  }
}

}  // namespace farblock::simulation
