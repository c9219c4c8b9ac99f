// Sessions: a worker, its endpoints and its polling loop, behind a set of optional handlers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "farblock/fabric.h"

namespace farblock::fabric {

namespace detail {
class SessionState;
}  // namespace detail

/// An operation that has ended, or a peer's write with an immediate.
struct Event {
  Endpoint& channel;
  Operation operation;
  Errc status;
  std::uint64_t context;  ///< The caller's, from the post.
  std::size_t size_bytes;
  std::uint64_t tag;            ///< For a tagged receive: the sender's tag.
  std::uint32_t immediate;      ///< For SessionHandlers::immediate_received.
  std::uint64_t old_value = 0;  ///< For SessionHandlers::atomic_done.
};

/// A connection that is about to be made.
struct Handshake {
  std::string_view peer_address;
  std::uint64_t client_id;
  std::span<const std::byte> peer_data;  ///< On a server: the client's private data.
  std::vector<std::byte> private_data;   ///< What the peer will get. The hook may change it.
  std::string_view key_name;             ///< On a server: the name of the client's key.
};

/// Each is optional, and runs on the session's thread. It may post, connect, close a channel, and
/// call Session::stop() or close(). A channel is valid until `disconnected` has returned.
struct SessionHandlers {
  /// An error refuses the connection. On a server, the client gets its code and message.
  std::function<Result<>(Handshake&)> before_connect{};
  /// Before the channel's first message: the place to post receives.
  std::function<void(Endpoint& channel)> after_connect{};
  /// Once, when SessionOptions::peers channels are connected, in the order that they were begun.
  std::function<void(std::span<Endpoint* const> channels)> established{};

  // These see only successes, and no silent operation.
  std::function<void(const Event&)> send_done{};
  std::function<void(const Event&)> message_received{};  ///< A receive, or an accepted payload.
  std::function<void(const Event&)> immediate_received{};
  std::function<void(const Event&)> write_done{};  ///< Atomic writes too.
  std::function<void(const Event&)> read_done{};
  std::function<void(const Event&)> flush_done{};
  /// As Handler::on_message.
  std::function<void(Endpoint& channel, Message&)> active_message{};

  /// An operation, silent or not, that failed, was cancelled or was truncated. Its buffer is free.
  std::function<void(const Event&)> operation_failed{};
  /// The channel failed or could not be made. Other channels go on.
  std::function<void(Endpoint& channel, const Error&)> error{};
  /// The last call for a channel, whether it was closed, failed or never connected.
  std::function<void(Endpoint& channel)> disconnected{};

  /// A compare-and-swap or fetch-and-add that succeeded, and was not silent.
  std::function<void(const Event&)> atomic_done{};
};

struct SessionOptions {
  /// How many channels `established` waits for. It is no limit.
  std::size_t peers = 1;
  /// The core that start() pins its thread to.
  std::optional<unsigned> cpu{};
  /// The keys that a server accepts. A client's key is in its ConnectOptions.
  KeyRing keys{};
  /// A name for the session, shown in description().
  std::string name{};
};

/// What servers and clients share. Nothing happens until run() or start().
/// Thread: the one that polls it, or any one while none does, unless a call says otherwise.
class Session {
 public:
  Session(Session&&) noexcept;
  Session& operator=(Session&&) noexcept;
  /// Stops, joins, and aborts the channels without calling a handler. Not from a handler.
  ~Session();

  /// Set them before run() or start().
  [[nodiscard]] SessionHandlers& handlers() const;

  /// Polls on this thread, asleep when idle, until stop() or until no channel is left and none can
  /// come. It can be called again.
  /// Errors: kBusy if it runs already; on a client with no `error` handler, its first failure.
  Result<> run();
  /// The same on a thread of its own, which serves peers whatever the program does meanwhile.
  Result<> start();
  /// From the thread that called start(): waits for that run to end, and gives its result.
  Result<> join();

  /// Any thread. Ends the present run, or else the next, after its batch. Channels stay open.
  void stop();
  /// Any thread. Stops listening and closes every channel gracefully, which ends the run.
  void close();
  /// Any thread. Runs `task` on the session's thread, where it may use the channels.
  void post(std::function<void()> task);

  /// The connected channels, in the order that they were begun. Valid until the next poll.
  [[nodiscard]] std::span<Endpoint* const> channels() const;
  [[nodiscard]] Worker& worker() const;

  /// Any thread. No other session of this process has had it, and it is never 0.
  [[nodiscard]] std::uint64_t id() const;
  /// Any thread. One line for a log, whose wording may change:
  /// "server session 3 'name' on tcp://192.0.2.1:7420, 1 channel: 192.0.2.7:40312".
  [[nodiscard]] std::string description() const;

 protected:
  explicit Session(std::unique_ptr<detail::SessionState> made);
  [[nodiscard]] detail::SessionState& state() const;
  std::unique_ptr<detail::SessionState> state_;
};

class ServerSession : public Session {
 public:
  /// `address` is as for Worker::listen(); if it is empty, the provider picks one. Every channel
  /// gets the options `endpoint`, whose private data is copied.
  static Result<ServerSession> listen(const Domain& domain, std::string_view address,
                                      const EndpointOptions& endpoint = {},
                                      const SessionOptions& options = {});

  /// The address that clients connect to. Thread: any.
  [[nodiscard]] const std::string& address() const;

 private:
  explicit ServerSession(std::unique_ptr<detail::SessionState> made);
};

class ClientSession : public Session {
 public:
  static Result<ClientSession> create(const Domain& domain, const SessionOptions& options = {});

  /// Begins one more channel; `after_connect` or `error` follows.
  /// Errors: kInvalidArgument; that of `before_connect`.
  Result<Endpoint*> connect(std::string_view address, const ConnectOptions& options = {});

 private:
  explicit ClientSession(std::unique_ptr<detail::SessionState> made);
};

}  // namespace farblock::fabric
