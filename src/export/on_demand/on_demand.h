// The part of an ExportTable that opens a pool's volumes when they are wanted, and closes them when
// they have been idle for a while.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "export/export_table.h"
#include "export/on_demand/carried_state.h"
#include "export/on_demand/job_line.h"
#include "export/on_demand/offers.h"
#include "export/on_demand/storage_wait.h"

namespace farblock::exports {

/// Thread: its table's. Call SessionTable::advance() after each change.
class OnDemand {
 public:
  /// A volume is closed when it has not been used for this long.
  static constexpr Duration kCloseAfter = std::chrono::seconds(3);
  /// With more idle volumes than this, the oldest is closed at once.
  static constexpr std::size_t kMaxIdle = 64;

  /// The pool's storage. Jobs share it, so it may outlive the table.
  class Source {
   public:
    virtual ~Source() = default;

    // These two run on the table's thread, and do not block.
    /// Brings the offer of that name up to date, or all if the name is empty. Then it calls `done`
    /// as a completion; see Effects.
    virtual void look_up(const std::string& name, std::function<void(const Result<>&)> done) = 0;
    /// Has the table told of the volume's events from now on.
    virtual void watch(const ExportedVolume& exported) = 0;

    // These two run in jobs.
    virtual Result<std::shared_ptr<ExportedVolume>> open(const volume::PoolEntry& entry) = 0;
    /// Errors: as ShutdownFlush::run().
    virtual Result<> flush(const std::shared_ptr<ExportedVolume>& exported) = 0;
  };

  explicit OnDemand(ExportTable& table) : table_(table) {}

  /// Call it before the first offer.
  void set_source(std::shared_ptr<Source> source, Duration close_after = kCloseAfter) {
    source_ = std::move(source);
    close_after_ = close_after;
  }
  [[nodiscard]] bool has_source() const { return source_ != nullptr; }

  /// Adds, updates or, with null, removes a volume. If that replaces one that is in use by another
  /// or by none, it takes effect when the use ends.
  void set_offer(const std::string& name, Offer offer);
  /// Without those that a configured volume hides.
  [[nodiscard]] const Offers& offers() const { return offers_; }
  void clear_changes() { offers_.clear_changes(); }

  /// Null unless the volume is open.
  [[nodiscard]] ExportState* state_of(const std::string& name) const;
  [[nodiscard]] bool is_in_use(const std::string& name) const;
  [[nodiscard]] VolumeStatus status(const volume::PoolEntry& entry) const;
  [[nodiscard]] std::vector<std::shared_ptr<ExportedVolume>> open_volumes() const;

  /// See Source::look_up().
  void look_up(const std::string& name, const std::shared_ptr<StorageWait>& wait);
  /// For an offered name. After null the wait is pending; ask again when it has ended.
  /// Errors: kRefused, with the cause.
  Result<ExportState*> open(const std::string& name, const std::shared_ptr<StorageWait>& wait);

  /// Closes the volume and keeps it closed until end_withdrawal(). The wait ends once it is closed.
  /// Errors: kNotFound; kBusy if it is in use or, without `force`, if closing it could lose data.
  Result<> begin_withdrawal(const std::string& name, bool force,
                            const std::shared_ptr<StorageWait>& wait);
  void end_withdrawal(const std::string& name, bool is_deleted);

  // The rest is for ExportTable.
  /// A configured volume takes the name. That ends the sessions of the pool's volume.
  void hide(const std::string& name);
  void reveal(const std::string& name);
  void on_changed(const ExportState& state) { due_.add(state.exported->name); }
  /// Call it just before ExportState::release.
  void on_released(const ExportState& state);
  void advance(TimePoint now);
  [[nodiscard]] TimePoint next_deadline() const { return due_.next(); }
  [[nodiscard]] bool is_closing_any() const { return closing_ != 0; }

 private:
  static constexpr std::size_t kMaxOpenings = 64;
  static constexpr std::size_t kMaxClosings = 32;

  enum class Phase : std::uint8_t { kClosed, kOpening, kOpen, kClosing };

  // A volume that has never been wanted has none.
  struct Slot {
    Phase phase = Phase::kClosed;
    Offer opened_as;               // The offer at the last opening.
    ExportState* state = nullptr;  // Only while it is open.
    std::optional<Result<std::shared_ptr<ExportedVolume>>> opened;  // A job has just ended.
    std::optional<Offer> successor;  // The offer that waits for the use to end.
    bool withdrawn = false;
    StorageWaits until_open;
    StorageWaits until_closed;

    // While it is open.
    std::optional<TimePoint> idle_since;
    bool hurried = false;  // It is closed without waiting any longer.
    bool flushing = false;
    std::uint64_t flushed_changes = 0;
    bool had_session = false;  // At the last advance.
    bool holds_data = false;   // Its file was deleted under a session.

    std::string failure;  // Of the last opening.
    TimePoint failed_at = TimePoint::min();
    std::unique_ptr<CarriedState> carried;
    std::set<std::string> absent_writers;  // Its state's, while it is not open.
  };

  static bool is_used(const Slot& slot);
  static bool holds_data(const Slot& slot);
  [[nodiscard]] bool is_replaced(const std::string& name, const Slot& slot) const;
  [[nodiscard]] bool is_outdated(const std::string& name, const Slot& slot) const;
  [[nodiscard]] bool admits_clients(const std::string& name, const Slot& slot) const;
  [[nodiscard]] VolumeStatus status_of(const ExportState& state, const Slot& slot) const;

  void advance_closed(const std::string& name, Slot& slot);
  void start_opening(const std::string& name, Slot& slot, const Offer& offer);
  void finish_opening(const std::string& name, Slot& slot, TimePoint now);
  void advance_open(const std::string& name, Slot& slot, TimePoint now);
  void advance_idle(const std::string& name, Slot& slot, TimePoint now);
  void end_idleness(const std::string& name, Slot& slot);
  void hurry_oldest();
  void make_room_after(const Error& failure);
  void start_flush(const std::string& name, Slot& slot, std::uint64_t changes);
  void close(const std::string& name, Slot& slot);
  void finish_closing(const std::string& name, std::uint64_t size_bytes,
                      std::optional<std::uint64_t> used_bytes);

  ExportTable& table_;
  std::shared_ptr<Source> source_;
  Duration close_after_ = kCloseAfter;
  Offers offers_;
  std::map<std::string, Offer> hidden_;
  std::map<std::string, Slot> slots_;
  DueList<std::string> due_;
  std::set<std::pair<TimePoint, std::string>> idle_;  // Those that are not hurried.
  JobLine openings_{table_.effects_, kMaxOpenings};
  JobLine closings_{table_.effects_, kMaxClosings};
  std::size_t closing_ = 0;
  std::optional<TimePoint> started_at_;  // When the first volume was offered.
};

/// Why a volume is not deleted while this writer has not detached.
Error writer_may_return(const std::string& volume, const std::string& holder);

}  // namespace farblock::exports
