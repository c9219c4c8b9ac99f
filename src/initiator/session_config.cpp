#include "initiator/session_config.h"

#include <unistd.h>

#include <algorithm>

#include "fabric/setup/dialling.h"
#include "os/error.h"
#include "os/host.h"
#include "os/random.h"
#include "protocol/native/control.h"

namespace farblock::initiator {

Result<SessionConfig> make_session_config(const std::vector<std::string>& addresses,
                                          DiskOptions options, SessionOptions session_options) {
  auto paths = parse_paths(addresses);
  FARBLOCK_TRY(paths);
  return complete_session_config(std::move(*paths), std::move(options), std::move(session_options));
}

Result<SessionConfig> complete_session_config(std::vector<DiskAddress> paths, DiskOptions options,
                                              SessionOptions session_options) {
  if (options.name.empty()) {
    options.name = fmt::format("{}-{}-{:012x}", os::host_name(), getpid(), os::random_id() >> 16);
  }
  if (!protocol::is_initiator_name(options.name)) {
    return fail(Errc::kInvalidArgument,
                "a client's name has at most {} bytes and no control character: '{}'",
                protocol::kMaxNameBytes, printable(options.name));
  }
  if (options.control_timeout.count() <= 0 || options.io_timeout.count() < 0) {
    return fail(Errc::kInvalidArgument,
                "the control timeout must be above zero, and the I/O timeout zero or above");
  }
  if (options.snapshot && options.writable) {
    return fail(Errc::kInvalidArgument,
                "a snapshot cannot be written; set only one of `snapshot` and `writable`");
  }
  // Longer ones would overflow when counted in nanoseconds.
  constexpr std::chrono::milliseconds kMaxTimeout = std::chrono::years(10);
  options.control_timeout = std::min(options.control_timeout, kMaxTimeout);
  options.io_timeout = std::min(options.io_timeout, kMaxTimeout);
  // This is safe: only a response says that a buffer is filled, and no request is an atomic write.
  options.fabric.relaxed_ordering = true;
  if (!options.fabric.log) options.fabric.log = options.log;
  return SessionConfig{std::move(paths), std::move(options), std::move(session_options),
                       os::random_id(), os::host_name()};
}

Result<fabric::Domain> open_domain(const SessionConfig& config, std::string* opened_for) {
  // Several paths may need several RDMA devices.
  const DiskAddress& first = config.addresses.front();
  // A session that waits for its target can resolve the name later, and must stay quick to stop.
  const bool waits = config.session.wait_for_target;
  const Duration lookup_timeout = std::min<Duration>(
      config.disk.control_timeout, waits ? std::chrono::seconds(2) : Duration::max());
  std::string address = config.addresses.size() == 1 ? first.target : first.scheme;
  auto domain = fabric::open_client_domain(address, config.disk.fabric, lookup_timeout);
  if (!domain && domain.error().code == Errc::kTimedOut && waits) {
    address = first.scheme;
    domain = fabric::Domain::open(address, config.disk.fabric);
  }
  if (opened_for != nullptr) *opened_for = address;
  if (!domain) return fail(domain.error(), "cannot attach to {}", first.to_string());
  return domain;
}

}  // namespace farblock::initiator
