// A thread that carries I/O, for any number of disks.
#pragma once

#include <cstddef>
#include <memory>

#include "farblock/fabric.h"
#include "os/thread/loop.h"
#include "virtio/ring/signaller.h"

namespace farblock::bridge {

struct Worker {
  std::size_t number;
  std::unique_ptr<virtio::Signaller> signaller;
  std::unique_ptr<os::LoopThread> thread;
  // Of the relays that have left it. Thread: its own.
  std::uint64_t operations = 0;
  fabric::Counters counters;
};

}  // namespace farblock::bridge
