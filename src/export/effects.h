// What the tables need from their process. They read no clock and make no system call themselves.
#pragma once

#include <cstdint>
#include <functional>

#include "export/exported_volume.h"

namespace farblock::exports {

/// No method may call a table before it returns.
class Effects {
 public:
  /// Runs on the tables' thread, followed by SessionTable::advance().
  using Completion = std::function<void()>;
  /// May block, and owns all that it touches.
  using Job = std::function<Completion()>;

  /// SessionTable::on_queue_closed() follows for each queue.
  virtual void close_queues(std::uint64_t session) = 0;
  /// Nothing of some session is left.
  virtual void session_over() = 0;
  /// ExportTable::on_saved() follows.
  virtual void save(const ExportedVolume& volume, const VolumeState& state) = 0;
  /// Runs the job on another thread, destroys it, and then runs its completion.
  virtual void run(Job job) = 0;
  /// Flushes the volume, and then calls `done` as a completion. By default it does so with run().
  virtual void flush(std::shared_ptr<ExportedVolume> volume, std::function<void(Errc)> done);
  /// Has the volume show as stalled if the result, which a job owns, lasts too long.
  virtual std::shared_ptr<const void> watch_job(const ExportedVolume& /*volume*/,
                                                const char* /*what*/,
                                                const std::string& /*storage*/) {
    return nullptr;
  }
  /// Unpredictable, and not 0.
  virtual std::uint64_t random_id() = 0;

 protected:
  ~Effects() = default;
};

}  // namespace farblock::exports
