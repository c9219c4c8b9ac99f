// IoExecutors on workers that the test drives, with a client and a storage that it controls.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <deque>
#include <future>
#include <vector>

#include "export/io_executor.h"
#include "os/fd.h"
#include "os/text/units.h"
#include "support/testing.h"
#include "volume/layers/layer.h"
#include "volume/spec.h"

namespace farblock::exports::rig {

using block::Op;
using test::must;

inline constexpr std::uint64_t kVolumeBytes = 8 * kMiB;
inline constexpr std::size_t kBlock = 4096;

inline Result<std::unique_ptr<MemoryRegistration>> unregistered(std::span<std::byte> memory,
                                                                volume::Volume* /*volume*/) {
  auto plain = std::make_unique<MemoryRegistration>();
  plain->memory = memory;
  return plain;
}

inline std::shared_ptr<volume::Volume> ram_volume(std::uint64_t size_bytes = kVolumeBytes) {
  return must(volume::open({.size_bytes = size_bytes}));
}

/// RAM that can hang or be full. Unless `direct`, all I/O goes through execute().
class Storage final : public volume::Layer {
 public:
  explicit Storage(bool direct) : Layer(ram_volume()), direct_(direct) {}

  volume::DirectAccess direct_access() override {
    return direct_ ? lower().direct_access() : volume::DirectAccess{};
  }
  [[nodiscard]] int regular_file() const override { return file_.get(); }
  [[nodiscard]] std::string storage_name() const override { return "/srv/v.img"; }
  void execute(volume::Request& request) override {
    if (hangs) return hanging.push_back(&request);
    if (full_for == 0) return Layer::execute(request);
    --full_for;
    request.channel->complete(request, Errc::kNoSpace);
  }

  void resume() {
    hangs = false;
    for (volume::Request* request : std::exchange(hanging, {})) execute(*request);
  }
  std::span<std::byte> bytes() { return lower().direct_access().memory; }

  bool hangs = false;
  int full_for = 0;  ///< So many requests fail.
  std::vector<volume::Request*> hanging;

 private:
  const bool direct_;
  const os::Fd file_{memfd_create("storage", MFD_CLOEXEC)};  // Only gives it a filesystem.
};

class Queue;

class Worker final : private os::Poller {
 public:
  /// Runs until nothing is left to do.
  void settle() {
    while (poll()) continue;
  }

  LogCallback log;
  std::unique_ptr<os::Loop> loop = must(os::Loop::create());
  std::unique_ptr<volume::IoChannel> channel = must(volume::IoChannel::create());
  StagingPool staging = must(StagingPool::create(BuddyAllocator::create(16 * kMiB), unregistered));
  StagingReserves reserves{staging, unregistered, log, [] {}};
  LimitTimer limit_timer;
  IoContext context{0, log, *loop, *this, *channel, staging, reserves, limit_timer, nullptr};
  std::vector<Queue*> active;

 private:
  bool poll() override;
};

struct Request : IoRequest {
  std::vector<std::byte> data;  ///< The client's memory.
};

class Queue final : public IoExecutor<Queue, Request> {
 public:
  static constexpr std::byte kWritten{0x5a};

  Queue(Worker& worker, const QueueGrant& grant, bool lends_memory)
      : IoExecutor(worker.context, grant, 64, std::make_shared<StagingQuota>(worker.staging)),
        worker_(worker) {
    open(lends_memory, true);
  }

  /// For one block. A write fills it with kWritten.
  void start(Op operation, std::uint64_t offset_bytes, bool is_inline = false) {
    Request& request = *allocate();
    request.operation = operation;
    request.offset_bytes = offset_bytes;
    request.length_bytes = kBlock;
    request.data.assign(kBlock, kWritten);
    admit(request, Errc::kOk);
    execute(request, is_inline ? Bytes(request.data) : Bytes());
    worker_.settle();
  }

  void resume_client() {
    client_is_stopped = false;
    for (Request* request : std::exchange(fetching_, {})) fetch_data(*request);
    worker_.settle();
  }

  bool client_is_stopped = false;  ///< It sends no data.
  std::size_t fetches = 0;
  int wait_notices = 0;
  std::vector<Errc> results;
  std::vector<std::byte> last_read;
  bool retired = false;

 private:
  friend IoExecutor;

  static std::span<std::byte> local_data(const Request& request) {
    return request.local->memory.subspan(request.local_offset_bytes, kBlock);
  }
  static bool send_data(Request& request) {
    std::ranges::copy(local_data(request), request.data.begin());
    return true;
  }
  bool fetch_data(Request& request) {
    ++fetches;
    if (client_is_stopped) {
      fetching_.push_back(&request);
      return true;
    }
    std::ranges::copy(request.data, local_data(request).begin());
    on_data_fetched(index_of(request));
    return true;
  }
  bool send_response(Request& request) {
    if (request.buffer != StagingQuota::kNoBuffer) free_buffer(request.buffer);
    if (request.operation == Op::kRead) last_read = request.data;
    results.push_back(request.result);
    return true;
  }
  static bool can_tear_sector(const Request& /*request*/) { return false; }
  static bool borrow(Request& request) {
    request.only_segment = {request.data.data(), kBlock};
    request.segments = {&request.only_segment, 1};
    return true;
  }
  static Errc give_back(Request& /*request*/) { return Errc::kOk; }
  static void release(Request& /*request*/) {}
  static void submit() {}
  static void wake() {}
  static bool has_sent_all() { return true; }
  void say_waiting(Duration /*waited*/) { ++wait_notices; }
  void abort() {
    worker_.loop->post([this] { on_transport_closed(); });
  }
  void activate() { worker_.active.push_back(this); }
  void retire() { retired = true; }

  Worker& worker_;
  std::vector<Request*> fetching_;
};

inline bool Worker::poll() {
  bool worked = loop->mailbox()->run();
  worked |= channel->poll();
  return advance_all(active) || worked;
}

class Rig : public ::testing::Test {
 protected:
  ~Rig() override {
    if (storage) storage->resume();
    worker.settle();
  }

  void serve(bool direct = false) {
    storage = std::make_shared<Storage>(direct);
    exported = must(
        ExportedVolume::create({.name = "v", .volume = storage, .register_memory = unregistered}));
  }
  Queue& open_queue(Worker& on, bool lends_memory = false) {
    return queues.emplace_back(on, QueueGrant{.volume = exported.get(), .writable = true},
                               lends_memory);
  }
  [[nodiscard]] bool is_written(std::uint64_t offset_bytes) const {
    return storage->bytes()[offset_bytes] == Queue::kWritten;
  }

  std::shared_ptr<Storage> storage;
  std::shared_ptr<ExportedVolume> exported;
  Worker worker;
  Worker other_worker;
  std::deque<Queue> queues;
};

}  // namespace farblock::exports::rig
