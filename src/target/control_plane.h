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
        handler(volumes, sessions, refusals, effects, effects),
        effects_(effects) {}

  /// Sets `nvme`. Call it before the first event. `workers` must last until the last.
  void serve_nvme(const Settings& settings, nvmf::Control::Effects& workers);

  TimePoint advance(TimePoint now);

  exports::ExportTable volumes;
  exports::SessionTable sessions;
  exports::RefusalLog refusals;
  native::ControlHandler handler;
  std::unique_ptr<nvmf::Control> nvme;  ///< Null without an NVMe listener.
  std::vector<RotatingKey> rotating_keys;

 private:
  Effects& effects_;
};

}  // namespace farblock::target
