// The connections of a RequestServer, from accepting to closing.
#include "service/request_server.h"

#include <poll.h>

#include <algorithm>
#include <array>
#include <list>

#include "os/error.h"
#include "os/socket/socket.h"
#include "os/thread/thread.h"

namespace farblock::service {
namespace {

constexpr std::size_t kMaxCallers = 32;
constexpr std::size_t kMaxRequestBytes = 8192;
constexpr Duration kCallerPatience = std::chrono::seconds(10);

struct Caller {
  enum class Stage : std::uint8_t { kAsking, kWaiting, kTaking };

  os::Fd socket;
  Stage stage = Stage::kAsking;
  TimePoint deadline;  // None while it waits for us.
  std::string text;    // The request, then the answer. While kWaiting, `maker` owns it.
  std::size_t sent_bytes = 0;
  std::atomic<bool> answered{false};
  std::jthread maker;
};

class PollingServer final : public RequestServer {
 public:
  PollingServer(Settings settings, os::EventFd bell)
      : settings_(std::move(settings)), bell_(std::move(bell)) {}
  ~PollingServer() override {
    stopping_ = true;
    bell_.signal();
  }

  Result<> launch() {
    auto thread = os::start_thread(settings_.name, [this] {
      while (!stopping_) turn();
    });
    FARBLOCK_TRY(thread);
    thread_ = std::move(*thread);
    return {};
  }

 private:
  using Stage = Caller::Stage;

  void turn() {
    sleep();
    bell_.clear();
    const TimePoint now = os::now();
    callers_.remove_if([&](Caller& caller) { return !advance(caller, now); });
    if (has_room()) accept_one(now);
  }

  void sleep() const {
    std::vector<pollfd> fds{{bell_.fd(), POLLIN}};
    if (has_room()) fds.push_back({settings_.listener, POLLIN});
    for (const Caller& caller : callers_) {
      if (caller.stage == Stage::kAsking) fds.push_back({caller.socket.get(), POLLIN});
      if (caller.stage == Stage::kTaking) fds.push_back({caller.socket.get(), POLLOUT});
    }
    poll(fds.data(), fds.size(), callers_.empty() ? -1 : 1000);
  }

  static bool can_be_dropped(const Caller& caller) { return caller.stage != Stage::kWaiting; }

  [[nodiscard]] bool has_room() const {
    return callers_.size() < kMaxCallers ||
           std::any_of(callers_.begin(), callers_.end(), can_be_dropped);
  }

  void accept_one(TimePoint now) {
    auto socket = os::accept_connection(settings_.listener);
    if (!socket) {
      log(settings_.log, LogLevel::kWarning, "{}: {}", settings_.name, socket.error().message);
      os::wait_readable(bell_.fd(), std::chrono::milliseconds(100));  // The cause may last.
      return;
    }
    if (!*socket || (settings_.admit && !settings_.admit(socket->get()))) return;
    if (callers_.size() == kMaxCallers) {
      callers_.erase(std::find_if(callers_.begin(), callers_.end(), can_be_dropped));
    }
    Caller& caller = callers_.emplace_back();
    caller.socket = std::move(*socket);
    caller.deadline = now + kCallerPatience;
  }

  // Each of these says whether to keep the caller.

  bool advance(Caller& caller, TimePoint now) {
    if (caller.stage == Stage::kWaiting) {
      if (!caller.answered) return true;
      caller.maker.join();
      caller.stage = Stage::kTaking;
      caller.deadline = now + kCallerPatience;
    }
    if (now > caller.deadline) return false;
    return caller.stage == Stage::kAsking ? take_request(caller) : give_answer(caller);
  }

  bool take_request(Caller& caller) {
    std::array<char, kMaxRequestBytes> bytes{};
    const ssize_t got =
        recv(caller.socket.get(), bytes.data(), bytes.size() - caller.text.size(), 0);
    if (got <= 0) return got < 0 && errno == EAGAIN;
    caller.text.append(bytes.data(), got);
    const std::size_t end = caller.text.find(settings_.request_end);
    if (end == std::string::npos) return caller.text.size() < kMaxRequestBytes;
    // What was asked of a paused daemon, and given up, must not happen when it resumes.
    if (pollfd state{caller.socket.get()}; poll(&state, 1, 0) > 0) return false;

    caller.text.resize(end);
    auto maker = os::start_thread(settings_.name, [this, &caller] {
      caller.text = settings_.answer(caller.text);
      caller.answered = true;
      bell_.signal();
    });
    if (!maker) {
      log(settings_.log, LogLevel::kWarning, "{}: {}", settings_.name, maker.error().message);
      return false;
    }
    caller.maker = std::move(*maker);
    caller.stage = Stage::kWaiting;
    return true;
  }

  static bool give_answer(Caller& caller) {
    const std::string_view rest = std::string_view(caller.text).substr(caller.sent_bytes);
    const ssize_t sent = send(caller.socket.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
    if (sent < 0) return errno == EAGAIN;
    caller.sent_bytes += sent;
    return caller.sent_bytes < caller.text.size();
  }

  Settings settings_;
  os::EventFd bell_;
  std::atomic<bool> stopping_{false};
  std::list<Caller> callers_;  // Oldest first.
  std::jthread thread_;
};

}  // namespace

Result<std::unique_ptr<RequestServer>> RequestServer::start(Settings settings) {
  auto bell = os::EventFd::create();
  FARBLOCK_TRY(bell);
  auto server = std::make_unique<PollingServer>(std::move(settings), std::move(*bell));
  FARBLOCK_TRY(server->launch());
  return server;
}

}  // namespace farblock::service
