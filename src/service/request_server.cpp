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

constexpr std::size_t kMaxClients = 32;
constexpr std::size_t kMaxRequestBytes = 8192;
constexpr Duration kClientTimeout = std::chrono::seconds(10);

struct Client {
  enum class Stage : std::uint8_t { kReceiving, kAnswering, kSending };

  os::Fd socket;
  Stage stage = Stage::kReceiving;
  TimePoint deadline;  // Does not apply during kAnswering.
  std::string text;    // The request, then the answer. During kAnswering, `thread` owns it.
  std::size_t sent_bytes = 0;
  std::atomic<bool> answered{false};
  std::jthread thread;
};

class PollingServer final : public RequestServer {
 public:
  PollingServer(Settings settings, os::EventFd wakeup)
      : settings_(std::move(settings)), wakeup_(std::move(wakeup)) {}
  ~PollingServer() override {
    stopping_ = true;
    wakeup_.signal();
  }

  Result<> launch() {
    return assign(thread_, os::start_thread(settings_.name, [this] { run(); }));
  }

 private:
  using Stage = Client::Stage;

  void run() {
    while (!stopping_) {
      wait_for_events();
      wakeup_.clear();
      const TimePoint now = os::now();
      clients_.remove_if([&](Client& client) { return !advance(client, now); });
      if (has_room()) accept_one(now);
    }
  }

  void wait_for_events() const {
    std::vector<pollfd> fds{{wakeup_.fd(), POLLIN}};
    if (has_room()) fds.push_back({settings_.listener, POLLIN});
    for (const Client& client : clients_) {
      if (client.stage == Stage::kReceiving) fds.push_back({client.socket.get(), POLLIN});
      if (client.stage == Stage::kSending) fds.push_back({client.socket.get(), POLLOUT});
    }
    poll(fds.data(), fds.size(), clients_.empty() ? -1 : 1000);
  }

  static bool can_be_dropped(const Client& client) { return client.stage != Stage::kAnswering; }

  [[nodiscard]] bool has_room() const {
    return clients_.size() < kMaxClients || std::ranges::any_of(clients_, can_be_dropped);
  }

  void accept_one(TimePoint now) {
    auto socket = os::accept_connection(settings_.listener);
    if (!socket) {
      log(settings_.log, LogLevel::kWarning, "{}: {}", settings_.name, socket.error().message);
      os::wait_readable(wakeup_.fd(), std::chrono::milliseconds(100));  // The cause may last.
      return;
    }
    if (!*socket || (settings_.admit && !settings_.admit(socket->get()))) return;
    if (clients_.size() == kMaxClients) {
      clients_.erase(std::ranges::find_if(clients_, can_be_dropped));
    }
    Client& client = clients_.emplace_back();
    client.socket = std::move(*socket);
    client.deadline = now + kClientTimeout;
  }

  // Each of these says whether to keep the connection.

  bool advance(Client& client, TimePoint now) {
    if (client.stage == Stage::kAnswering) {
      if (!client.answered) return true;
      client.thread.join();
      client.stage = Stage::kSending;
      client.deadline = now + kClientTimeout;
    }
    if (now > client.deadline) return false;
    return client.stage == Stage::kReceiving ? receive_request(client) : send_answer(client);
  }

  bool receive_request(Client& client) {
    std::array<char, kMaxRequestBytes> bytes{};
    const ssize_t got =
        recv(client.socket.get(), bytes.data(), bytes.size() - client.text.size(), 0);
    if (got <= 0) return got < 0 && errno == EAGAIN;
    client.text.append(bytes.data(), got);
    const std::size_t end = client.text.find(settings_.request_end);
    if (end == std::string::npos) return client.text.size() < kMaxRequestBytes;
    // The client may have given up while the daemon was paused. Its request must then not be run.
    if (pollfd state{client.socket.get()}; poll(&state, 1, 0) > 0) return false;

    client.text.resize(end);
    auto thread = os::start_thread(settings_.name, [this, &client] {
      client.text = settings_.answer(client.text);
      client.answered = true;
      wakeup_.signal();
    });
    if (!thread) {
      log(settings_.log, LogLevel::kWarning, "{}: {}", settings_.name, thread.error().message);
      return false;
    }
    client.thread = std::move(*thread);
    client.stage = Stage::kAnswering;
    return true;
  }

  static bool send_answer(Client& client) {
    const std::string_view rest = std::string_view(client.text).substr(client.sent_bytes);
    const ssize_t sent = send(client.socket.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
    if (sent < 0) return errno == EAGAIN;
    client.sent_bytes += sent;
    return client.sent_bytes < client.text.size();
  }

  Settings settings_;
  os::EventFd wakeup_;
  std::atomic<bool> stopping_{false};
  std::list<Client> clients_;  // Oldest first.
  std::jthread thread_;
};

}  // namespace

Result<std::unique_ptr<RequestServer>> RequestServer::start(Settings settings) {
  auto wakeup = os::EventFd::create();
  FARBLOCK_TRY(wakeup);
  auto server = std::make_unique<PollingServer>(std::move(settings), std::move(*wakeup));
  FARBLOCK_TRY(server->launch());
  return server;
}

}  // namespace farblock::service
