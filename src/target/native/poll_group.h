// Polls one worker's connections in one fabric domain.
#pragma once

#include <memory>

#include "farblock/fabric.h"
#include "os/thread/loop.h"

namespace farblock::target::native {

class Server;

/// Thread: the worker's.
struct PollGroup final : os::Poller {
  PollGroup(Server& owner, os::Loop& own_loop, std::size_t index,
            std::unique_ptr<fabric::Worker> worker)
      : server(owner), loop(own_loop), domain_index(index), fabric(std::move(worker)) {}

  /// Polls the fabric, and then has the server advance the requests that have arrived.
  bool poll() override;
  bool arm() override { return fabric->arm(); }
  /// Call this after using `fabric` or one of its endpoints from outside poll().
  void wake() { loop.wake(*this); }

  Server& server;
  os::Loop& loop;
  const std::size_t domain_index;
  const std::unique_ptr<fabric::Worker> fabric;
};

}  // namespace farblock::target::native
