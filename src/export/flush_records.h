// The flush ledgers of one volume's stateless clients, and the form in which they are saved.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "export/session.h"
#include "farblock/result.h"

namespace farblock::exports {

/// A client has a record while it has a session that may come to write, or writes that are
/// unflushed or lost. Clients are named as by holder_of(). Thread: the tables'.
class FlushRecords {
 public:
  /// A further client replaces the one that has been away for the longest time.
  static constexpr std::size_t kMaxClients = 256;

  /// `stored` is from stored() in this or an earlier epoch, or empty.
  FlushRecords(std::string_view stored, CacheEpoch epoch);
  /// A client that is writing counts as unflushed, as it may never get to be saved again.
  [[nodiscard]] std::string stored(CacheEpoch epoch);
  static bool is_unflushed_in(std::string_view stored, const std::string& holder);

  /// Returns null if the client has no record.
  [[nodiscard]] std::shared_ptr<FlushLedger> find(const std::string& holder) const;
  /// Whether open() may be called.
  [[nodiscard]] bool has_room_for(const std::string& holder) const;
  /// For a session that may come to write. Call close() once it and its queues are gone.
  std::shared_ptr<FlushLedger> open(const std::string& holder, CacheEpoch epoch);
  void start_writing(const std::string& holder);
  void close(const std::string& holder, bool was_writing);

  /// Returns whether some client has stopped writing without a flush. If so, flush the volume and
  /// call end_flush(). One flush runs at a time, and a failed one is not repeated.
  bool begin_flush(CacheEpoch epoch);
  void end_flush(Errc result, CacheEpoch epoch);
  [[nodiscard]] bool flushing() const { return flushing_; }
  /// Whether such a flush for this client is due or running.
  [[nodiscard]] bool awaits_flush(const std::string& holder, CacheEpoch epoch) const;

 private:
  struct Record {
    std::shared_ptr<FlushLedger> ledger;
    std::uint64_t closed_at = 0;  // A value of `closes_`.
    std::uint64_t flush = 0;      // The number of the flush that is running.
    std::uint32_t sessions = 0;
    std::uint32_t writers = 0;
    bool flush_tried = false;

    [[nodiscard]] bool needs_flush(CacheEpoch epoch) const;
  };

  std::map<std::uint64_t, Record> records_;  // By a hash of the name.
  std::uint64_t closes_ = 0;
  bool flushing_ = false;
};

}  // namespace farblock::exports
