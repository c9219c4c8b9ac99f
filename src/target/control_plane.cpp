#include "target/control_plane.h"

#include "export/on_demand/on_demand.h"
#include "target/nvmf/control/control_handler.h"

namespace farblock::target {

void ControlPlane::serve_nvme(const Settings& settings, nvmf::Control::Effects& workers) {
  nvme = std::make_unique<nvmf::ControlHandler>(
      nvmf::ControlSetup{settings.control_timeout, settings.limits.sessions, settings.log, volumes,
                         sessions, refusals, effects_, workers});
}

TimePoint ControlPlane::advance(TimePoint now) {
  refusals.advance(now);
  // The table's answers give the NVMe handler work, and that may have new requests for the table.
  while (true) {
    const TimePoint due = sessions.advance(now);
    const TimePoint nvme_due = nvme ? nvme->advance(now) : TimePoint::max();
    volumes.on_demand().clear_changes();
    if (!nvme || nvme_due > now) return std::min(due, nvme_due);
  }
}

}  // namespace farblock::target
