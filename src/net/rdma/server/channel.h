// An accepted connection behind net/rdma/api.h: its resources, and its states until it has closed.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "net/rdma/api.h"
#include "net/rdma/event_loop.h"
#include "net/rdma/queues/queue_pair.h"
#include "net/rdma/server/pooled_receives.h"

namespace farblock::net::rdma {

class ServerChannel;

/// What the channels of one worker share.
struct ChannelContext {
  ChannelContext(const DeviceSet& device_set, std::uint32_t max_message_bytes)
      : devices(device_set), message_bytes(max_message_bytes), loop(device_set) {}

  const DeviceSet& devices;
  const std::uint32_t message_bytes;
  EventLoop<ServerChannel, PooledReceives> loop;
  std::vector<api::Event> events;               // Of the present poll.
  os::IntrusiveList<ServerChannel> to_recycle;  // Those that have released buffers of their own.
  // Every chain is built here, so a short one stays in the cache.
  std::vector<ibv_send_wr> chain;
  std::vector<ibv_sge> ranges;
};

class ServerChannel final : public api::Channel {
 public:
  ServerChannel(ChannelContext& context, CmId id, unsigned read_depth, api::Owner& owner)
      : context_(context), owner_(owner), read_depth_(read_depth), id_(std::move(id)) {}

  Result<api::Accepted> accept(const api::AcceptOptions& options) override;
  void reject(Bytes private_data) override { id_.reject(private_data); }
  void post(std::span<const api::Work> chain, std::uint32_t first_number) override;
  void close(bool let_finish) override;
  [[nodiscard]] Error failure() const override { return failure_; }
  [[nodiscard]] std::string describe() const override { return pair_ ? pair_->describe() : ""; }

  // DevicePollGroup and EventLoop describe these.
  void on_sent(const ibv_wc& completion, std::uint32_t number);
  void on_received(const ibv_wc& completion, std::uint32_t buffer);
  void on_pair_event(ibv_event_type type);
  void fail(Error error);
  [[nodiscard]] bool uses(const void* queue) const;
  [[nodiscard]] std::uint32_t port() const { return id_.get()->port_num; }
  bool advance_teardown();
  [[nodiscard]] std::optional<TimePoint> waits_until() const;

  /// Posts the released buffers, if the channel has its own.
  void recycle();

 private:
  enum class State : std::uint8_t {
    kOpen,
    kFailing,    // Waits for the completions that may tell the cause.
    kFailed,     // Waits for close().
    kFinishing,  // Waits for the signalled work.
    kStopping,   // Waits until the pair takes no more shared receives.
    kReturning,  // Waits until the shared buffers that it took are back.
    kDestroyed,  // Waits until none of the pair's completions is left.
    kClosed,
  };

  Result<> create_pair(const ProtectionDomain& pd, const api::AcceptOptions& options);
  void on_cm_event();
  void on_bad_receive(const ibv_wc& completion);
  void on_bad_completion(ibv_wc_status status);
  void fail_with_guess(Error error);
  void disconnect();
  void destroy_pair();
  void wait_for_completions(State next);

  ChannelContext& context_;
  api::Owner& owner_;
  const unsigned read_depth_;
  State state_ = State::kOpen;
  std::uint32_t signalled_ = 0;  // Work requests whose completions are still to come.
  std::array<ibv_wr_opcode, 4> opcodes_{IBV_WR_SEND, IBV_WR_SEND, IBV_WR_RDMA_WRITE,
                                        IBV_WR_RDMA_READ};  // By Work::Kind.

  Error failure_;
  bool failure_is_a_guess_ = false;
  bool last_wqe_reached_ = false;
  CompletionQueue::Position position_{};
  TimePoint deadline_;

  CmId id_;
  EpollRegistration cm_events_{context_.loop.epoll(), [this] { on_cm_event(); }};
  DevicePollGroup<ServerChannel, PooledReceives>* group_ = nullptr;
  std::optional<CqReservation> reservation_;
  std::optional<ProtectionDomain> own_pd_;  // If it is isolated.
  PinnedBuffer buffer_;
  PooledReceives* shared_ = nullptr;
  std::uint32_t shared_receives_ = 0;
  std::optional<ReceivePool> own_receives_;
  ReceivePool* receives_ = nullptr;  // Its own, or the shared ones.
  std::optional<QueuePair> pair_;
  os::IntrusiveList<ServerChannel>::Entry to_recycle_{this};
  os::IntrusiveList<ServerChannel>::Entry in_teardown_{this};
};

}  // namespace farblock::net::rdma
