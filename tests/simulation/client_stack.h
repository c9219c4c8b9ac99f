// The product's parts that a simulated client runs.
#pragma once

#include "simulation/client.h"

namespace farblock::simulation {

inline constexpr std::size_t kRegions = 2;

struct SimMemory final : initiator::RemoteMemory {
  Result<> release() override { return {}; }
  fabric::Region region;
};

// Takes the place of RemoteSession, which owns the thread and has the calls that block.
struct Client::Stack {
  Stack(initiator::SessionConfig given, const fabric::Domain& opened)
      : config(std::move(given)), domain(opened), worker(fabric::Worker::create(domain).value()) {}
  ~Stack() { worker.reset(); }

  const initiator::SessionConfig config;
  const fabric::Domain domain;
  initiator::FlushTracker flush_tracker;
  initiator::SessionState state{[] {}};
  std::unique_ptr<fabric::Worker> worker;
  initiator::Attachment attachment{config, *worker, state, flush_tracker};
  std::array<SimMemory, kRegions> memories;
  std::vector<std::unique_ptr<initiator::RemoteQueue>> queues;
};

}  // namespace farblock::simulation
