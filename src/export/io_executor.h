// Executes one queue's requests on an exported volume, for any front end: it checks rights and
// ranges, chooses the data's path, applies the sync rule, counts, drains and fences.
//
// Data takes the shortest of three paths. The transport moves it straight to and from a RAM
// volume's memory; or the volume works on the client's memory, which the transport borrows; or it
// passes through a staging buffer. On the last two, a file on tmpfs is read through its mapping.
//
// Before that, a request may wait for the volume's limits, and a change for a snapshot's WriteGate.
#pragma once

#include <bit>
#include <cstring>
#include <optional>
#include <vector>

#include "block/range.h"
#include "export/exported_volume.h"
#include "export/io_context.h"
#include "export/io_request.h"
#include "export/prefetcher.h"
#include "export/queue_gate.h"
#include "export/queue_log.h"
#include "export/staging/borrow_policy.h"
#include "export/stall/queue_watch.h"
#include "os/error.h"
#include "os/memory/bus_guard.h"
#include "os/memory/cache.h"
#include "volume/file/mapped_file.h"

namespace farblock::exports {

/// A front end's queue derives from IoExecutor<itself, its request type>. It hands in requests with
/// allocate(), admit() and execute(), and advance() then works on them as a batch. It provides the
/// functions below. The first three return false if they are to be called again later.
///
///   bool send_data(Request&)      Copies `local` to the client, ahead of the response.
///   bool fetch_data(Request&)     Fills `local` from the client; then it calls on_data_fetched().
///   bool send_response(Request&)  Takes over `buffer`, which it passes to free_buffer() later.
///   bool can_tear_sector(const Request&)  Whether fetch_data() could break off inside a sector.
///   bool borrow(Request&)         Points `segments` at the client's memory, if it can.
///   Errc give_back(Request&)      Ends a borrow(). An error fails the request.
///   void release(Request&)        Frees the front end's part of a request that has ended.
///   void submit(), void wake()    Sends what was posted; has the transport polled soon.
///   bool has_sent_all()           Whether closing now would lose no response.
///   void say_waiting(Duration)    Tells the client that requests are held back, so long.
///   void abort()                  Ends the connection. It calls on_transport_closed() later.
///   void activate()               Has advance() called after each poll, while stays_active().
///   void retire()                 Destroys the queue later. It can touch no memory any more.
///
/// Thread: its context's. It allocates only when it is constructed, to log, and for snapshots.
template <typename Transport, typename Request>
class IoExecutor {
 public:
  /// Takes no more requests, and closes once it has answered those that it has. They no longer wait
  /// for the limits.
  void drain() {
    if (!is_open()) return;
    state_ = State::kDraining;
    limiter_.resume_all();
    activate_once();
    transport().wake();
  }

  /// Fences the queue: drops the requests that the volume does not have yet, and answers none.
  void close() {
    if (!is_open()) return;
    stop(State::kClosing);
    transport().abort();
  }

  /// Returns whether any request made progress, or will in a later call with no further event.
  bool advance() {
    const bool had_deferred = renew_allowance();
    unsigned steps = 0;
    for (; !awaiting_buffer_.empty() && allocate_awaited_buffer(); ++steps) {
      begin_staged(awaiting_buffer_.pop());
    }
    while (!ready_.empty()) {
      if (prefetcher_.is_on() && steps % kStepsPerSubmit == 0) {
        prefetcher_.touch_pages(ready_.front().next_in_list, kStepsPerSubmit);
      }
      Slot& request = ready_.pop();
      prefetch_next(Prefetcher::kBytes);
      if (!step(request)) {
        if (is_open()) ready_.push_front(request);
        break;
      }
      if (++steps % kStepsPerSubmit == 0) {
        if (leaves_rest_for_next_packet(request)) break;
        transport().submit();
      }
      // The disk starts on the first requests while we prepare the others.
      if (std::has_single_bit(steps)) context_.submit_to_volumes();
    }
    if (steps != 0 || !ready_.empty()) transport().submit();
    if (steps != 0) transport().wake();
    if (state_ == State::kDraining && in_flight_ == 0 && transport().has_sent_all()) close();
    return steps != 0 || had_deferred;
  }

  /// Call this after advance(). After false, the executor calls activate() when it has work again.
  bool stays_active(bool front_end_has_work = false) {
    return active_ = front_end_has_work || !ready_.empty() || !deferred_.empty() ||
                     !awaiting_buffer_.empty() || state_ == State::kDraining;
  }

 protected:
  IoExecutor(IoContext& context, QueueGrant grant, std::uint32_t depth,
             std::shared_ptr<StagingQuota> quota)
      : context_(context),
        grant_(std::move(grant)),
        volume_(grant_.view != nullptr ? *grant_.view : *grant_.volume->volume),
        bounds_{0, volume_.info().block_size_bytes, false},
        direct_(grant_.view != nullptr ? volume::DirectAccess{} : volume_.direct_access()),
        stats_(grant_.volume->stats(context.worker_index)),
        staging_{std::move(quota)},
        log_(context.log, grant_),
        slots_(depth),
        watch_(context, *grant_.volume, slots_),
        gate_(grant_.volume->write_gate, grant_.volume->filesystem, context.loop.mailbox(),
              {[this] { return changes_in_flight(); },
               [this](volume::Request& held) { resume_change(static_cast<Slot&>(held)); },
               [this](const volume::Request& held) {
                 on_guard_progress(static_cast<const Slot&>(held));
               }}),
        limiter_(grant_.volume->limiter, context.limit_timer,
                 {[this](volume::Request& held) { resume_limited(static_cast<Slot&>(held)); },
                  [this](const volume::Request& held) {
                    on_still_held(static_cast<const Slot&>(held));
                  }}) {
    if (grant_.writable) allow_writes();
    for (auto slot = slots_.rbegin(); slot != slots_.rend(); ++slot) {
      slot->executor = this;
      slot->on_complete = [](volume::Request& done) {
        static_cast<Slot&>(done).executor->on_volume_done(static_cast<Slot&>(done));
      };
      slot->next_in_list = std::exchange(first_free_, &*slot);
    }
  }

  /// Starts to take requests. `cpu_copies` is false if a device moves the transport's data.
  /// Direct I/O outlives a killed process, so it borrows only if there is a `client_socket`: one
  /// that the client must see close before it takes back the memory of unanswered requests.
  void open(bool can_borrow, bool cpu_copies, int client_socket = -1) {
    state_ = State::kOpen;
    const volume::Info& info = volume_.info();
    if (can_borrow && info.direct_io_may_borrow && client_socket >= 0) {
      kept_socket_ = context_.channel.keep_open(client_socket);
    }
    may_borrow_ = can_borrow && (!info.io_outlives_process || kept_socket_);
    cpu_copies_ = cpu_copies;
    is_stream_ = cpu_copies && !can_borrow;
    update_size();
  }

  /// Call this once the transport uses no request's memory any more, or if it never opened.
  void on_transport_closed() {
    stop(State::kClosed);
    for (Slot& slot : slots_) {
      if (slot.stage == Stage::kFree || slot.stage == Stage::kOnVolume) continue;
      end_change(slot);
      free(slot);
    }
    if (in_flight_ == 0) finish();
  }

  /// For a session that has got the claim. No request that would change the volume may be in
  /// flight.
  void allow_writes() {
    if (grant_.view != nullptr) return;
    bounds_.writable = true;
    gate_.join();
  }

  [[nodiscard]] bool is_open() const { return state_ <= State::kDraining; }
  [[nodiscard]] bool takes_requests() const { return state_ == State::kOpen; }
  [[nodiscard]] std::size_t depth() const { return slots_.size(); }
  [[nodiscard]] std::size_t index_of(const Request& request) const {
    return static_cast<const Slot*>(&request) - slots_.data();
  }

  /// Returns null if the client has exceeded the queue's depth.
  Request* allocate() {
    if (first_free_ == nullptr) return nullptr;
    ++in_flight_;
    return std::exchange(first_free_, first_free_->next_in_list);
  }

  /// Sets `result`: to `decoded` if that is an error, or else by the client's rights and the range.
  void admit(Request& request, Errc decoded) {
    watch_.on_arrival(static_cast<Slot&>(request).trace);
    if (may_change_volume(request)) stats_.begin_change();
    static_cast<Slot&>(request).arrived = sampler_.start();
    request.result = decoded == Errc::kOk ? check_range(request) : decoded;
    if (request.result != Errc::kOutOfRange) [[likely]]
      return;
    update_size();  // The volume may have grown.
    request.result = check_range(request);
  }

  /// Executes an admitted request, or only answers it if its `result` is an error. `inline_data` is
  /// a copy of a write's data, valid during the call. If it cannot be used at once, it is fetched
  /// later, and this returns false.
  bool execute(Request& admitted, Bytes inline_data) {
    Slot& request = static_cast<Slot&>(admitted);
    if (request.result != Errc::kOk) [[unlikely]] {
      end_change(request);
      make_ready(request, Stage::kRespond);
    } else if (limiter_.has_limits() && !limiter_.passes(request)) [[unlikely]] {
      request.stage = Stage::kNew;
      return inline_data.empty();
    } else if (request.operation == block::Op::kWrite && !inline_data.empty()) {
      return write_inline(request, inline_data);
    } else {
      start_or_defer(request);
    }
    return true;
  }

  void on_data_fetched(std::size_t index) {
    if (!is_open()) return;
    Slot& request = slots_[index];
    if (request.buffer != StagingQuota::kNoBuffer) return start_staged_write(request);
    end_change(request);
    make_ready(request, Stage::kRespond);
  }

  void free_buffer(StagingQuota::Handle buffer) { staging_.quota->free(buffer); }

  void log_cause(Request& request, std::string_view why) { log_.cause(request, why); }

  void warn_of_long_wait(Duration waited) const { log_.long_wait(waited); }

  void close_for_violation(std::string_view why) {
    log_.violation(why);
    close();
  }

 private:
  // The client works on the first responses of a batch while we are at the rest. This many of
  // 4 KiB, with their headers, fill one TCP packet of the largest size.
  static constexpr unsigned kStepsPerSubmit = 15;
  // What a queue may start for each advance(). A larger request leaves a debt. During the calls
  // that pay it off, the worker answers that request and serves its other queues.
  static constexpr std::int64_t kAllowanceBytes = std::int64_t{256} * 1024;

  enum class State : std::uint8_t { kOpen, kDraining, kClosing, kClosed };
  enum class Stage : std::uint8_t {
    kFree,
    kNew,
    kSendData,
    kFetchData,
    kFetched,  // A write with its data in a buffer, which `gate_` holds.
    kOnVolume,
    kRespond
  };

  struct Slot : Request {
    IoExecutor* executor = nullptr;
    Slot* next_in_list = nullptr;  // Of the free, ready or waiting slots.
    TimePoint arrived;             // Set only if the request is timed.
    Stage stage = Stage::kFree;
    bool borrows = false;
    bool follows_policy = false;  // `borrow_policy_` counts it.
    GateMarks gate;
    RequestTrace trace;
  };
  using SlotList = os::IntrusiveFifo<Slot, &Slot::next_in_list>;

  Transport& transport() { return static_cast<Transport&>(*this); }
  // Whether the volume's write mark counts the request.
  [[nodiscard]] bool may_change_volume(const Request& request) const {
    return block::changes_volume(request.operation) && bounds_.writable;
  }
  [[nodiscard]] Errc check_range(const Request& request) const {
    return block::check_range(request.operation, request.offset_bytes, request.length_bytes,
                              bounds_, BuddyAllocator::kMaxBlockBytes);
  }

  // On a byte stream, a packet that is nearly empty costs half as much as a full one. So if reads
  // up to `last` have filled one and only a few remain, those wait for one poll to bring more.
  [[nodiscard]] bool leaves_rest_for_next_packet(const Slot& last) const {
    return is_stream_ && last.stage == Stage::kFree && last.operation == block::Op::kRead &&
           in_flight_ < kStepsPerSubmit;
  }

  void update_size() {
    if (grant_.view != nullptr) {
      bounds_.size_bytes = volume_.size_bytes();
      return;
    }
    const ExportedVolume::SizeSnapshot& size = grant_.volume->size();
    bounds_.size_bytes = size.size_bytes;
    ram_ = size.memory.get();
    if (direct_.mapped_file != nullptr) {
      prefetcher_.volume_bytes = direct_.mapped_file->bytes();
    } else if (ram_ != nullptr && cpu_copies_) {
      prefetcher_.volume_bytes = {direct_.memory.data(), size.size_bytes};
    }
  }

  void stop(State state) {
    state_ = state;
    ready_ = deferred_ = awaiting_buffer_ = {};
    staging_.stop_waiting();
    limiter_.drop_held();
    gate_.drop_held();
  }

  void finish() {
    if (kept_socket_) context_.channel.let_close(*std::exchange(kept_socket_, std::nullopt));
    transport().retire();
  }

  void activate_once() {
    if (!std::exchange(active_, true)) transport().activate();
  }

  // The queue must be open.
  void make_ready(Slot& request, Stage stage) {
    request.stage = stage;
    ready_.push(request);
    activate_once();
  }

  [[gnu::always_inline]] void start_or_defer(Slot& request) {
    if (allowance_bytes_ <= 0) [[unlikely]] {
      request.stage = Stage::kNew;
      deferred_.push(request);
      return activate_once();
    }
    const bool first = ready_.empty();
    charge_and_start(request);
    if (first) prefetch_next(Prefetcher::kBytes);
  }

  void charge_and_start(Slot& request) {
    if (block::moves_data(request.operation)) {
      allowance_bytes_ -= static_cast<std::int64_t>(request.length_bytes);
    }
    make_ready(request, Stage::kNew);
  }

  // Starts the deferred requests that the new allowance covers. Returns whether any was deferred.
  bool renew_allowance() {
    if (deferred_.empty()) [[likely]] {
      allowance_bytes_ = kAllowanceBytes;
      return false;
    }
    allowance_bytes_ += kAllowanceBytes;
    while (allowance_bytes_ > 0 && !deferred_.empty()) charge_and_start(deferred_.pop());
    return true;
  }

  void prefetch_next(std::size_t max_bytes) const {
    if (!prefetcher_.is_on() || ready_.empty() || ready_.front().stage != Stage::kNew) return;
    prefetcher_.load_start(ready_.front(), max_bytes);
  }

  void resume_limited(Slot& request) {
    start_or_defer(request);
    context_.loop.wake(context_.poller);
  }

  // A client's timeout must still end a request that hangs in the storage.
  void on_still_held(const Slot& oldest) {
    if (watch_.is_stalled()) return;
    transport().say_waiting(oldest.trace.in_flight.observe(os::now()).value_or(Duration::zero()));
  }

  // A change that waits for a snapshot is stalled only if the snapshot is.
  void on_guard_progress(const Slot& oldest) {
    const TimePoint now = os::now();
    for (Slot& slot : slots_) {
      RequestTrace& trace = slot.trace;
      if (trace.place != RequestTrace::Place::kWriteGate) continue;
      if (trace.in_place.observe(now)) trace.in_place.start();
    }
    on_still_held(oldest);
  }

  // If it returns false, the gate holds the request, whose stage is kNew or kFetched.
  [[gnu::noinline]] bool passes_gate(Slot& request) {
    if (gate_.passes(request, request.gate)) return true;
    request.trace.enter(RequestTrace::Place::kWriteGate, request);
    return false;
  }

  void resume_change(Slot& request) {
    request.trace.in_place.stop();
    request.stage == Stage::kNew ? make_ready(request, Stage::kNew) : start_staged_write(request);
    context_.loop.wake(context_.poller);
  }

  // Call it once the request cannot change the volume.
  void end_change(Slot& request) {
    if (request.gate.met_guard) [[unlikely]]
      gate_.end_change(request, request.gate);
  }

  std::vector<const volume::Request*> changes_in_flight() {
    std::vector<const volume::Request*> changes;
    for (Slot& slot : slots_) {
      const bool into_ram =
          slot.stage == Stage::kFetchData && slot.buffer == StagingQuota::kNoBuffer;
      if (!into_ram && !(slot.stage == Stage::kOnVolume && may_change_volume(slot))) continue;
      slot.gate.met_guard = true;
      changes.push_back(&slot);
    }
    return changes;
  }

  bool write_inline(Slot& request, Bytes data) {
    if (data.size() != request.length_bytes) {
      request.result = Errc::kInvalidArgument;
      make_ready(request, Stage::kRespond);
    } else if (ram_ != nullptr && !gate_.is_guarded()) {
      os::copy_to_cold(direct_.memory.data() + request.offset_bytes, data);
      make_ready(request, Stage::kRespond);
    } else if (awaiting_buffer_.empty() && allocate_buffer(request)) {
      std::memcpy(request.only_segment.iov_base, data.data(), data.size());
      start_staged_write(request);
    } else {
      make_ready(request, Stage::kNew);
      return false;
    }
    return true;
  }

  // Takes a ready request as far as it can go. Returns false if the transport has no room.
  bool step(Slot& request) {
    if (request.stage == Stage::kNew && !choose_path(request)) return true;
    if (request.stage == Stage::kFetchData) return transport().fetch_data(request);
    if (request.stage == Stage::kSendData) {
      if (!transport().send_data(request)) return false;
      prefetch_next(Prefetcher::kBytesAfterCopy);
    }
    if (!transport().send_response(request)) return false;
    request.buffer = StagingQuota::kNoBuffer;
    count(request);
    free(request);
    return true;
  }

  // Returns true if the request's next stage can run at once.
  bool choose_path(Slot& request) {
    const bool reads = request.operation == block::Op::kRead;
    if (!reads && gate_.is_guarded() && request.operation != block::Op::kFlush) [[unlikely]] {
      if (!passes_gate(request)) return false;
    }
    if (!block::moves_data(request.operation) || request.length_bytes == 0) {
      if (request.operation == block::Op::kFlush) request.offset_bytes = request.length_bytes = 0;
      request.segments = {};
      start_on_volume(request);
    } else if (ram_ != nullptr && (reads || !transport().can_tear_sector(request))) {
      request.local = ram_;
      request.local_offset_bytes = request.offset_bytes;
      request.stage = reads ? Stage::kSendData : Stage::kFetchData;
      return true;
    } else if (may_borrow_ && try_to_borrow(request)) {
      return begin_borrowed(request);
    } else if (awaiting_buffer_.empty() && allocate_buffer(request)) {
      if (read_mapped(request)) {
        request.stage = Stage::kSendData;
        return true;
      }
      begin_staged(request);
    } else {
      awaiting_buffer_.push(request);
      context_.reserves.wait(staging_, awaiting_buffer_.front().length_bytes);
    }
    return false;
  }

  bool try_to_borrow(Slot& request) {
    return kept_socket_ ? borrow_for_direct_io(request) : transport().borrow(request);
  }

  [[gnu::noinline]] bool borrow_for_direct_io(Slot& request) {
    request.follows_policy = request.length_bytes > BorrowPolicy::kAlwaysBorrowedBytes;
    if (request.follows_policy && !borrow_policy_.begin(os::now())) return false;
    if (!transport().borrow(request)) return false;
    if (volume::is_aligned(request, volume_.info())) return true;
    // Staging is faster than the volume's own copy of segments that direct I/O cannot take.
    static_cast<void>(transport().give_back(request));
    return false;
  }

  // Returns as choose_path() does.
  bool begin_borrowed(Slot& request) {
    if (read_mapped(request)) {
      if (os::any_damage()) check_pages(request);
    } else if (request.operation == block::Op::kRead || check_pages(request)) {
      // Unchecked, the kernel would write up to a missing page, which can be inside a sector.
      request.borrows = true;
      start_on_volume(request);
      return false;
    }
    give_back(request);
    request.stage = Stage::kRespond;
    prefetch_next(Prefetcher::kBytesAfterCopy);
    return true;
  }

  // Fails the request and returns false if a page of the borrowed memory is missing.
  bool check_pages(Slot& request) {
    for (const iovec& segment : request.segments) {
      const Bytes memory(static_cast<const std::byte*>(segment.iov_base), segment.iov_len);
      if (os::pages_present(memory, request.operation == block::Op::kRead)) continue;
      log_cause(request, fmt::format("a page of the client's memory is missing: {}",
                                     os::why_missing(memory.data())));
      request.result = Errc::kIo;
      return false;
    }
    return true;
  }

  void give_back(Slot& request) {
    const Errc status = transport().give_back(request);
    if (request.result == Errc::kOk) request.result = status;
  }

  bool read_mapped(Slot& request) {
    return direct_.mapped_file != nullptr && request.operation == block::Op::kRead &&
           direct_.mapped_file->read(request.offset_bytes, request.length_bytes, request.segments);
  }

  bool allocate_buffer(Slot& request) {
    const StagingQuota::Buffer buffer = staging_.quota->allocate(request.length_bytes);
    if (buffer.handle == StagingQuota::kNoBuffer) return false;
    context_.reserves.on_allocated();
    request.buffer = buffer.handle;
    request.local = buffer.pool->registration.get();
    request.local_offset_bytes = buffer.offset_bytes;
    request.only_segment = {&buffer.pool->allocator.memory()[buffer.offset_bytes],
                            request.length_bytes};
    request.segments = {&request.only_segment, 1};
    return true;
  }

  bool allocate_awaited_buffer() {
    Slot& first = awaiting_buffer_.front();
    if (!allocate_buffer(first)) {
      context_.reserves.wait(staging_, first.length_bytes);
      return false;
    }
    staging_.stop_waiting();
    return true;
  }

  void drop_buffer(Slot& request) {
    if (request.buffer == StagingQuota::kNoBuffer) return;
    free_buffer(std::exchange(request.buffer, StagingQuota::kNoBuffer));
  }

  void begin_staged(Slot& request) {
    if (request.operation == block::Op::kRead) return start_on_volume(request);
    make_ready(request, Stage::kFetchData);
  }

  // It meets the gate again, so that no snapshot has to wait for a client's data.
  void start_staged_write(Slot& request) {
    if (gate_.is_guarded()) [[unlikely]] {
      request.stage = Stage::kFetched;
      if (!passes_gate(request)) return;
    }
    start_on_volume(request);
  }

  void start_on_volume(Slot& request) {
    request.stage = Stage::kOnVolume;
    request.trace.enter(RequestTrace::Place::kStorage, request);
    request.force_unit_access &= block::changes_volume(request.operation);
    request.failed_syncs = grant_.volume->failed_syncs();
    context_.start_on_volume(volume_, request);
  }

  void on_volume_done(Slot& request) {
    request.trace.in_place.stop();
    request.cause_logged = request.result != Errc::kOk;  // The volume has logged it.
    if (std::exchange(request.borrows, false)) {
      if (request.result != Errc::kOk) check_pages(request);
      give_back(request);
      transport().wake();
    }
    if (request.operation == block::Op::kFlush || request.force_unit_access) {
      check_sync_result(request);
    }
    // Another target has taken the volume over. The client must replay the request, not fail it.
    if (request.result == Errc::kDisconnected && volume_.cluster_lock() != nullptr) close();
    end_change(request);
    if (request.result == Errc::kNoSpace) [[unlikely]] {
      if (is_open() && waits_for_space(request)) return;
    }
    // Unless the volume has filled it, a buffer holds the data of its last user.
    const bool sends_data = request.buffer != StagingQuota::kNoBuffer &&
                            request.operation == block::Op::kRead && request.result == Errc::kOk;
    if (!sends_data) drop_buffer(request);
    if (is_open()) return make_ready(request, sends_data ? Stage::kSendData : Stage::kRespond);
    free(request);
    if (state_ == State::kClosed && in_flight_ == 0) finish();
  }

  // Returns true if the request is repeated when snapshots have given their space back.
  [[gnu::noinline]] bool waits_for_space(Slot& request) {
    // A failed sync may have dropped the data, so a second one would succeed and prove nothing.
    if (request.operation == block::Op::kFlush) gate_.recall_space();
    if (!may_change_volume(request) || !gate_.holds_for_space(request, request.gate)) return false;
    request.result = Errc::kOk;
    request.cause_logged = false;
    request.stage = request.buffer != StagingQuota::kNoBuffer ? Stage::kFetched : Stage::kNew;
    if (request.stage == Stage::kNew) leave_policy(request);
    request.trace.enter(RequestTrace::Place::kStorage, request);
    return true;
  }

  void check_sync_result(Slot& request) {
    const std::uint64_t before = std::exchange(request.failed_syncs, grant_.volume->failed_syncs());
    // Another request's sync may have failed and dropped the data, so that this one had no error.
    if (request.force_unit_access && request.result == Errc::kOk &&
        request.failed_syncs != before) {
      request.result = Errc::kIo;
    }
    if (request.result != Errc::kOk) context_.on_sync_failed(grant_.volume->id);
  }

  void count(const Slot& request) {
    block::LatencySampler::finish(request.arrived, stats_);
    if (request.result != Errc::kOk) [[unlikely]] {
      stats_.failed(request.result);
      return log_.failure(request, describe(request.result));
    }
    stats_.succeeded(request.operation, request.length_bytes);
  }

  void leave_policy(Slot& request) {
    if (request.follows_policy) [[unlikely]] {
      request.follows_policy = false;
      borrow_policy_.end(request.length_bytes, os::now());
    }
  }

  void free(Slot& request) {
    if (may_change_volume(request)) stats_.end_change();
    request.trace.in_flight.stop();
    leave_policy(request);
    drop_buffer(request);
    transport().release(request);
    request.cause_logged = false;
    request.stage = Stage::kFree;
    request.next_in_list = std::exchange(first_free_, &request);
    --in_flight_;
  }

  IoContext& context_;
  const QueueGrant grant_;
  volume::Volume& volume_;  // The grant's view, if it has one.
  block::Bounds bounds_;
  const volume::DirectAccess direct_;
  const MemoryRegistration* ram_ = nullptr;  // Null unless the transport can reach a RAM volume.
  Prefetcher prefetcher_;
  block::IoStats& stats_;
  block::LatencySampler sampler_;
  StagingReserves::Client staging_;

  State state_ = State::kClosed;
  bool active_ = false;
  bool may_borrow_ = false;
  bool cpu_copies_ = false;
  bool is_stream_ = false;
  std::optional<unsigned> kept_socket_;  // From IoChannel::keep_open().
  QueueLog log_;

  std::vector<Slot> slots_;
  Slot* first_free_ = nullptr;
  std::size_t in_flight_ = 0;
  std::int64_t allowance_bytes_ = kAllowanceBytes;
  SlotList deferred_;  // New requests that wait for the allowance.
  SlotList ready_;
  SlotList awaiting_buffer_;
  BorrowPolicy borrow_policy_;
  QueueWatch watch_;
  QueueGate gate_;
  QueueLimiter limiter_;
};

}  // namespace farblock::exports
