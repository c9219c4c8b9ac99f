// One reliable connection: its traffic, and its states from connecting until it has drained.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "fabric/providers/verbs/setup/cm_handshake.h"
#include "fabric/providers/verbs/setup/listener.h"
#include "os/intrusive_list.h"

namespace farblock::fabric::verbs {

/// Thread: its worker's.
class VerbsLink final : public Link {
 public:
  VerbsLink(VerbsWorker& worker, CmId id, LinkEvents& events)
      : worker_(worker), events_(events), id_(std::move(id)) {}

  /// Call one of these first. A failure that is not returned goes to LinkEvents::on_failed().
  Result<> connect(const os::IpAddress& peer, const std::optional<os::IpAddress>& source);
  void accept(const Hello& theirs);

  [[nodiscard]] LinkLimits limits() const override;
  [[nodiscard]] std::string peer_name() const override { return id_.peer_address().to_string(); }
  [[nodiscard]] std::optional<os::IpAddress> local_address() const override {
    return id_.local_address();
  }
  Result<> on_authenticated() override;
  Posted send(WorkId id, const Frame& frame) override;
  Posted write(WorkId id, const Transfer& transfer) override;
  Posted read(WorkId id, const Transfer& transfer) override;
  Posted write_word(WorkId id, Import& region, std::uint64_t offset_bytes,
                    std::uint64_t word) override;
  Posted atomic(WorkId id, Import& region, std::uint64_t offset_bytes, const Atomic& change,
                std::uint64_t& old_value) override;
  Result<std::uint64_t> apply_atomic(Registration& region, std::uint64_t offset_bytes,
                                     const Atomic& change) override;
  std::unique_ptr<Export> export_region(Registration& region) override;
  Result<std::unique_ptr<Import>> import_region(Bytes rkey, std::uint64_t size_bytes,
                                                Access access) override;
  void drop_work() override;
  void close() override;

  // The poll group calls these.
  void on_sent(const ibv_wc& completion, std::uint32_t number);
  void on_received(const ibv_wc& completion, std::uint32_t buffer);
  void on_pair_event(ibv_event_type type);
  /// Reports the failure to the core, after the messages that have arrived by now.
  void fail(Error error);
  [[nodiscard]] bool uses(const void* queue) const;
  [[nodiscard]] std::uint32_t port() const { return id_.get()->port_num; }

  // The worker calls these.
  /// Posts the free receive buffers, and then the chain. The peer can use those buffers only with
  /// the credits that the chain brings, so they alone need no flush.
  void flush();
  /// Takes the next step of failing or closing. Returns false while it waits for the device.
  bool advance_teardown();
  /// Returns the deadline of that wait. Without one, the teardown only needs more polls.
  [[nodiscard]] std::optional<TimePoint> waits_until() const;

 private:
  enum class State : std::uint8_t {
    kConnecting,
    kAccepted,  // iWARP forbids us to send before the peer has.
    kOpen,
    kFailing,  // Delivers what came before the failure.
    kFailed,
    kAuthenticated,  // Waits for the client's second connection.
    kStopping,       // Waits until the pair takes no more shared receives.
    kReturning,      // Waits until the shared buffers that it took are back.
    kDestroyed,      // Waits until none of the pair's completions is left.
    kPausing,        // Waits until it is time to connect again.
    kDrained,
  };

  Posted after_post(Posted outcome);
  void notify_writable();
  void handle_empty_receive(const ibv_wc& completion, std::uint32_t buffer);
  void handle_message(std::uint32_t buffer, std::size_t size_bytes);
  void deliver(const MessageHeader& header, Bytes rest);
  void deliver_immediate(MessageKind kind, Bytes rest);
  bool check_credit();
  void release_credit();
  void on_refused_post(int error);
  void on_bad_completion(ibv_wc_status status);
  void fail_protocol(const char* how);

  void on_cm_event();
  void open();
  void take_second_connection(VerbsIncoming& incoming);
  void reconnect_after(Duration pause);
  void reconnect();
  void disconnect();
  void wait_for_completions(State next);

  VerbsWorker& worker_;
  LinkEvents& events_;
  State state_ = State::kConnecting;
  bool owes_writable_ = false;  // A post has returned kBusy.

  // Only a client has these.
  std::optional<os::IpAddress> peer_;
  std::optional<os::IpAddress> source_;
  unsigned stale_rejects_ = 0;

  std::shared_ptr<CookieRegistry::Receiver> cookie_receiver_;
  std::unique_ptr<VerbsIncoming> second_connection_;  // Kept until the first has drained.
  std::optional<TimePoint> reconnect_at_;

  Error cause_;
  bool cause_is_a_guess_ = false;
  CompletionQueue::Position position_{};
  bool last_wqe_reached_ = false;
  TimePoint stop_deadline_;

  CmId id_;
  EpollRegistration cm_events_{worker_.epoll(), [this] { on_cm_event(); }};
  LinkResources resources_{worker_, *this};
  CmHandshake handshake_{id_, resources_, worker_.options(), events_};
  os::IntrusiveList<VerbsLink>::Entry to_flush_{this};
  os::IntrusiveList<VerbsLink>::Entry in_teardown_{this};
};

}  // namespace farblock::fabric::verbs
