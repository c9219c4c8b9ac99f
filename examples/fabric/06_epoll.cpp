// Use from your own epoll loop: a server that waits for messages and for a signal at once, and uses
// no processor time in between. Each client sends one line.
#include <sys/epoll.h>
#include <sys/signalfd.h>

#include <csignal>

#include "example.h"

using namespace farblock::fabric;

struct Printer : Handler {
  void on_message(Endpoint&, Message& message) override {
    // A payload that did not come inline is empty here, and is declined by not accepting it.
    std::printf("%.*s\n", static_cast<int>(message.payload().size()),
                reinterpret_cast<const char*>(message.payload().data()));
    std::fflush(stdout);
  }
};

void serve(const char* address) {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  sigprocmask(SIG_BLOCK, &signals, nullptr);  // Before a provider starts any thread.
  const int signal_fd = signalfd(-1, &signals, 0);

  Printer printer;
  const auto worker = must(Worker::create(must(Domain::open(address))));
  const Listener listener = must(
      worker->listen(address, {.on_request = [&](Request asks) { (void)asks.accept(printer); }}));

  const int epoll = epoll_create1(0);
  for (const int fd : {worker->fd(), signal_fd}) {
    epoll_event event{.events = EPOLLIN, .data = {.fd = fd}};
    if (epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event) != 0) die("cannot set up epoll");
  }
  announce(listener.address());
  for (;;) {
    // Sleep only if the worker has nothing to do, and has promised to make its descriptor readable.
    const bool idle = !worker->poll() && worker->arm();
    epoll_event event{};
    if (epoll_wait(epoll, &event, 1, idle ? -1 : 0) == 1 && event.data.fd == signal_fd) return;
  }
}

void say(const char* address, std::string_view line) {
  struct : Handler {
    void on_connected(Endpoint& endpoint) override { endpoint.close(); }
    void on_error(Endpoint&, const farblock::Error& error) override { die(error.message); }
    void on_closed(Endpoint&) override { closed = true; }
    bool closed = false;
  } sender;
  const auto worker = must(Worker::create(must(Domain::open(address))));
  Endpoint* server = must(worker->connect(address, sender));
  must(server->send_active({}, Slice(line.data(), line.size())));
  while (!sender.closed) worker->wait(std::chrono::seconds(1));
}

int main(int argc, char** argv) {
  const std::string_view role = argc > 1 ? argv[1] : "";
  if (role == "server" && argc == 3) {
    serve(argv[2]);
  } else if (role == "client" && argc == 4) {
    say(argv[2], argv[3]);
  } else {
    die("usage: 06_epoll server ADDRESS | client ADDRESS LINE");
  }
}
