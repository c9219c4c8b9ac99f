// Adds open volumes to a control thread's export table, removes them, and flushes them at the end.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "export/shutdown_flush.h"
#include "target/control_thread.h"

namespace farblock::target {

/// Has the export table told when the volume's cluster, if it has one, grows or loses it.
void watch_cluster(const exports::ExportedVolume& exported, const PostEvent& post);

/// Thread: any. Every call blocks.
class ServedVolumes {
 public:
  /// `control` must run during every call. ExportedVolume::Setup describes the other arguments.
  ServedVolumes(ControlThread& control, std::string state_folder,
                exports::RegisterMemory register_memory, std::size_t workers)
      : control_(control),
        state_folder_(std::move(state_folder)),
        register_memory_(std::move(register_memory)),
        workers_(workers) {}

  /// See VolumeHost for these three. The caller checks the name's form.
  Result<> add(NamedVolume named);
  Result<> remove(const std::string& name, Duration timeout);
  void set_limits(const std::string& name, block::Limits limits);
  /// It includes the pool's open volumes. Call it only once. Errors: kTimedOut; a flush's own.
  Result<> flush_all(TimePoint deadline);

 private:
  ControlThread& control_;
  const std::string state_folder_;
  const exports::RegisterMemory register_memory_;
  const std::size_t workers_;
  std::mutex changing_;
  // An entry is null while its volume is not open.
  std::map<std::string, std::shared_ptr<exports::ExportedVolume>> volumes_;
  exports::ShutdownFlush shutdown_flush_;  // Outlives a flush_all() that gave up on it.
};

}  // namespace farblock::target
