// Matches arriving messages to receives, keeps unexpected ones, and fetches large payloads.
#pragma once

#include <array>
#include <optional>

#include "fabric/core/control_frame_queue.h"
#include "fabric/core/progress_timer.h"
#include "fabric/core/slices.h"
#include "fabric/memory/rkey_cache.h"
#include "os/intrusive_list.h"

namespace farblock::fabric::detail {

class ReceiveMatcher {
 public:
  /// A message that has arrived. Its payload is inline, or else the sender offers it.
  struct Arrival {
    [[nodiscard]] auto cost_bytes() const { return payload.size() + wire::kMessageOverheadBytes; }

    ReceiveMatcher* matcher = nullptr;
    std::uint64_t tag = 0;
    std::uint64_t size_bytes = 0;
    Bytes payload;
    std::optional<wire::Offer> offer;
    std::uint32_t offer_id = 0;
    bool accepted = false;
  };

  struct Waiting {
    std::size_t index;
    std::uint64_t number;  ///< Its order of arrival among all of the worker's.
  };

  ReceiveMatcher(ConnectionState& connection, ControlFrameQueue& control_frames, RkeyCache& rkeys)
      : connection_(connection), control_frames_(control_frames), rkeys_(rkeys) {}
  [[nodiscard]] ConnectionState& connection() const { return connection_; }

  Errc receive(bool tagged, std::uint64_t tag, std::uint64_t mask, std::span<const Slice> buffer,
               std::uint64_t context);
  Errc accept(Arrival& arrival, std::span<const Slice> buffer, std::uint64_t context);
  Errc cancel(std::uint64_t context);

  // For SharedReceives.
  std::optional<Waiting> oldest_tagged(std::uint64_t tag, std::uint64_t mask);
  void receive_for_worker(Waiting waiting, std::span<const Slice> buffer, std::uint64_t room_bytes,
                          std::uint64_t context);

  // For a Message that the user keeps. Too many kept bytes pause the peer's active messages.
  /// Expires when the matcher is destroyed.
  [[nodiscard]] std::weak_ptr<void> weak_self() const { return self_; }
  void on_kept(std::size_t cost_bytes, bool is_inline);
  void on_no_longer_kept(std::size_t cost_bytes, bool is_inline);
  /// From now on a pause holds back the peer's writes with an immediate too.
  void pause_immediates_too() { pause_flags_ = wire::kImmediatesToo; }
  void release_offer(std::uint32_t offer_id);

  // These two return false if the frame is malformed.
  bool on_message(const wire::Prefix& prefix, Bytes fields, Bytes payload);
  bool on_pulled(std::uint32_t receive, Bytes payload);
  /// Where the payload of a kPulled belongs. Null unless that is one contiguous range.
  std::byte* payload_destination(std::uint32_t receive, std::size_t payload_bytes);

  /// Starts the fetches that were waiting for an rkey or for the link.
  void resume();
  void deliver() {
    while (!finished_.empty()) complete(*finished_.pop());
  }
  void fail_all(Errc status);
  [[nodiscard]] bool uses_abandoned_memory() const;
  /// Counts the inline messages that wait for a receive or that the user keeps.
  [[nodiscard]] std::size_t unreceived();
  [[nodiscard]] bool fetching() const { return fetching_ != 0; }
  /// Looks only at the oldest fetch, because the others wait behind it.
  [[nodiscard]] Duration stalled_for(TimePoint now) const;

  /// Calls `visit(tagged, arrival)` for each message that has found no receive, until
  /// drop_unexpected(). Those of one kind come oldest first.
  template <typename Visit>
  void for_each_unexpected(Visit visit) {
    for (MatchQueues& queues : queues_) {
      for (std::size_t i = 0; i < queues.unexpected.size(); ++i)
        visit(&queues == &queues_[1], queues.unexpected[i].arrival);
    }
  }
  void drop_unexpected();

 private:
  struct Receive final : PinnedPayload {
    enum class State : std::uint8_t { kPosted, kWaiting, kReading, kPulling, kFinished };

    explicit Receive(ReceiveMatcher& matcher) : owner(matcher) {}
    // Only a one-sided read of the offer uses it, and releases it once.
    void retain() override {}
    void release() override { owner.finish_fetch(*this); }
    [[nodiscard]] std::span<const Slice> slices() const override { return arguments.slices; }
    [[nodiscard]] bool is_fetching() const {
      return state != State::kPosted && state != State::kFinished;
    }

    ReceiveMatcher& owner;
    Arguments arguments;
    Completion completion{};
    std::uint64_t mask = 0;
    std::uint64_t room_bytes = 0;  // Once matched: how much of the message it takes.
    std::uint64_t filled_bytes = 0;
    std::uint64_t offer_offset_bytes = 0;
    std::uint64_t fetch_number = 0;
    CachedRkey* rkey = nullptr;
    ProgressTimer progress;
    std::uint32_t offer_id = 0;
    std::uint32_t index = 0;
    State state = State::kPosted;
    bool in_use = false;
    bool has_slot = false;  // It counts against the endpoint's depth.
  };

  struct Unexpected {
    Arrival arrival;  // Its payload is a copy.
    std::uint64_t number = 0;
  };

  /// Plain and tagged messages each have such a pair. Plain ones match with a mask of zero.
  struct MatchQueues {
    Fifo<Receive*> posted;
    Fifo<Unexpected> unexpected;
  };

  Receive& make_receive(std::span<const Slice> buffer, std::uint64_t room_bytes,
                        std::uint64_t context);
  std::optional<std::size_t> find_unexpected(MatchQueues& queues, std::uint64_t tag,
                                             std::uint64_t mask);
  void match_unexpected(Receive& receive, MatchQueues& queues, std::size_t index);
  Receive* take_posted(MatchQueues& queues, std::uint64_t tag);
  void start_pull(Receive& receive);
  bool on_matchable(MatchQueues& queues, Arrival& arrival);
  void on_active(Bytes header, Arrival& arrival);
  void match(Receive& receive, const Arrival& arrival);
  void return_credit(const Arrival& arrival);
  void free_copy(const Arrival& arrival);
  bool start_fetch(Receive& receive);
  void finish_fetch(Receive& receive);
  void finish(Receive& receive);
  void complete(Receive& receive);
  Receive* pulling(std::uint32_t index, std::size_t payload_bytes);

  ConnectionState& connection_;
  ControlFrameQueue& control_frames_;
  RkeyCache& rkeys_;
  Pool<Receive> pool_;
  std::array<MatchQueues, 2> queues_;  // Plain, and tagged.
  Fifo<Receive*> waiting_;
  Fifo<Receive*> finished_;
  os::IntrusiveList<ReceiveMatcher>::Entry has_tagged_{this};
  std::shared_ptr<void> self_ = std::make_shared<char>();
  std::size_t slots_ = 0;
  std::size_t kept_bytes_ = 0;
  std::size_t kept_inline_ = 0;
  bool peer_paused_ = false;
  std::uint8_t pause_flags_ = 0;
  std::size_t fetching_ = 0;
  std::uint64_t fetches_so_far_ = 0;
  std::uint64_t charged_bytes_ = 0;  // The peer's credit that is in use.
  std::uint64_t owed_bytes_ = 0;     // The part of it that is free but not yet returned.
};

}  // namespace farblock::fabric::detail
