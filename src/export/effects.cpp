#include "export/effects.h"

#include "export/shutdown_flush.h"

namespace farblock::exports {

void Effects::flush(std::shared_ptr<ExportedVolume> volume, std::function<void(Errc)> done) {
  run([exported = std::move(volume), report = std::move(done)]() -> Completion {
    ShutdownFlush blocking;
    blocking.add(exported);
    const Result<> outcome = blocking.run(TimePoint::max());
    return [report, code = outcome ? Errc::kOk : outcome.error().code] { report(code); };
  });
}

}  // namespace farblock::exports
