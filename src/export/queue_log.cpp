#include "export/queue_log.h"

#include <bit>

#include "os/error.h"

namespace farblock::exports {

void QueueLog::failure(const IoRequest& request, std::string_view why) {
  constexpr std::uint64_t kAlwaysLogged = 16;
  if (++failures_ > kAlwaysLogged && !std::has_single_bit(failures_)) return;
  log(log_, request.cause_logged ? LogLevel::kDebug : LogLevel::kWarning,
      "a {} of {} bytes at offset {} by {} on volume {} failed: {} (failure {} on its queue)",
      block::name_of(request.operation), request.length_bytes, request.offset_bytes,
      grant_.initiator, grant_.volume->name, why, failures_);
}

void QueueLog::cause(IoRequest& request, std::string_view why) {
  request.cause_logged = false;
  failure(request, why);
  request.cause_logged = true;
}

void QueueLog::long_wait(Duration waited) const {
  log(log_, LogLevel::kWarning,
      "a request of {} has waited {:.0f} s for the limits of volume {}, and the host may time it "
      "out; raise the limits, or give the host a longer timeout or shorter queues",
      grant_.initiator, in_seconds(waited), grant_.volume->name);
}

void QueueLog::violation(std::string_view why) const {
  log(log_, LogLevel::kWarning, "closed a queue of {} on volume {}: {}", grant_.initiator,
      grant_.volume->name, why);
}

}  // namespace farblock::exports
