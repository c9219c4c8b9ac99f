// A link's puts and gets, and the flushes that tell when puts are visible at the peer.
#pragma once

#include <array>
#include <cstdint>

#include "fabric/provider.h"
#include "fabric/providers/ucx/ucp/ucp_endpoint.h"

namespace farblock::fabric::ucx {

/// UCX orders nothing behind a put. So writes are numbered, and what must follow them waits until
/// a flush has covered their numbers. Later writes do not wait, so one flush serves a whole batch.
class Transfers {
 public:
  Transfers(UcpEndpoint& endpoint, Counters& counters) : endpoint_(endpoint), counters_(counters) {}

  /// These three need a usable endpoint, and return kBusy when there is no room.
  Posted write(WorkId id, const Transfer& transfer);
  Posted read(WorkId id, const Transfer& transfer);
  Posted write_word(WorkId id, Import& region, std::uint64_t offset_bytes, std::uint64_t word);

  /// Requests a flush of the writes so far. Returns their count, to compare with flushed().
  std::uint64_t await_writes() { return awaited_ = written_; }
  /// The writes up to this number are visible at the peer.
  [[nodiscard]] std::uint64_t flushed() const { return flushed_; }
  /// The writes up to this number are covered by a flush that has started.
  [[nodiscard]] std::uint64_t flushing() const { return flushing_; }

  /// Starts a requested flush, and the reads whose earlier writes have been flushed.
  void advance() {
    advance_flushes();
    start_reads();
  }
  /// Removes and returns the oldest work, if it has succeeded.
  std::optional<WorkId> take_done();
  [[nodiscard]] bool any_done() const;
  /// Whether UCX has been given any work that is not yet taken as done.
  [[nodiscard]] bool any_posted() const { return taken_ < added_; }
  /// Grows whenever something that refused a post may have changed.
  [[nodiscard]] std::uint64_t progress_count() const { return taken_ + flushed_; }
  /// Reads that have not started never will.
  void abandon_reads() { started_ = added_; }

 private:
  // One slice of a read or write.
  struct Piece {
    Request request;
    std::optional<WorkId> ends;
    bool waiting = false;  // It is a read that waits for `after_writes`.
    std::uint64_t after_writes = 0;
    Slice local;
    ucp_rkey_h rkey = nullptr;
    std::uint64_t address = 0;
    std::uint64_t word = 0;  // What an atomic swap stores, and then what it found.
  };
  struct Flush {
    Request request;
    std::uint64_t covers = 0;
  };

  Piece& at(std::uint64_t index) { return pieces_[index % pieces_.size()]; }
  [[nodiscard]] bool has_room(std::size_t count) const {
    return added_ - taken_ + count <= pieces_.size();
  }
  Piece& add(const Slice& local, const Import& region, std::uint64_t offset_bytes);
  void count(std::uint64_t& kind);
  void advance_flushes();
  void start_reads();

  UcpEndpoint& endpoint_;
  Counters& counters_;

  std::array<Piece, 256> pieces_;
  std::uint64_t taken_ = 0;
  std::uint64_t started_ = 0;  // No piece before this one is waiting.
  std::uint64_t added_ = 0;

  // A second flush spares a batch the wait for the first. More would only make batches smaller.
  std::array<Flush, 2> flushes_;
  std::uint64_t flushed_ = 0;
  std::uint64_t flushing_ = 0;
  std::uint64_t awaited_ = 0;
  std::uint64_t written_ = 0;
};

}  // namespace farblock::fabric::ucx
