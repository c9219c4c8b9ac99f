#include "interpreter.h"  // Python.h must come first.

#include "disk/blocking_call.h"

namespace farblock::python::disk {
namespace {

void give_up_queue(OpenDisk& disk, std::shared_ptr<TransferQueue> queue,
                   const std::shared_ptr<Transfer>& transfer) {
  queue->abandon(*transfer);
  if (transfer->state == Transfer::State::kDone) return disk.put_back(*queue);
  disk.drain(std::move(queue), transfer);
}

}  // namespace

void run_blocking(OpenDisk& disk, const std::shared_ptr<Transfer>& transfer) {
  const ProcessMark process;  // A signal handler may fork.
  std::shared_ptr<TransferQueue> queue;
  try {
    wait_until([&](std::chrono::nanoseconds limit) {
      if (process.inherited()) return true;
      if (!queue) {
        queue = disk.take_queue(limit);
        if (!queue) return false;
        queue->add(transfer);
      }
      if (!queue->wait(*transfer, limit)) return false;
      disk.put_back(*queue);
      return true;
    });
  } catch (...) {
    if (queue && !process.inherited()) without_gil([&] { give_up_queue(disk, queue, transfer); });
    throw;
  }
  process.check("Disk");
  if (transfer->status != Errc::kOk) raise(disk.error_of(*transfer));
}

}  // namespace farblock::python::disk
