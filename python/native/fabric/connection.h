// One endpoint, and the tasks that post to it.
#pragma once

#include <deque>
#include <string>
#include <unordered_set>

#include "inbox.h"

namespace farblock::fabric::python {

/// Owns each connection for as long as the library may call it.
using Connections = std::unordered_set<std::shared_ptr<Connection>>;

struct EndpointSettings {
  EndpointOptions options;  ///< Without the private data.
  std::string private_data;
  std::size_t max_message_bytes = 0;

  [[nodiscard]] EndpointOptions with_private_data() const;
};

/// Anything that takes a place in the endpoint's send queue. Fill in what its kind needs.
class Transfer final : public Task {
 public:
  enum Kind : std::uint8_t {
    kSend,
    kSendTagged,
    kSendActive,
    kFlush,
    kFlushPersistent,
    kAtomicWrite,
    kCompareSwap,
    kFetchAdd,
    kRead,
    kWrite,
  };

  Transfer(std::shared_ptr<Connection> connection, Kind kind)
      : connection_(std::move(connection)), kind_(kind) {}

  void start() override;
  void cancel() override;
  void abort() override;

  // A message is a copy, so that cancelling its send need not end the connection.
  std::vector<std::byte> header;
  std::vector<std::byte> payload;
  std::vector<RemoteRegion> regions;
  std::vector<BatchRange> ranges;  ///< These point into `regions`, and into the caller's memory.
  std::uint64_t offset_bytes = 0;
  std::uint64_t value = 0;  ///< A tag, a size, or an atomic's first operand.
  std::uint64_t desired = 0;
  bool then_flush = false;
  std::uint64_t old_value = 0;  ///< An atomic's result.

 private:
  friend class Connection;
  [[nodiscard]] bool writes() const { return kind_ == kWrite || kind_ == kAtomicWrite; }
  Errc post_first(Endpoint& endpoint, Post post);
  [[nodiscard]] Error explain_refusal(Errc code) const;

  const std::shared_ptr<Connection> connection_;
  const Kind kind_;
  std::shared_ptr<Transfer> self_;  // Set while the library has one of its posts.
  std::optional<Error> failure_;
  std::uint64_t settles_ = 0;  // Its success proves that so many loose writes have arrived.
  int posts_ = 0;
  int completions_ = 0;
  bool queued_ = false;
  bool cancelled_ = false;
};

/// What the handshake has learned. It does not change afterwards.
struct PeerFacts {
  std::string data;
  std::string address;
  std::string local_address;
  std::string key_name;
  std::uint64_t instance = 0;
  std::uint64_t client_id = 0;
};

/// Thread: one that has the turn.
class Connection final : public Handler, public std::enable_shared_from_this<Connection> {
 public:
  explicit Connection(std::size_t max_message_bytes) : inbox(*this, max_message_bytes) {}

  /// `connecting`, if there is one, ends when the connection is made or has failed.
  void attach(Endpoint& endpoint, Connections& owner, std::shared_ptr<Task> connecting);
  /// Null once the library has closed it.
  [[nodiscard]] Endpoint* endpoint() const { return endpoint_; }

  /// Lets the transfers finish, and closes. `closer`, if there is one, ends after that.
  void close(std::shared_ptr<Task> closer = nullptr);
  /// Ends it at once. Tasks fail with `reason`.
  void abort(Error reason);

  /// The error for a new task, if this end has closed the connection.
  [[nodiscard]] std::optional<Error> refusal() const;
  /// The error for a task that has failed because the connection has ended.
  [[nodiscard]] Error explain_end() const;

  Inbox inbox;
  PeerFacts peer;

 private:
  friend class Transfer;

  void on_connected(Endpoint& endpoint) override;
  void on_completion(Endpoint& endpoint, const Completion& completion) override;
  void on_message(Endpoint& endpoint, Message& message) override;
  void on_error(Endpoint& endpoint, const Error& error) override;
  void on_closed(Endpoint& endpoint) override;

  void learn_peer();
  void post_queued();
  bool post(Transfer& transfer);
  void finish_if_over(Transfer& transfer);
  void finish_closers();

  Endpoint* endpoint_ = nullptr;
  Connections* owner_ = nullptr;
  std::deque<std::shared_ptr<Transfer>> queued_;  // These wait for a place in the send queue.
  std::shared_ptr<Task> connecting_;
  std::vector<std::shared_ptr<Task>> closers_;
  std::optional<Error> error_;
  bool closing_ = false;
  // A write is loose if its call has returned with no proof that it has arrived.
  std::uint64_t loose_writes_ = 0;
  std::uint64_t settled_writes_ = 0;
};

/// Closes a connection gracefully, or at once if it is cancelled.
class CloseConnection final : public Task {
 public:
  explicit CloseConnection(std::shared_ptr<Connection> connection)
      : connection_(std::move(connection)) {}
  void start() override { connection_->close(shared_from_this()); }
  void cancel() override;

 private:
  const std::shared_ptr<Connection> connection_;
};

}  // namespace farblock::fabric::python
