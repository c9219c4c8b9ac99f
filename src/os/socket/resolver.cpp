// One thread for each name that is being looked up.
#include "os/socket/resolver.h"

#include <future>
#include <map>
#include <mutex>

#include "os/error.h"
#include "os/process/fork.h"
#include "os/thread/thread.h"

namespace farblock::os {
namespace {

struct Lookups {
  std::mutex mutex;
  std::map<std::pair<std::string, std::uint16_t>, std::vector<OnResolved>> waiting;
};

}  // namespace

Result<> resolve_in_background(const std::string& host, std::uint16_t port,
                               OnResolved on_resolved) {
  auto* const lookups = &per_process<Lookups>();
  const std::pair query(host, port);
  const std::lock_guard lock(lookups->mutex);
  if (!lookups->waiting.contains(query)) {
    auto thread = start_thread("fb-lookup", [lookups, query] {
      const auto found = resolve(query.first, query.second);
      std::unique_lock held(lookups->mutex);
      const auto entry = lookups->waiting.extract(query);
      held.unlock();
      for (const OnResolved& waiter : entry.mapped()) waiter(found);
    });
    FARBLOCK_TRY(thread);
    thread->detach();
  }
  lookups->waiting[query].push_back(std::move(on_resolved));
  return {};
}

Result<std::vector<IpAddress>> resolve_within(const std::string& host, std::uint16_t port,
                                              Duration timeout) {
  if (const auto ip = parse_ip(host, port)) return std::vector{*ip};
  const auto answer = std::make_shared<std::promise<Result<std::vector<IpAddress>>>>();
  auto found = answer->get_future();
  FARBLOCK_TRY(
      resolve_in_background(host, port, [answer](const auto& ips) { answer->set_value(ips); }));
  if (found.wait_until(after(now(), timeout)) == std::future_status::ready) return found.get();
  return fail(lookup_timed_out(host, timeout));
}

Error lookup_timed_out(const std::string& host, Duration timeout) {
  return make_error(Errc::kTimedOut,
                    "cannot find host '{}': the name server did not answer within {:g} s; check "
                    "/etc/resolv.conf, or give an IP address",
                    printable(host), in_seconds(timeout));
}

}  // namespace farblock::os
