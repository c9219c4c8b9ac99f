// All that a target's control thread owns. The simulation runs the same object without the thread.
#pragma once

#include "export/session_table.h"
#include "target/native/control_handler.h"
#include "target/nvmf/control.h"
#include "target/target.h"

namespace farblock::target {

/// Thread: one. Call advance() after every event, and again by the time that it returns.
struct ControlPlane {
  class Effects : public exports::Effects, public native::ControlHandler::Effects {
   protected:
    ~Effects() = default;
  };

  /// `boot` is exports::boot_id().
  ControlPlane(const Settings& settings, std::uint64_t boot, Effects& effects)
      : volumes(effects, settings.log),
        sessions({boot, settings.control_timeout, settings.log, settings.limits.sessions,
                  settings.limits.sessions_per_key},
                 volumes, effects),
        refusals(settings.log),
        handler(volumes, sessions, refusals, effects) {}

  TimePoint advance(TimePoint now) {
    refusals.advance(now);
    if (!nvme) return sessions.advance(now);
    // Each may give the other work, and the session table's answers may set new deadlines.
    nvme->advance(now);
    const TimePoint due = sessions.advance(now);
    return std::min(due, nvme->advance(now));
  }

  exports::ExportTable volumes;
  exports::SessionTable sessions;
  exports::RefusalLog refusals;
  native::ControlHandler handler;
  std::unique_ptr<nvmf::Control> nvme;  ///< Null without an NVMe listener.
};

}  // namespace farblock::target
