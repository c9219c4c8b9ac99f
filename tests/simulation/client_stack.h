// The product's parts that a simulated client runs.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "initiator/native/control_client.h"
#include "initiator/native/control_connection.h"
#include "initiator/native/io_queue.h"

namespace farblock::simulation {

inline constexpr std::size_t kRegions = 2;

struct SimMemory final : initiator::native::RegionMemory {
  Result<> release() override { return {}; }
  fabric::Region region;
};

// Takes the place of native::Session, which owns the thread and has the calls that block.
struct ClientStack {
  ClientStack(initiator::SessionConfig given, const fabric::Domain& opened)
      : config(std::move(given)), domain(opened), worker(fabric::Worker::create(domain).value()) {}
  ~ClientStack() { worker.reset(); }

  const initiator::SessionConfig config;
  const fabric::Domain domain;
  initiator::FlushTracker flush_tracker;
  initiator::SessionState state{[] {}};
  std::unique_ptr<fabric::Worker> worker;
  initiator::native::ControlConnection connection{*worker};
  initiator::native::ControlClient control{config, connection, state, flush_tracker};
  std::array<SimMemory, kRegions> memories;
  std::vector<std::unique_ptr<initiator::native::IoQueue>> queues;
};

}  // namespace farblock::simulation
