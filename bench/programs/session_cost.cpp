// One exchange of messages between two pinned threads, through Workers or through Sessions at both
// ends. Prints the operations a second.
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "farblock/fabric_session.h"
#include "os/clock.h"
#include "os/error.h"
#include "os/thread/thread.h"

namespace {

using namespace farblock;
using namespace farblock::fabric;

constexpr int kWindow = 64;
constexpr std::uint64_t kOperationsPerClockRead = 64;

template <typename T>
T must(Result<T> result) {
  if (!result) {
    std::fprintf(stderr, "%s\n", result.error().message.c_str());
    std::_Exit(1);
  }
  if constexpr (!std::is_void_v<T>) return std::move(*result);
}

/// What one end does, whoever calls it. No operation is silent, so each goes through a handler.
struct alignas(128) End {
  void connected(Endpoint& channel) {
    for (int count = 0; count < kWindow; ++count) receive(channel);
    start = os::now();
    for (int count = 0; is_client && count < (ping_pong ? 1 : kWindow); ++count) send(channel);
  }
  void sent(Endpoint& channel) {
    if (!ping_pong) next(channel);
  }
  void received(Endpoint& channel) {
    if (ping_pong) is_client ? next(channel) : send(channel);
    receive(channel);
  }

  void next(Endpoint& channel) {
    if (elapsed >= time) return;
    if (++operations % kOperationsPerClockRead == 0) elapsed = os::now() - start;
    elapsed < time ? send(channel) : channel.close();
  }
  void send(Endpoint& channel) const { check(channel.send(memory.slice(0, size_bytes))); }
  void receive(Endpoint& channel) const {
    check(channel.receive(memory.slice(size_bytes, size_bytes)));
  }
  static void check(Errc code) {
    if (code != Errc::kOk && code != Errc::kDisconnected) {
      must<void>(fail(code, "cannot post: {}", describe(code)));
    }
  }

  bool is_client;
  bool ping_pong;
  std::size_t size_bytes;
  Duration time;
  unsigned cpu;
  Domain domain;
  Region memory = must(domain.allocate(2 * size_bytes, Access::kRead));
  TimePoint start{};
  Duration elapsed{};
  std::uint64_t operations = 0;
};

struct alignas(128) Bare final : Handler {
  explicit Bare(End& of) : end(of), worker(must(Worker::create(of.domain))) {}

  void on_connected(Endpoint& channel) override { end.connected(channel); }
  void on_completion(Endpoint& channel, const Completion& completion) override {
    if (completion.status != Errc::kOk) return;
    completion.operation == Operation::kSend ? end.sent(channel) : end.received(channel);
  }
  void on_error(Endpoint& /*channel*/, const Error& error) override { must<void>(fail(error)); }
  void on_closed(Endpoint& /*channel*/) override { closed = true; }
  void run() {
    while (!closed) worker->wait(std::chrono::hours(1));
  }

  End& end;
  std::unique_ptr<Worker> worker;
  bool closed = false;
};

void set_handlers(Session& session, End& end) {
  SessionHandlers& on = session.handlers();
  on.after_connect = [&](Endpoint& channel) { end.connected(channel); };
  on.send_done = [&](const Event& event) { end.sent(event.channel); };
  on.message_received = [&](const Event& event) { end.received(event.channel); };
  on.error = [](Endpoint& /*channel*/, const Error& error) { must<void>(fail(error)); };
  on.disconnected = [&](Endpoint& /*channel*/) { session.stop(); };
}

void run_bare(const char* address, End& server_end, End& client_end) {
  Bare server(server_end);
  Bare client(client_end);
  const Listener listener = must(server.worker->listen(
      address, {.on_request = [&](Request request) { must(request.accept(server)); }}));
  const std::jthread thread([&] {
    must(os::pin_this_thread(server_end.cpu));
    server.run();
  });
  must(os::pin_this_thread(client_end.cpu));
  must(client.worker->connect(listener.address(), client));
  client.run();
}

void run_sessions(const char* address, End& server_end, End& client_end) {
  ServerSession server = must(ServerSession::listen(server_end.domain, address));
  ClientSession client = must(ClientSession::create(client_end.domain));
  set_handlers(server, server_end);
  set_handlers(client, client_end);
  const std::jthread thread([&] {
    must(os::pin_this_thread(server_end.cpu));
    must(server.run());
  });
  must(os::pin_this_thread(client_end.cpu));
  must(client.connect(server.address()));
  must(client.run());
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 8) {
    std::fprintf(
        stderr,
        "usage: %s ADDRESS bare|sessions latency|rate BYTES SECONDS SERVER_CPU CLIENT_CPU\n",
        argv[0]);
    return 2;
  }
  const auto make_end = [&](bool is_client) {
    return End{is_client,
               std::string_view(argv[3]) == "latency",
               std::strtoul(argv[4], nullptr, 10),
               Duration(static_cast<std::int64_t>(std::strtod(argv[5], nullptr) * 1e9)),
               static_cast<unsigned>(std::strtoul(argv[is_client ? 7 : 6], nullptr, 10)),
               must(Domain::open(argv[1]))};
  };
  End server = make_end(false);
  End client = make_end(true);
  const auto run = std::string_view(argv[2]) == "bare" ? run_bare : run_sessions;
  run(argv[1], server, client);
  std::printf("%f\n", static_cast<double>(client.operations) / in_seconds(client.elapsed));
}
