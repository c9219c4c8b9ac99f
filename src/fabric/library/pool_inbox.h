// Holds a connection's active messages and immediates until its PoolHandler's turn.
#pragma once

#include "fabric/core/connection_ref.h"
#include "fabric/core/wire.h"
#include "fabric/library/pool_thread.h"

namespace farblock::fabric::detail {

/// An active message or an immediate, from its arrival until the user is done with it.
struct PoolArrival {
  /// What it counts for in the limit on a connection's held bytes.
  [[nodiscard]] std::size_t cost_bytes() const {
    return bytes.size() + wire::kMessageOverheadBytes;
  }
  [[nodiscard]] std::size_t fetched_bytes() const { return fetched ? size_bytes : 0; }

  PoolArrival* next = nullptr;
  std::optional<std::uint32_t> immediate;
  std::size_t size_bytes = 0;    ///< Of the payload, or of the immediate's write.
  std::vector<std::byte> bytes;  ///< The header, and an inline payload.
  std::unique_ptr<std::byte[]> fetched;
  Bytes header;
  Bytes payload;
  /// While the payload is with the sender, who waits for us to fetch or decline it.
  std::optional<wire::Offer> offer;
  std::uint32_t offer_id = 0;
  bool accepted = false;
};

/// Thread: the connection's pool thread, unless a call says otherwise.
class PoolInbox {
 public:
  /// Keeps `connection`, which must have its endpoint, until the handler has had its last call.
  PoolInbox(PoolConnection& connection, std::shared_ptr<PoolHandler> handler);

  // From the worker's poll.
  void on_connected();
  void on_message(Message& message);
  void on_immediate(std::uint32_t immediate, std::size_t size_bytes);
  void on_fetched(Errc status);
  /// The context of the completions that belong to on_fetched().
  [[nodiscard]] std::uint64_t fetch_context() const {
    return reinterpret_cast<std::uintptr_t>(this);
  }

  void deliver_later();
  /// Calls the handler for what has arrived. After its last call, this may destroy the inbox.
  void deliver();
  /// Drops what has arrived and what will. The handler still gets on_closed().
  void discard();

  /// Any thread: the user is done with a message.
  void release(std::unique_ptr<PoolArrival> arrival);
  /// Any thread: whether the caller runs in this inbox's handler.
  [[nodiscard]] bool is_in_handler() const {
    return PoolThread::current() == &thread_ && in_handler_;
  }

  /// Starts to receive an offered payload. If that is refused, it declines the offer.
  static Errc fetch(Connection& from, const wire::Offer& offer, std::uint32_t offer_id,
                    std::span<const Slice> buffer, std::uint64_t context);

 private:
  /// What the core must hear when an arrival is released.
  struct Released {
    std::size_t cost_bytes;
    std::size_t fetched_bytes;
    std::optional<std::uint32_t> declined_offer;
  };

  std::unique_ptr<PoolArrival> make_arrival(std::size_t size_bytes);
  void push(std::unique_ptr<PoolArrival> arrival);
  std::unique_ptr<PoolArrival> pop();
  bool prepare(PoolArrival& oldest);
  void on_released(const Released& released);
  void call_handler(const std::function<void()>& body);
  void give_up(Errc code, std::string_view why);
  void finish();

  PoolConnection& connection_;
  PoolThread& thread_;
  const ConnectionRef core_ref_;
  const std::size_t fetch_limit_bytes_;
  const std::size_t pause_bytes_;
  std::shared_ptr<PoolHandler> handler_;    // Null after its last call.
  std::optional<SharedEndpoint> endpoint_;  // The handler's argument, until then.
  os::IntrusiveList<PoolInbox>::Entry due_{this};
  os::IntrusiveFifo<PoolArrival> waiting_;  // Owned.
  std::size_t waiting_count_ = 0;
  std::unique_ptr<std::byte[]> fetch_buffer_;  // While the oldest one's payload is fetched.
  // Of the arrivals that wait here or that the user has.
  std::size_t held_bytes_ = 0;
  std::size_t fetched_bytes_ = 0;
  bool connected_ = false;
  bool connect_reported_ = false;
  bool discarding_ = false;
  bool in_handler_ = false;
};

}  // namespace farblock::fabric::detail
