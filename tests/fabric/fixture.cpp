// Drives both ends of a connection, and records what they see.
#include "fabric/fixture.h"

#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <sstream>

#include "fabric/auth/secret.h"
#include "os/clock.h"
#include "os/socket/socket.h"

namespace farblock::fabric {
namespace {

using test::must;
using ::testing::AssertionFailure;
using ::testing::AssertionResult;
using ::testing::AssertionSuccess;

constexpr int kPollsBeforeNap = 100;
constexpr auto kSettleTime = std::chrono::milliseconds(30);
// Wide, for a loaded machine. The tests of deadlines set their own.
constexpr auto kConnectTimeout = std::chrono::seconds(30);

DomainOptions domain_options() {
  const char* shared = std::getenv("FARBLOCK_TEST_SRQ");
  return {.shared_receive_queue = shared != nullptr && std::string_view(shared) == "1"};
}

bool has_ipv6_loopback() {
  const os::IpAddress address = must(os::parse_ip("::1", 0));
  const os::Fd probe(socket(AF_INET6, SOCK_DGRAM, 0));
  return probe && bind(probe.get(), address.get(), address.size()) == 0;
}

void nap(const std::vector<Worker*>& workers) {
  std::vector<pollfd> fds;
  for (Worker* worker : workers) {
    if (!worker->arm()) return;
    fds.push_back({.fd = worker->fd(), .events = POLLIN});
  }
  ::poll(fds.data(), fds.size(), 1);
}

void require(bool condition, const std::string& what) {
  if (!condition) throw std::runtime_error(what);
}

std::string cause_of(const Recorder& recorder) {
  return recorder.error ? recorder.error->message : "no error";
}

}  // namespace

std::vector<std::string> listen_addresses() {
  const char* given = std::getenv("FARBLOCK_TEST_LISTEN");
  std::istringstream list(given != nullptr ? given : "shm,tcp://127.0.0.1:0");
  std::vector<std::string> addresses;
  for (std::string address; std::getline(list, address, ',');) addresses.push_back(address);
  return addresses;
}

std::vector<std::string> tcp_addresses() {
  std::vector<std::string> addresses = listen_addresses();
  std::erase_if(addresses, [](const std::string& text) { return !text.starts_with("tcp"); });
  return addresses;
}

std::vector<std::string> listen_addresses_of_every_form() {
  std::vector<std::string> addresses = listen_addresses();
  if (std::getenv("FARBLOCK_TEST_LISTEN") == nullptr) {
    addresses.insert(addresses.end(), {"tcp://[::1]:0", "tcp://localhost:0"});
  }
  return addresses;
}

std::string name_of_address(const ::testing::TestParamInfo<std::string>& address) {
  std::string name;
  for (const unsigned char letter : address.param) {
    if (std::isalnum(letter) != 0) {
      name += static_cast<char>(letter);
    } else if (!name.ends_with('_')) {
      name += '_';
    }
  }
  return name;
}

Key key_number(std::uint64_t seed) {
  return Key::from_secret(
      std::span<const std::byte, kKeyBytes>(test::random_bytes(kKeyBytes, seed)));
}

std::optional<Key> usual_key() {
  if (std::getenv("FARBLOCK_TEST_KEY") == nullptr) return std::nullopt;
  return key_number(0);
}

std::size_t scaled(std::size_t count, std::size_t least) {
  const char* given = std::getenv("FARBLOCK_TEST_SCALE");
  const double factor = given != nullptr ? std::strtod(given, nullptr) : 1;
  return std::max(static_cast<std::size_t>(static_cast<double>(count) * factor), least);
}

AssertionResult same_bytes(std::span<const std::byte> actual, std::span<const std::byte> expected) {
  if (actual.size() != expected.size()) {
    return AssertionFailure() << actual.size() << " bytes instead of " << expected.size();
  }
  if (actual.empty() || std::memcmp(actual.data(), expected.data(), actual.size()) == 0) {
    return AssertionSuccess();
  }
  const auto differing = std::mismatch(actual.begin(), actual.end(), expected.begin()).first;
  return AssertionFailure() << "byte " << differing - actual.begin() << " of " << actual.size()
                            << " differs";
}

AssertionResult all_are(std::span<const std::byte> actual, unsigned char value) {
  const std::string expected(actual.size(), static_cast<char>(value));
  return same_bytes(actual, bytes_of_text(expected));
}

AssertionResult holds_in_a_child(const std::function<bool()>& check) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(check() ? 0 : 1);
  }
  int status = 0;
  require(child > 0 && waitpid(child, &status, 0) == child, "cannot fork");
  if (status == 0) return AssertionSuccess();
  return AssertionFailure() << "the child's wait status is " << status;
}

Node::Node(const std::string& address) : Node(must(Domain::open(address, domain_options()))) {}

Node::Node(const Domain& shared) : domain(shared), worker(must(Worker::create(domain))) {}

Listener Node::listen(const std::string& address, ListenOptions options) const {
  if (const auto key = usual_key(); key && !farblock::detail::KeyInternals::present(options.keys)) {
    must(options.keys.replace({{"usual", *key}}));
  }
  if (address.find(':') == std::string::npos) return must(worker->listen(std::move(options)));
  return must(worker->listen(address, std::move(options)));
}

Region Node::zeros(std::size_t size_bytes, Access access) const {
  return must(domain.allocate(size_bytes, access));
}

Region Node::noise(std::size_t size_bytes, Access access) const {
  // A block of prime length repeats, so no likely slip of an offset goes unseen.
  static std::atomic<std::uint64_t> seed = 0;
  const auto block = test::random_bytes(std::min<std::size_t>(size_bytes, 10007), ++seed);
  Region region = zeros(size_bytes, access);
  for (std::size_t done = 0; done < size_bytes; done += block.size()) {
    std::memcpy(region.data() + done, block.data(), std::min(block.size(), size_bytes - done));
  }
  return region;
}

Endpoint* Recorder::operator->() const {
  if (endpoint == nullptr) throw std::runtime_error("the endpoint is gone: " + cause_of(*this));
  return endpoint;
}

void Recorder::on_connected(Endpoint& from) {
  EXPECT_FALSE(connected || closed || error) << "on_connected() out of turn";
  EXPECT_TRUE(from.connected());
  endpoint = &from;
  connected = true;
}

void Recorder::on_completion(Endpoint& /*from*/, const Completion& completion) {
  EXPECT_FALSE(closed) << "a completion after on_closed()";
  completions.push_back(completion);
  if (after_completion) after_completion(completion);
}

void Recorder::on_message(Endpoint& /*from*/, Message& message) {
  EXPECT_TRUE(connected && !closed) << "a message out of turn";
  messages.push_back({{message.header().begin(), message.header().end()},
                      {message.payload().begin(), message.payload().end()},
                      message.payload_bytes()});
  if (after_message) after_message(message);
}

void Recorder::on_immediate(Endpoint& /*from*/, std::uint32_t immediate, std::size_t size_bytes) {
  EXPECT_TRUE(connected && !closed) << "an immediate out of turn";
  immediates.push_back({immediate, size_bytes});
  if (after_immediate) after_immediate();
}

void Recorder::on_error(Endpoint& /*from*/, const Error& cause) {
  EXPECT_FALSE(error || closed) << "on_error() out of turn: " << cause.message;
  EXPECT_NE(cause.message, "");
  error = cause;
}

void Recorder::on_closed(Endpoint& /*from*/) {
  EXPECT_FALSE(closed) << "a second on_closed()";
  closed = true;
  endpoint = nullptr;
}

void FabricTest::SetUp() {
  if (GetParam().find("[::1]") != std::string::npos && !has_ipv6_loopback()) {
    GTEST_SKIP() << "this machine has no IPv6 loopback address";
  }
  client_node.emplace(GetParam());
  server_node.emplace(GetParam());
  polled = {client_node->worker.get(), server_node->worker.get()};
  listen({.timeout = kConnectTimeout});
}

void FabricTest::listen(ListenOptions options) {
  options.on_request = [this](Request request) { requests.push_back(std::move(request)); };
  listener.reset();
  listener = server_node->listen(GetParam(), std::move(options));
}

void FabricTest::start_connect(Recorder& near, const ConnectOptions& options) {
  ConnectOptions keyed = options;
  if (!keyed.key) keyed.key = usual_key();
  near.endpoint = must(client_node->worker->connect(listener->address(), near, keyed));
}

Request FabricTest::next_request() {
  const bool came = run_until([&] { return !requests.empty(); });
  require(came, "no request came: " + cause_of(client));
  Request request = std::move(requests.front());
  requests.pop_front();
  return request;
}

void FabricTest::accept(Recorder& far, const EndpointOptions& options) {
  far.endpoint = must(next_request().accept(far, options));
}

void FabricTest::connect(Recorder& near, Recorder& far, const EndpointOptions& near_options,
                         const EndpointOptions& far_options) {
  start_connect(near, {.endpoint = near_options, .timeout = kConnectTimeout});
  accept(far, far_options);
  run_until([&] { return (near.connected && far.connected) || near.closed; });
  require(near.connected && far.connected, "cannot connect: " + cause_of(near));
}

void FabricTest::connect(const EndpointOptions& client_options,
                         const EndpointOptions& server_options) {
  connect(client, server, client_options, server_options);
}

bool FabricTest::run_until(const std::function<bool()>& done, std::chrono::milliseconds limit) {
  const TimePoint deadline = os::now() + limit;
  for (int misses = 0; !done();) {
    if (os::now() > deadline) return false;
    bool worked = false;
    for (Worker* worker : polled) worked |= worker->poll();
    misses = worked ? 0 : misses + 1;
    if (misses > kPollsBeforeNap && !done()) nap(polled);
  }
  return true;
}

void FabricTest::settle() {
  run_until([] { return false; }, kSettleTime);
}

Completion FabricTest::next(Recorder& recorder) {
  run_until([&] { return !recorder.completions.empty() || recorder.closed; });
  require(!recorder.completions.empty(), "no completion came: " + cause_of(recorder));
  const Completion completion = recorder.completions.front();
  recorder.completions.pop_front();
  return completion;
}

AssertionResult FabricTest::completes(Recorder& recorder, Errc posted) {
  if (posted != Errc::kOk) return AssertionFailure() << "refused: " << describe(posted);
  const Errc status = next(recorder).status;
  if (status == Errc::kOk) return AssertionSuccess();
  return AssertionFailure() << describe(status) << ": " << cause_of(recorder);
}

AssertionResult FabricTest::fails_with(Recorder& recorder, Errc code, std::string_view words) {
  if (!run_until([&] { return recorder.closed; })) {
    return AssertionFailure() << "it stayed open: " << cause_of(recorder);
  }
  if (!recorder.error) return AssertionFailure() << "it closed with no error";
  return test::failed_with(*recorder.error, code, words);
}

Errc FabricTest::when_there_is_room(const std::function<Errc()>& post) {
  Errc outcome = post();
  if (outcome != Errc::kQueueFull) return outcome;
  run_until([&] {
    if (outcome == Errc::kQueueFull) outcome = post();
    return outcome != Errc::kQueueFull;
  });
  return outcome;
}

bool FabricTest::withdraw(Region& region) {
  return run_until([&] { return region.withdraw() == Errc::kOk; });
}

}  // namespace farblock::fabric
