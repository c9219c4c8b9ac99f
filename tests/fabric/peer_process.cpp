// Both sides of peer_process.h.
#include "fabric/peer_process.h"

#include <sched.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <filesystem>

#include "os/bytes.h"

namespace farblock::fabric {
namespace {

using namespace std::chrono_literals;
using test::must;

constexpr std::string_view kPeerFlag = "--peer";
constexpr std::string_view kUnsharedPeerFlag = "--peer-in-namespaces";
constexpr int kNoNamespaces = 77;

class Peer final : public Handler {
 public:
  explicit Peer(const std::string& address)
      : node_(address), region_(node_.zeros(kPeerRegionBytes, Access::kReadWrite)) {
    std::memset(region_.data(), kPeerFill, kPeerRegionBytes);
    const RemoteRegion::Descriptor descriptor = region_.remote().serialize();
    must(node_.worker->connect(
        address, *this,
        {.endpoint = {.private_data = descriptor}, .timeout = 30s, .key = usual_key()}));
  }

  // Until it is killed.
  [[noreturn]] void run() const {
    while (true) node_.worker->wait(1s);
  }

 private:
  void on_message(Endpoint& endpoint, Message& message) override {
    command_ = static_cast<Command>(message.header().front());
    target_ = must(RemoteRegion::parse(message.payload()));
    answered_ = false;
    tickets_left_ = command_ == Command::kDrawTickets ? peer_tickets() : 0;
    if (command_ == Command::kGiveBack) {
      std::memset(borrowed_, kPeerFill, target_.size_bytes);
      static_cast<void>(endpoint.give_back(target_));
    }
    static_cast<void>(endpoint.prepare(target_));
    work(endpoint);
  }

  void on_completion(Endpoint& endpoint, const Completion& completion) override {
    if (completion.status != Errc::kOk) return;
    if (command_ == Command::kBorrow) {
      borrowed_ = endpoint.borrow(target_, 0, target_.size_bytes, Access::kWrite);
    }
    if (!std::exchange(answered_, true)) {
      static_cast<void>(endpoint.send_active(bytes_of(command_), {}, {.silent = true}));
    }
    if (completion.operation == Operation::kFetchAdd) {
      static_cast<void>(
          endpoint.write(region_.slice(0, 1), target_, 8 + completion.old_value, {.silent = true}));
      if (--tickets_left_ != 0) work(endpoint);
    }
    if (command_ == Command::kWriteForEver) work(endpoint);
  }

  // A failed post needs no handling: the test then gets no echo.
  void work(Endpoint& endpoint) {
    if (command_ == Command::kWriteOnce || command_ == Command::kWriteForEver) {
      static_cast<void>(endpoint.write(region_.slice(0, target_.size_bytes), target_, 0));
    } else if (command_ == Command::kDrawTickets) {
      static_cast<void>(endpoint.fetch_add(target_, 0, 1));
    } else {
      static_cast<void>(endpoint.flush());
    }
  }

  Node node_;
  Region region_;
  RemoteRegion target_;
  Command command_{};
  bool answered_ = false;
  std::size_t tickets_left_ = 0;
  std::byte* borrowed_ = nullptr;
};

}  // namespace

std::optional<int> run_as_peer(std::span<char*> arguments) {
  if (arguments.size() != 3 || (arguments[1] != kPeerFlag && arguments[1] != kUnsharedPeerFlag)) {
    return std::nullopt;
  }
  if (arguments[1] == kUnsharedPeerFlag) {
    if (unshare(CLONE_NEWUSER | CLONE_NEWPID) != 0) return kNoNamespaces;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    // Only a child is in the new PID namespace.
    if (const pid_t child = fork(); child != 0) _exit(waitpid(child, nullptr, 0) == child ? 0 : 1);
  }
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  Peer(arguments[2]).run();
}

bool PeerProcessTest::start_peer(const EndpointOptions& options, Namespaces namespaces) {
  std::string program = "/proc/self/exe";
  std::string flag(namespaces == Namespaces::kOurs ? kPeerFlag : kUnsharedPeerFlag);
  std::string address = listener->address();
  std::vector<char*> arguments{program.data(), flag.data(), address.data(), nullptr};
  if (char* emulator = std::getenv("FARBLOCK_EMULATOR")) {
    program = std::filesystem::read_symlink(program);
    arguments.front() = program.data();
    arguments.insert(arguments.begin(), emulator);
  }
  if (posix_spawnp(&pid_, arguments.front(), nullptr, nullptr, arguments.data(), environ) != 0) {
    throw std::runtime_error("cannot start the peer");
  }
  int status = 0;
  run_until([&] {
    if (pid_ != 0 && waitpid(pid_, &status, WNOHANG) == pid_) pid_ = 0;
    return pid_ == 0 || !requests.empty();
  });
  if (pid_ == 0 && WEXITSTATUS(status) == kNoNamespaces) return false;
  accept(server, options);
  peer_region = must(RemoteRegion::parse(server->peer_data()));
  return run_until([&] { return server.connected; });
}

void PeerProcessTest::command(Command what, const Region& region) {
  const RemoteRegion::Descriptor descriptor = region.remote().serialize();
  server.messages.clear();
  ASSERT_TRUE(completes(server, server->send_active(bytes_of(what), slice_of(descriptor))));
  ASSERT_TRUE(run_until([&] { return !server.messages.empty(); }));
}

void PeerProcessTest::stop_peer() const {
  ASSERT_GT(pid_, 0);
  kill(pid_, SIGSTOP);
  waitpid(pid_, nullptr, WUNTRACED);
}

void PeerProcessTest::resume_peer() const {
  ASSERT_GT(pid_, 0);
  kill(pid_, SIGCONT);
}

void PeerProcessTest::kill_peer() {
  if (pid_ <= 0) return;
  kill(pid_, SIGKILL);
  waitpid(std::exchange(pid_, 0), nullptr, 0);
}

}  // namespace farblock::fabric
