// A simulated file under a page cache that behaves like Linux's.
#pragma once

#include <map>

#include "simulation/model.h"
#include "volume/io_channel.h"

namespace farblock::simulation {

/// A sync that fails drops some of the dirty blocks, and the next one succeeds. The blocks
/// themselves are the model's.
class SimDisk final : public volume::Volume {
 public:
  SimDisk(World& world, Model& model);

  [[nodiscard]] const volume::Info& info() const override { return info_; }
  [[nodiscard]] std::uint64_t failed_syncs() const override { return failed_syncs_; }
  [[nodiscard]] std::uint64_t size_bytes() const override { return info_.size_bytes + grown_bytes; }
  void watch_syncs(const std::function<void(std::uint64_t)>& on_failure) override {
    on_failed_sync_ = on_failure;
  }
  void execute(volume::Request& request) override;

  void open(Process& process);
  /// Its process is dead: each write that has not landed does so now, or never.
  void close();
  /// Takes no time.
  Errc sync();
  void lose_power() { write_back(false); }
  void stall_until(TimePoint end) { stalled_until_ = end; }
  /// While no target has it open: puts back the content that it had at first.
  void restore();

  bool fails_next_sync = false;
  std::uint64_t grown_bytes = 0;

 private:
  enum class Stage : std::uint8_t { kTransfer, kSync, kFinish };
  struct Job {
    volume::Request* request;
    Stage stage;
    std::uint64_t claimant;
    Errc result = Errc::kOk;
  };

  void schedule(std::uint64_t number);
  void work_on(std::uint64_t number);
  void transfer(const Job& job);
  void write_back(bool all);

  World& world_;
  Model& model_;
  volume::Info info_;
  Process* process_ = nullptr;
  std::map<std::uint64_t, Job> jobs_;
  std::uint64_t last_job_ = 0;
  std::uint64_t failed_syncs_ = 0;
  std::function<void(std::uint64_t)> on_failed_sync_;
  TimePoint stalled_until_;
};

}  // namespace farblock::simulation
