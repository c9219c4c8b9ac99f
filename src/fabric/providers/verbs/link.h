// One reliable connection: a queue pair from its handshake to its drain.
//
// A peer that has yet to prove its key must reach no memory, even with an rkey that it has guessed.
// Where the device obeys a queue pair's access flags, they see to that. On any other device the
// proof runs on an *isolated* queue pair, whose protection domain holds no region. The listener's
// accept brings a Ticket, which becomes valid with the proof. The client then makes a second
// connection with it, and the link goes on there. If the peer takes no tickets, the link stays
// isolated, and the core moves all data in frames.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "fabric/provider.h"
#include "fabric/providers/verbs/cm_id.h"
#include "fabric/providers/verbs/credits.h"
#include "fabric/providers/verbs/device_poll_group.h"
#include "fabric/providers/verbs/queue_pair.h"
#include "fabric/providers/verbs/sender.h"
#include "fabric/providers/verbs/tickets.h"
#include "os/intrusive_list.h"

namespace farblock::fabric::verbs {

class VerbsWorker;

/// Thread: its worker's. link.cpp has its traffic, and link_life.cpp its beginning and its end.
class VerbsLink final : public Link {
 public:
  VerbsLink(VerbsWorker& worker, CmId id, LinkEvents& sink);
  ~VerbsLink() override;

  /// One of these starts it. A failure that is not returned goes to the sink.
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
  std::unique_ptr<Export> export_region(Registration& region) override;
  Result<std::unique_ptr<Import>> import_region(Bytes key, std::uint64_t size_bytes,
                                                Access access) override;
  void drop_work() override;
  void close() override;

  // For the hub.
  void on_sent(const ibv_wc& completion, std::uint32_t number);
  void on_received(const ibv_wc& completion, std::uint32_t buffer);
  void on_pair_event(ibv_event_type type);
  /// Tells the sink, after the messages that have arrived by now.
  void fail(Error error);
  [[nodiscard]] bool uses(const void* queue) const;
  [[nodiscard]] std::uint32_t port() const { return id_.get()->port_num; }

  // For the worker.
  /// Posts the free receive buffers, and then the chain. The peer can use those buffers only with
  /// the credits that the chain brings, so they are no reason for a flush.
  void flush();
  /// Takes the next step of failing or closing, if its time has come; false while it waits for
  /// the device.
  bool wind_down();
  /// Until when wind_down() waits for the device, if it does. Otherwise it waits only for polls.
  [[nodiscard]] std::optional<TimePoint> waits_until() const;

 private:
  enum class State : std::uint8_t {
    kConnecting,
    kAccepted,  // iWARP forbids us to send before the peer has.
    kOpen,
    kFailing,  // Delivers what came before the failure.
    kFailed,
    kProven,     // Until the client's second connection comes.
    kStopping,   // Until the pair takes no more from the shared receive queue.
    kReturning,  // Until the shared buffers that it took are back.
    kDestroyed,  // Until no completion of the pair's is left.
    kPausing,    // Until it is time to connect again.
    kDrained,
  };

  Posted note(Posted outcome);
  void tell_if_writable();
  void take_other(const ibv_wc& completion, std::uint32_t buffer);
  void take_message(std::uint32_t buffer, std::size_t size_bytes);
  void deliver(const MessageHeader& header, Bytes rest);
  void deliver_immediate(MessageKind kind, Bytes rest);
  bool admit();
  void release_credit();
  void on_refused_post(int error);
  void on_bad_completion(ibv_wc_status status);
  void violated(const char* how);

  Result<> dial();
  void take_cm_event();
  Result<> advance(const CmEvent& event);
  Result<> build();
  Result<> ask_to_connect();
  Result<> take_answer(const CmEvent& event);
  Result<> agree_with(const Hello& theirs);
  [[nodiscard]] Hello offer() const;
  [[nodiscard]] bool guarded() const { return sink_.authenticator() != nullptr && !proven_; }
  void open();
  void take_second_connection(VerbsIncoming& incoming);
  void start_over(Duration pause);
  void begin_again();
  void disconnect();
  void wait_for_completions(State next);
  void destroy_pair();
  void leave_hub();

  VerbsWorker& worker_;
  LinkEvents& sink_;
  State state_ = State::kConnecting;
  bool blocked_ = false;  // A post gave kBusy.
  Terms terms_;
  Credits credits_{kMinWindow};

  // Of a client.
  std::optional<os::IpAddress> peer_;
  std::optional<os::IpAddress> source_;
  unsigned stale_rejects_ = 0;

  bool isolated_ = false;
  bool proven_ = false;
  Ticket ticket_;
  std::shared_ptr<Tickets::Receiver> ticket_receiver_;
  std::unique_ptr<VerbsIncoming> second_connection_;  // Until the first has drained.
  std::optional<TimePoint> begin_again_at_;

  Error cause_;
  bool cause_is_a_guess_ = false;
  CompletionQueue::Mark mark_{};
  bool last_receive_taken_ = false;
  TimePoint stop_deadline_;

  CmId id_;
  Watcher watcher_;
  Hub* hub_ = nullptr;
  std::optional<Hub::Seat> seat_;
  std::optional<ReceivePool> own_;
  ReceivePool* receives_ = nullptr;  // Its own, or the shared one.
  std::unique_ptr<Sender> sender_;
  std::optional<QueuePair> pair_;

  os::IntrusiveList<VerbsLink>::Entry to_flush_{this};
  os::IntrusiveList<VerbsLink>::Entry to_wind_down_{this};
};

}  // namespace farblock::fabric::verbs
