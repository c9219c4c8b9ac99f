// A thread that carries I/O, for any number of disks.
#pragma once

#include <cstddef>
#include <memory>

#include "os/loop.h"
#include "virtio/signaller.h"

namespace farblock::bridge {

struct Worker {
  std::size_t number;
  std::unique_ptr<virtio::Signaller> signaller;
  std::unique_ptr<os::LoopThread> thread;
};

}  // namespace farblock::bridge
