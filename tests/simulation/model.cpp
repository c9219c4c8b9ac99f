// The rules.
#include "simulation/model.h"

#include <algorithm>
#include <cstring>

namespace farblock::simulation {
namespace {

std::string label(const Io& io) {
  constexpr std::array kKinds = {"read", "write", "flush", "discard", "write-zeroes"};
  return fmt::format("{}'s {} #{}", io.owner->name, kKinds[static_cast<std::size_t>(io.kind)],
                     io.id);
}

bool wrote(const Io& io, std::size_t block, std::span<const std::byte> data) {
  std::array<std::byte, kBlockBytes> expected;
  Model::fill(io, block, expected);
  return std::memcmp(expected.data(), data.data(), kBlockBytes) == 0;
}

}  // namespace

Io choose_request(World& world, Application& owner, bool may_write) {
  constexpr std::array kMix = {block::Op::kRead,  block::Op::kRead,  block::Op::kFlush,
                               block::Op::kFlush, block::Op::kWrite, block::Op::kWrite,
                               block::Op::kWrite, block::Op::kWrite, block::Op::kWriteZeroes};
  Io io{.owner = &owner, .kind = kMix[world.below(may_write ? kMix.size() : 3)]};
  if (io.kind == block::Op::kFlush) return io;
  io.blocks = 1 + world.below(world.one_in(8) ? kMaxRequestBlocks : 2);
  io.first_block = kBlocks - io.blocks;
  if (io.kind != block::Op::kWriteZeroes) io.first_block = world.below(io.first_block + 1);
  io.force_unit_access = io.kind != block::Op::kRead && world.one_in(6);
  return io;
}

EventCounts& EventCounts::operator+=(const EventCounts& other) {
  for (const auto count : {&EventCounts::reads,
                           &EventCounts::writes,
                           &EventCounts::flushes,
                           &EventCounts::replayed_writes,
                           &EventCounts::reported_losses,
                           &EventCounts::timeouts,
                           &EventCounts::takeovers,
                           &EventCounts::failed_syncs,
                           &EventCounts::power_cuts,
                           &EventCounts::lost_records,
                           &EventCounts::failed_saves,
                           &EventCounts::lost_states,
                           &EventCounts::restored_volumes,
                           &EventCounts::pauses,
                           &EventCounts::reopenings,
                           &EventCounts::migrations,
                           &EventCounts::restored_guests,
                           &EventCounts::unwritten_spans,
                           &EventCounts::failovers,
                           &EventCounts::superseded_hosts,
                           &EventCounts::failed_host_flushes}) {
    this->*count += other.*count;
  }
  return *this;
}

Model::Model(World& world, bool shared_volume) : shared(shared_volume), world_(world) {
  const Io& zeroing = ios_.emplace_back(Io{.kind = block::Op::kWriteZeroes});
  for (Block& block : blocks_) block.history.push_back({&zeroing, 0});
}

void Model::fill(const Io& io, std::size_t block, std::span<std::byte> out) {
  const bool zeroes = io.kind == block::Op::kWriteZeroes;
  std::memset(out.data(), zeroes ? 0 : static_cast<int>(1 + (io.id * 7 + block) % 200),
              kBlockBytes);
  if (!zeroes) std::memcpy(out.data(), &io.id, sizeof(io.id));
}

Io& Model::begin(const Io& request) {
  Io& io = ios_.emplace_back(request);
  io.tenure = io.owner->tenure;
  io.landed_before = landed();
  io.started = ++moment_;
  world_.trace("{} starts: {} blocks at {}{}", label(io), io.blocks, io.first_block,
               io.force_unit_access ? ", forced" : "");
  return io;
}

void Model::orphan(Io& io) {
  io.ended = ++moment_;
  io.last_session = io.owner->session;
}

void Model::end(Io& io, Errc status, std::span<const std::byte> data) {
  world_.trace("{} ends: {}", label(io), describe(status));
  orphan(io);
  io.status = status;
  if (status != Errc::kOk) return check_failure(io);
  if (io.kind == block::Op::kRead) return check_read(io, data);
  if (io.kind == block::Op::kFlush) return check_flush(io);
  check_write(io);
}

void Model::attached(Application& application, std::uint64_t session) {
  application.session = session;
  owners_[session] = &application;
}

Application& Model::new_application() {
  const std::size_t number = applications_.size() + 1;
  return applications_.emplace_back(Application{fmt::format("client{}", number), number});
}

Application& Model::restore(Application& saved) {
  Application& restored = new_application();
  restored.is_restored = restored.may_lose_claim = saved.may_lose_claim = true;
  restored.has_deadline = saved.has_deadline;
  // It knows of its original's writes so far.
  restored.relies_on = saved.relies_on;
  while (restored.relies_on && *restored.relies_on < landed() &&
         landed_[*restored.relies_on] == &saved) {
    ++*restored.relies_on;
  }
  add_writer();
  ++counts.restored_guests;
  return restored;
}

void Model::claimed(Application& application) {
  if (application.tenure == 0) application.tenure = ++tenures_;
}

void Model::restore_volume() {
  ++counts.restored_volumes;
  landed_.push_back(nullptr);
  for (Application& each : applications_) each.unflushed.clear();
  for (std::size_t block = 0; block < kBlocks; ++block) {
    blocks_[block].history.push_back({&ios_.front(), ++moment_});
    persist(block);
  }
}

void Model::fenced(const Application& application) {
  const bool has_rival = writers_ > 1 && (!is_orderly || application.tenure == 0);
  const bool is_unrecorded = counts.lost_states + counts.restored_volumes != 0;
  if (shared || !(has_rival || is_unrecorded || application.may_lose_claim)) {
    world_.violate("{} was fenced, with no cause", application.name);
  }
}

void Model::check_view(const Io& io, std::size_t landed) {
  if (shared) return;
  Application& owner = *io.owner;
  if (!owner.relies_on) owner.relies_on = landed;
  for (std::size_t i = *owner.relies_on; i < landed; ++i) {
    if (landed_[i] == &owner) continue;
    return world_.violate("{} went on with a disk that {} has written", label(io),
                          landed_[i] != nullptr ? landed_[i]->name : "a restore");
  }
}

void Model::check_read(const Io& io, std::span<const std::byte> data) {
  ++counts.reads;
  // With no claim it may see anything, but must not write back what has changed since.
  // Nor does an NVMe host notice when it has lost the claim.
  if (io.tenure != 0 && !io.owner->is_nvme_host) {
    check_view(io, io.landed_before);
  } else if (!io.owner->relies_on) {
    io.owner->relies_on = io.landed_before;
  }
  for (std::size_t i = 0; i < io.blocks; ++i) {
    const std::size_t block = io.first_block + i;
    auto version = blocks_[block].history.rbegin();
    while (!wrote(*version->writer, block, data.subspan(i * kBlockBytes))) {
      if ((version++)->since < io.started) {
        return world_.violate("{} gave what block {} never held while it ran", label(io), block);
      }
    }
  }
}

void Model::check_write(Io& io) {
  ++counts.writes;
  if (io.version[io.first_block] == 0) {
    return world_.violate("{} was acknowledged, but has not landed", label(io));
  }
  if (!io.force_unit_access) return io.owner->unflushed.push_back(&io);
  if (!is_durable(io)) world_.violate("{} had force-unit-access, but is not durable", label(io));
}

void Model::check_flush(const Io& flush) {
  ++counts.flushes;
  std::erase_if(flush.owner->unflushed, [&](const Io* write) {
    if (is_durable(*write)) return true;
    const bool known = write->loss_reported != 0 && write->loss_reported < flush.started;
    if (write->ended < flush.started && !known) {
      world_.violate("{} succeeded, but {} is {}", label(flush), label(*write),
                     is_lost(*write) ? "lost" : "not durable");
    }
    return false;
  });
}

void Model::check_failure(const Io& io) {
  const bool flushes = io.kind == block::Op::kFlush;
  const bool is_host = io.owner->is_nvme_host;
  bool excused = false;
  switch (*io.status) {
    case Errc::kTimedOut:
      ++counts.timeouts;
      excused = io.owner->has_deadline && io.started < calm_since_;
      break;
    case Errc::kIo:
      excused = counts.failed_syncs != 0 &&
                (flushes || io.force_unit_access || (is_host && io.kind != block::Op::kRead));
      break;
    case Errc::kDataLost:
      excused = flushes &&
                counts.failed_syncs + counts.power_cuts + (is_host ? 0 : counts.lost_records) != 0;
      break;
    case Errc::kDisconnected: excused = shared && !flushes && io.kind != block::Op::kRead; break;
    case Errc::kFenced: return fenced(*io.owner);
    default: break;
  }
  if (io.status == Errc::kDataLost && counts.restored_volumes != 0) excused = true;
  if (!excused) world_.violate("{} failed with no cause: {}", label(io), describe(*io.status));
  if (flushes && io.status != Errc::kTimedOut) note_reported_losses(io);
}

void Model::note_reported_losses(const Io& flush) {
  std::vector<Io*> writes = flush.owner->unflushed;
  // The target counts an NVMe host's write as completed when it sends the answer, which the flush's
  // answer may overtake on another queue.
  for (Io& io : ios_) {
    if (io.owner == flush.owner && io.owner->is_nvme_host && io.ended == 0) writes.push_back(&io);
  }
  for (Io* write : writes) {
    if (write->loss_reported != 0 || !is_lost(*write)) continue;
    write->loss_reported = flush.ended;
    ++counts.reported_losses;
  }
}

bool Model::is_lost(const Io& write) const {
  for (std::size_t block = 0; block < kBlocks; ++block) {
    if (blocks_[block].history[write.version[block]].lost) return true;
  }
  return false;
}

// A later write to a block that is durable stands in for it.
bool Model::is_durable(const Io& write) const {
  for (std::size_t block = 0; block < kBlocks; ++block) {
    if (write.version[block] > blocks_[block].durable) return false;
  }
  return !is_lost(write);
}

void Model::check_fence(const Io& io, std::uint64_t claimant) {
  if (io.status == Errc::kOk) world_.violate("{} landed after it was acknowledged", label(io));
  // The last write of an NVMe host that has died may still make its standby path take over.
  const bool is_given_up = io.owner->is_nvme_host ? io.status.has_value() : io.ended != 0;
  const bool outlived = is_given_up && io.last_session != io.owner->session;
  if (outlived || (!shared && (claimant != claimant_ || owners_[claimant_] != io.owner))) {
    world_.violate("{} landed after its session's successor had attached", label(io));
  }
  if (shared) {
    if (io.version[io.first_block] != 0 && !io.owner->is_nvme_host) {
      world_.violate("{} was replayed, though shared", label(io));
    }
  } else if (io.tenure != writing_tenure_) {
    if (!past_tenures_.insert(io.tenure).second) {
      world_.violate("{} landed, though another writer had taken over", label(io));
    }
    if (std::exchange(writing_tenure_, io.tenure) != 0) ++counts.takeovers;
  }
}

void Model::land(std::uint64_t id, std::size_t first_block, std::span<const std::byte> data,
                 std::uint64_t claimant) {
  Io* io = id != 0 && id < ios_.size() ? &ios_[id] : nullptr;
  bool whole =
      io != nullptr && io->first_block == first_block && io->blocks * kBlockBytes == data.size();
  for (std::size_t i = 0; whole && i < io->blocks; ++i) {
    whole = wrote(*io, first_block + i, data.subspan(i * kBlockBytes));
  }
  if (!whole) return world_.violate("block {} was given data that nobody wrote", first_block);
  world_.trace("disk: {} lands", label(*io));
  check_fence(*io, claimant);
  check_view(*io, landed());
  landed_.push_back(io->owner);
  if (io->version[first_block] != 0) ++counts.replayed_writes;
  if (io->ended == 0) io->loss_reported = 0;
  for (std::size_t block = first_block; block < first_block + io->blocks; ++block) {
    io->version[block] = blocks_[block].history.size();
    blocks_[block].history.push_back({io, ++moment_});
  }
}

void Model::read(std::size_t block, std::span<std::byte> out) const {
  fill(*blocks_.at(block).history.back().writer, block, out);
}

void Model::persist(std::size_t block) {
  blocks_[block].durable = blocks_[block].history.size() - 1;
}

void Model::drop(std::size_t block) {
  std::vector<Version>& history = blocks_[block].history;
  const std::size_t durable = blocks_[block].durable;
  if (durable + 1 == history.size()) return;
  for (std::size_t i = durable + 1; i < history.size(); ++i) history[i].lost = true;
  history.push_back({history[durable].writer, ++moment_});
  persist(block);
}

}  // namespace farblock::simulation
