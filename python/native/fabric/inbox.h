// One connection's receives, which can be cancelled at any moment without losing a message.
#pragma once

#include <deque>
#include <list>

#include "farblock/fabric.h"
#include "task.h"

namespace farblock::fabric::python {

class Connection;

enum class MessageKind : std::uint8_t { kPlain, kTagged, kActive };

/// Uninitialised memory, whose pages cost nothing until they are used.
using MessageBuffer = std::unique_ptr<std::byte[]>;

struct ArrivedMessage {
  MessageKind kind = MessageKind::kPlain;
  std::uint64_t number = 0;  ///< Orders the messages that one receive could match.
  std::uint64_t tag = 0;
  std::size_t size_bytes = 0;
  std::vector<std::byte> header{};
  MessageBuffer payload{};  ///< Null if it was too long for the endpoint.
};

class Receive final : public Task {
 public:
  Receive(std::shared_ptr<Connection> connection, MessageKind kind, std::uint64_t tag,
          std::uint64_t mask, std::size_t room_bytes)
      : connection_(std::move(connection)),
        kind_(kind),
        tag_(tag),
        mask_(mask),
        room_bytes_(room_bytes) {}

  void start() override;
  void cancel() override;
  [[nodiscard]] bool receives() const override { return true; }

  /// Set when it ends well.
  std::optional<ArrivedMessage> message;

 private:
  friend class Inbox;

  const std::shared_ptr<Connection> connection_;
  const MessageKind kind_;
  const std::uint64_t tag_;
  const std::uint64_t mask_;
  const std::size_t room_bytes_;
  std::uint64_t posted_ = 0;  // The context of the library's receive for it, if there is one.
};

/// The library receives into the inbox's own buffers, each of which can hold the longest message.
/// So a message whose receive was cancelled, or was too small, is whole and waits for the next.
/// Thread: one that has the turn.
class Inbox {
 public:
  Inbox(Connection& connection, std::size_t max_message_bytes)
      : connection_(connection), max_message_bytes_(max_message_bytes) {}

  void add(std::shared_ptr<Receive> receive);
  void cancel(Receive& receive);
  void on_completion(const Completion& completion);
  void on_message(const Message& message);
  void on_closed();

 private:
  struct Posted {
    ArrivedMessage message;  // Its number is the context.
    std::shared_ptr<Receive> receive;
    bool abandoned = false;  // It has matched a message, and its receive was cancelled.
  };

  void update();
  bool serve(const std::shared_ptr<Receive>& receive);
  Errc post(const std::shared_ptr<Receive>& receive);
  Errc accept_active(ArrivedMessage& message);
  bool take_back(Receive& receive);
  void deliver(Receive& receive, ArrivedMessage message);
  void put_back(ArrivedMessage message);
  void shrink(ArrivedMessage& message);
  std::list<Posted>::iterator find_posted(std::uint64_t context);

  Connection& connection_;
  const std::size_t max_message_bytes_;
  std::list<std::shared_ptr<Receive>> waiting_;
  std::list<Posted> posted_;
  std::deque<ArrivedMessage> unclaimed_;
  std::deque<Message> active_;  // Kept in the library, which holds back their sender.
  std::size_t active_bytes_ = 0;
  std::size_t abandoned_ = 0;
  std::uint64_t last_number_ = 0;
  MessageBuffer spare_;
};

}  // namespace farblock::fabric::python
