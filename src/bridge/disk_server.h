// One disk's own thread, on which all that may block for that disk runs.
#pragma once

#include <future>
#include <memory>
#include <thread>
#include <vector>

#include "bridge/front_end.h"

namespace farblock::bridge {

/// Serves the clients of a channel, one at a time.
class DiskServer {
 public:
  /// Errors: what is wrong with the addresses, as far as that shows without a target.
  static Result<std::unique_ptr<DiskServer>> start(DiskPlan plan, std::unique_ptr<Channel> channel,
                                                   std::vector<Worker*> workers);
  /// Stops, and waits for that.
  ~DiskServer() { begin_stop(); }

  [[nodiscard]] const std::string& socket() const { return plan_.socket; }
  [[nodiscard]] DiskRecord& record() const { return *plan_.record; }
  /// Thread: any.
  [[nodiscard]] DiskStatus status() const;
  void begin_stop() const { stop_.signal(); }
  /// How the stop went; nothing if it has not ended by `deadline`.
  [[nodiscard]] std::optional<Result<>> await_stop(TimePoint deadline) const;

 private:
  DiskServer(DiskPlan plan, std::unique_ptr<Channel> channel, std::vector<Worker*> workers,
             os::EventFd stop);

  Result<> run();
  /// Starts a session for that if `session` is null.
  void describe_volume(std::shared_ptr<initiator::Session> session) const;
  std::unique_ptr<Client> accept();
  /// How the stop went, if the bridge has stopped meanwhile.
  std::optional<Result<>> attend(Client& client);
  Result<> attach(Client& client);
  Result<> serve(Client& client);
  void turn_away_others(const Client& present);
  [[nodiscard]] bool stopping() const { return os::wait_readable(stop_.fd(), {}); }

  DiskPlan plan_;
  std::unique_ptr<Channel> channel_;
  std::vector<Worker*> workers_;
  os::EventFd stop_;
  std::optional<TimePoint> turn_away_at_;  // While another client waits.
  std::shared_future<Result<>> outcome_;
  std::jthread thread_;
};

}  // namespace farblock::bridge
