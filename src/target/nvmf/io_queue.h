// Executes the NVM commands of one I/O queue, on either transport.
#pragma once

#include <bit>
#include <cstring>
#include <vector>

#include "export/io_executor.h"
#include "export/queue_flushes.h"
#include "protocol/nvme/nvm_command.h"
#include "protocol/nvme/status_text.h"
#include "target/nvmf/connection.h"
#include "target/nvmf/control/swap_guard.h"
#include "target/nvmf/server.h"

namespace farblock::target::nvmf {

static_assert(nvme::kMaxTransferBytes <= exports::BuddyAllocator::kMaxBlockBytes);

struct Request : exports::IoRequest {
  Le16 id = 0;
  /// If the command is invalid or its transfer has failed. Otherwise `result` gives the status.
  nvme::Status status = nvme::Status::kSuccess;
  nvme::Sgl sgl;
  std::uint8_t ranges_left = 0;  ///< Of a Dataset Management command, after this one.
  /// Those ranges, or a write's in-capsule data that had to wait for a staging buffer.
  std::vector<std::byte> kept;
  std::uint64_t flush_number = 0;  ///< From QueueFlushes.

  /// The data on this side. Valid while the transport is asked to move it.
  [[nodiscard]] std::span<std::byte> data() const {
    return local->memory.subspan(local_offset_bytes, length_bytes);
  }
};

/// `Link` is the transport's Connection. It provides these, as IoExecutor describes them:
///
///   bool send_data(Request&)    It cannot fail the request. send_completion() follows.
///   bool fetch_data(Request&)   Later, it calls on_data_fetched() or fail_transfer().
///   bool can_tear_sector(const Request&), void submit(), void wake(), bool has_sent_all()
///   bool has_room()             Whether a completion fits. send_data() leaves that room.
///   void send_completion(Request&, const nvme::Completion&)   Takes over the request's `buffer`.
///   static constexpr bool kCpuCopies
///
/// Thread: its connection's. Reads and writes allocate only while they have to wait.
template <typename Link>
class IoQueue final : public IoPath, private exports::IoExecutor<IoQueue<Link>, Request> {
  using Executor = exports::IoExecutor<IoQueue<Link>, Request>;

 public:
  IoQueue(Link& link, const IoGrant& grant, std::shared_ptr<exports::StagingQuota> staging)
      : Executor(link.server().context, grant.queue, grant.entries, std::move(staging)),
        link_(link),
        loop_(link.server().context.loop),
        flushes_(link.server().context, grant.queue),
        block_shift_(std::countr_zero(grant.queue.volume->volume->info().block_size_bytes)),
        standby_(grant.access == WriteAccess::kStandby),
        guard_(grant.guard) {
    this->open(false, Link::kCpuCopies);
  }

  /// `data` is what the command's SGL selects of its capsule, and is valid during the call. If the
  /// transport has found a fault in the command, it passes that as `status`.
  void start(const nvme::Command& command, Bytes data,
             nvme::Status status = nvme::Status::kSuccess) {
    if (!this->takes_requests()) return;
    if (guard_ && !passes_guard()) [[unlikely]]
      status = nvme::error(NVME_SC_INVALID_NS);
    if (standby_ && command.opcode != nvme_cmd_read && status == nvme::Status::kSuccess)
        [[unlikely]] {
      return wait_for_access(command, data);
    }
    Request* const request = this->allocate();
    if (request == nullptr) return close_for_overrun();
    const nvme::BlockOperation decoded = nvme::decode(command, data, block_shift_);
    request->id = command.id;
    request->status = status == nvme::Status::kSuccess ? decoded.status : status;
    request->sgl = command.sgl;
    request->operation = decoded.operation;
    request->force_unit_access = decoded.force_unit_access;
    request->unmap = decoded.unmap;
    request->offset_bytes = decoded.offset_bytes;
    request->length_bytes = decoded.length_bytes;
    this->admit(*request,
                request->status == nvme::Status::kSuccess ? Errc::kOk : Errc::kInvalidArgument);
    if (request->status != nvme::Status::kSuccess) [[unlikely]]
      explain_status(*request);
    if (decoded.operation == block::Op::kDiscard) [[unlikely]] {
      keep_other_ranges(*request, command, data);
    } else if (decoded.operation == block::Op::kFlush) [[unlikely]] {
      request->flush_number = flushes_.begin_flush(*request);
    }
    if (!this->execute(*request, data)) request->kept.assign(data.begin(), data.end());
  }

  void on_data_fetched(Request& request) { Executor::on_data_fetched(this->index_of(request)); }

  /// In place of on_data_fetched(), such as after a wrong digest.
  void fail_transfer(Request& request, nvme::Status status) {
    if (!this->is_open()) return;
    request.status = status;
    request.result = Errc::kIo;
    explain_status(request);
    this->execute(request, {});
  }

  using Executor::depth;
  using Executor::free_buffer;
  using Executor::index_of;

 private:
  friend Executor;

  struct WaitingCommand {
    nvme::Command command;
    std::vector<std::byte> data;
  };

  void on_command(const nvme::Command& command, Bytes data) override { start(command, data); }
  bool advance() override {
    if (!standby_ && !waiting_.empty()) [[unlikely]]
      start_waiting();
    return Executor::advance() || (!standby_ && !waiting_.empty());
  }
  bool stays_active() override { return Executor::stays_active(!standby_ && !waiting_.empty()); }
  void drain() override { Executor::drain(); }
  void close() override { Executor::close(); }
  void on_transport_closed() override { Executor::on_transport_closed(); }

  void set_write_access(WriteAccess access) override {
    if (!std::exchange(standby_, false)) return;
    if (access == WriteAccess::kGranted) this->allow_writes();
    start_waiting();
    link_.wake();
  }

  [[gnu::noinline]] void explain_status(Request& request) {
    this->log_cause(request, nvme::explain(request.status));
  }

  [[gnu::noinline]] bool passes_guard() {
    if (!guard_->allows_io()) return false;
    guard_.reset();
    return true;
  }

  [[gnu::noinline]] void close_for_overrun() {
    link_.close_for_violation("it has more commands in flight than its queue holds");
  }

  [[gnu::noinline]] void wait_for_access(const nvme::Command& command, Bytes data) {
    if (waiting_.size() == depth()) return close_for_overrun();
    waiting_.push_back({command, {data.begin(), data.end()}});
    if (waiting_.size() > 1) return;
    link_.server().tell_control(
        [id = link_.id()](Control& control) { control.on_write_wanted(id); });
  }

  [[gnu::noinline]] void start_waiting() {
    for (const WaitingCommand& each : std::exchange(waiting_, {})) start(each.command, each.data);
  }

  static void keep_other_ranges(Request& request, const nvme::Command& command, Bytes list) {
    if (request.result != Errc::kOk || (command.cdw11 & NVME_DSMGMT_AD) == 0) return;
    request.ranges_left = nvme::range_count(command) - 1;
    if (request.ranges_left != 0) request.kept.assign(list.begin(), list.end());
  }

  // The ranges of one command are discarded one after the other, each as a request of its own.
  [[gnu::noinline]] void go_on_with_next_range(Request& request) {
    waiting_.push_back({{.opcode = nvme_cmd_dsm,
                         .id = request.id,
                         .nsid = nvme::kNamespaceId,
                         .sgl = request.sgl,  // Its key may have to be invalidated.
                         .cdw10 = request.ranges_left - 1U,
                         .cdw11 = NVME_DSMGMT_AD},
                        std::move(request.kept)});
  }

  // The transport's functions, as IoExecutor describes them.
  bool send_data(Request& request) {
    // The completion must follow at once, or the executor would ask for the data again.
    return link_.has_room() && link_.send_data(request);
  }
  bool fetch_data(Request& request) {
    if (request.kept.empty()) return link_.fetch_data(request);
    std::memcpy(request.data().data(), request.kept.data(), request.length_bytes);
    on_data_fetched(request);
    return true;
  }
  bool send_response(Request& request) {
    if (block::changes_volume(request.operation)) flushes_.end_write(request);
    if (request.ranges_left != 0 && request.result == Errc::kOk) [[unlikely]] {
      go_on_with_next_range(request);
      return true;
    }
    const bool follows_data = request.operation == block::Op::kRead && request.result == Errc::kOk;
    if (!follows_data && !link_.has_room()) return false;
    if (request.operation == block::Op::kFlush) [[unlikely]] {
      flushes_.end_flush(request, request.flush_number);
    }
    const nvme::Status status = request.status != nvme::Status::kSuccess
                                    ? request.status
                                    : nvme::status_of(request.result, request.operation);
    link_.send_completion(request, link_.completion_for(request.id, status));
    loop_.count_requests(1);
    return true;
  }
  [[nodiscard]] bool can_tear_sector(const Request& request) const {
    return link_.can_tear_sector(request);
  }
  static bool borrow(Request& /*request*/) { return false; }
  static Errc give_back(Request& /*request*/) { return Errc::kOk; }
  static void release(Request& request) {
    request.ranges_left = 0;
    if (!request.kept.empty()) [[unlikely]]
      request.kept = std::vector<std::byte>();
  }
  void submit() { link_.submit(); }
  void wake() { link_.wake(); }
  [[nodiscard]] bool has_sent_all() const { return link_.has_sent_all(); }
  // NVMe has no way to extend a command's time, which on Linux is 30 s by default.
  void say_waiting(Duration waited) {
    constexpr Duration kWarnAfter = std::chrono::seconds(25);
    if (waited < kWarnAfter || std::exchange(warned_of_limits_, true)) return;
    this->warn_of_long_wait(waited);
  }
  void abort() { link_.end_transport(); }
  void activate() { link_.server().activate(*this); }
  void retire() { link_.server().retire(link_.id()); }

  Link& link_;
  os::Loop& loop_;
  exports::QueueFlushes flushes_;
  const unsigned block_shift_;
  bool standby_;
  bool warned_of_limits_ = false;
  std::shared_ptr<SwapGuard> guard_;
  std::vector<WaitingCommand> waiting_;  // For write access, or with further ranges.
};

}  // namespace farblock::target::nvmf
