// Two ends of the fabric, driven from one thread, on each provider under test. Link fabric_fixture.
//
//   FARBLOCK_TEST_LISTEN  Addresses to listen on, separated by commas. A bare scheme lets the
//                         provider choose the place.
//   FARBLOCK_TEST_SRQ=1   Sets DomainOptions::shared_receive_queue.
//   FARBLOCK_TEST_KEY=1   Listeners and clients that are given no key get the usual one.
//   FARBLOCK_TEST_SCALE   A factor for the long loops, such as 0.01 on a slow link.
#pragma once

#include <deque>
#include <optional>

#include "farblock/fabric.h"
#include "support/testing.h"

namespace farblock::fabric {

inline void PrintTo(Operation operation, std::ostream* out) {
  *out << "operation " << static_cast<int>(operation);
}

/// One for each provider.
std::vector<std::string> listen_addresses();
/// Those, and unless FARBLOCK_TEST_LISTEN is set, an IPv6 address and a host name.
std::vector<std::string> listen_addresses_of_every_form();
/// Those of listen_addresses() that are on tcp.
std::vector<std::string> tcp_addresses();
std::string name_of_address(const ::testing::TestParamInfo<std::string>& address);

/// The same for the same seed.
Key key_number(std::uint64_t seed);
/// Nothing unless FARBLOCK_TEST_KEY is set.
std::optional<Key> usual_key();

/// `count` by FARBLOCK_TEST_SCALE, and at least `least`.
std::size_t scaled(std::size_t count, std::size_t least = 1);

inline std::span<std::byte> bytes_in(const Region& region) {
  return {region.data(), region.size_bytes()};
}
inline Slice slice_of(std::span<const std::byte> bytes) { return {bytes.data(), bytes.size()}; }
::testing::AssertionResult same_bytes(std::span<const std::byte> actual,
                                      std::span<const std::byte> expected);
::testing::AssertionResult all_are(std::span<const std::byte> actual, unsigned char value);

/// Runs `check` in a child of fork(), which then ends with no destructors.
::testing::AssertionResult holds_in_a_child(const std::function<bool()>& check);

/// A domain and a worker. A step that fails ends the test.
struct Node {
  explicit Node(const std::string& address);
  explicit Node(const Domain& shared);

  [[nodiscard]] Listener listen(const std::string& address, ListenOptions options) const;
  [[nodiscard]] Region zeros(std::size_t size_bytes, Access access = Access::kLocal) const;
  [[nodiscard]] Region noise(std::size_t size_bytes, Access access = Access::kLocal) const;

  Domain domain;
  std::unique_ptr<Worker> worker;
};

/// Keeps what happens on one endpoint, and checks the order of the calls.
class Recorder : public Handler {
 public:
  struct Active {
    std::vector<std::byte> header;
    std::vector<std::byte> payload;  ///< If it was inline.
    std::size_t payload_bytes;
  };
  struct Immediate {
    std::uint32_t value;
    std::size_t size_bytes;
  };

  /// Ends the test if the endpoint is gone.
  Endpoint* operator->() const;

  void on_connected(Endpoint& from) override;
  void on_completion(Endpoint& from, const Completion& completion) override;
  void on_message(Endpoint& from, Message& message) override;
  void on_immediate(Endpoint& from, std::uint32_t immediate, std::size_t size_bytes) override;
  void on_error(Endpoint& from, const Error& cause) override;
  void on_closed(Endpoint& from) override;

  Endpoint* endpoint = nullptr;
  bool connected = false;
  bool closed = false;
  std::optional<Error> error;
  std::deque<Completion> completions;
  std::vector<Active> messages;
  std::vector<Immediate> immediates;

  // Each is called, if it is set, after the event has been kept.
  std::function<void(const Completion&)> after_completion;
  std::function<void(Message&)> after_message;
  std::function<void()> after_immediate;
};

/// A client, and a server that listens on the address which is the test's parameter.
class FabricTest : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;

  /// Replaces the listener. Its requests go to `requests`.
  void listen(ListenOptions options = {});
  void start_connect(Recorder& near, const ConnectOptions& options = {});
  Request next_request();
  void accept(Recorder& far, const EndpointOptions& options = {});
  void connect(Recorder& near, Recorder& far, const EndpointOptions& near_options = {},
               const EndpointOptions& far_options = {});
  /// `client` to `server`.
  void connect(const EndpointOptions& client_options = {},
               const EndpointOptions& server_options = {});

  /// Polls the workers in `polled` until `done`; false if that takes longer than `limit`.
  bool run_until(const std::function<bool()>& done,
                 std::chrono::milliseconds limit = std::chrono::seconds(30));
  /// Gives what must not happen a chance to.
  void settle();
  /// Waits for the oldest completion, and takes it.
  Completion next(Recorder& recorder);
  /// Whether a post was accepted, and the next completion is a success.
  ::testing::AssertionResult completes(Recorder& recorder, Errc posted);
  /// Whether the connection fails with this cause, and then closes.
  ::testing::AssertionResult fails_with(Recorder& recorder, Errc code, std::string_view words = "");
  /// Repeats `post` while the queue is full.
  Errc when_there_is_room(const std::function<Errc()>& post);
  /// Repeats Region::withdraw() while it is busy.
  bool withdraw(Region& region);

  [[nodiscard]] std::string_view scheme() const { return server_node->domain.scheme(); }

  Recorder client;
  Recorder server;
  std::optional<Node> client_node;
  std::optional<Node> server_node;
  std::vector<Worker*> polled;
  std::deque<Request> requests;
  std::optional<Listener> listener;
};

}  // namespace farblock::fabric

/// Runs the TEST_Ps of `suite`, a FabricTest, on each of `addresses`.
#define FABRIC_SUITE_ON(suite, addresses) \
  INSTANTIATE_TEST_SUITE_P(, suite, ::testing::ValuesIn(addresses), name_of_address)
#define FABRIC_SUITE(suite) FABRIC_SUITE_ON(suite, listen_addresses())
