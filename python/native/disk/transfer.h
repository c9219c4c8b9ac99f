// One call on a disk, and the parts of an open disk that its queues share.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <future>
#include <memory>
#include <span>
#include <vector>

#include "disk/pages.h"
#include "farblock/disk.h"
#include "process.h"
#include "range.h"

namespace farblock::python::disk {

/// farblock/_disk.py has the same numbers.
enum class Op : std::uint8_t { kRead, kWrite, kFlush, kDiscard, kWriteZeroes };

constexpr bool moves_data(Op op) { return op == Op::kRead || op == Op::kWrite; }

/// The library's disk. Its queues and buffers each hold this, so that it is destroyed last.
struct Attachment {
  /// Destroyed after `disk`, which makes its future ready.
  std::promise<void> ended;
  Disk disk;
};

/// Pages that the target may read and write.
struct Registration {
  ~Registration() {
    // A stopped target may still touch the memory, so its addresses must never be used again.
    if (!buffer.release()) keep_for_ever(pages);
  }

  std::shared_ptr<Attachment> attachment;
  std::shared_ptr<Pages> pages;
  Buffer buffer;
};

/// What the queues of one disk tell each other. Thread: any.
struct DiskSignals {
  std::atomic<bool> closing{false};
  /// Transfers other than reads that were abandoned, and still have requests in flight. No transfer
  /// starts while there are any, or an abandoned write could land after a later one.
  std::atomic<unsigned> abandoned_changes{0};
  /// The failure of an abandoned flush. The library reports lost writes only once, so the next
  /// flush fails with this.
  std::atomic<Errc> unseen_flush_failure{Errc::kOk};
};

/// A call, which becomes any number of requests. Once a TransferQueue has it, that queue's mutex
/// guards it, until `state` is no longer kRunning.
struct Transfer {
  enum class State : std::uint8_t {
    kRunning,
    kAbandoned,  ///< Requests are in flight, but none can touch `data`.
    kDone,
  };

  Op op = Op::kRead;
  IoOptions options{};
  std::vector<Range> ranges{};
  std::span<std::byte> data{};  ///< The caller's memory, which the ranges' local offsets are in.
  std::uint64_t tag = 0;        ///< If it is not zero, TransferQueue::advance() reports the end.

  std::atomic<State> state{State::kRunning};
  Errc status = Errc::kOk;
  Range failed{};  ///< The request that gave `status`.

  // Set, until it is done, if `data` lies in allocated memory that the target may use.
  std::shared_ptr<Registration> memory{};
  std::shared_ptr<void> loan{};  ///< From Pages::lend_to_target().

  // The rest is the queue's.
  std::shared_ptr<Transfer> self{};  ///< Set until it is done.
  std::size_t next_range = 0;
  std::uint64_t next_bytes = 0;  ///< How much of that range has been started.
  std::uint32_t in_flight = 0;
};

}  // namespace farblock::python::disk
