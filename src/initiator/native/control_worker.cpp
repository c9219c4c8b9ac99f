#include "initiator/native/control_worker.h"

#include <optional>
#include <tuple>

#include "fabric/setup/dialling.h"
#include "fabric/setup/providers.h"
#include "os/error.h"
#include "os/process/fork.h"

namespace farblock::initiator::native {
namespace {

constexpr std::size_t kMaxDistinctLines = 64;

// Disks with equal keys share a worker. Only a device depends on the addresses and the options.
auto sharing_key(const SessionConfig& config, const std::string& address) {
  const std::string& scheme = config.addresses.front().scheme;
  const bool uses_device = fabric::capabilities_of(scheme).uses_device;
  std::vector addresses{uses_device ? address : scheme};
  for (const DiskAddress& path : config.addresses) {
    if (uses_device) addresses.push_back(path.target);
  }
  // All members are named, so that a new one cannot be forgotten here.
  const auto [device, traffic_class, service_level, shared_receive_queue, unused_log, ack_timeout,
              relaxed_ordering] = uses_device ? config.disk.fabric : fabric::DomainOptions();
  return std::tuple(addresses, device, traffic_class, service_level, shared_receive_queue,
                    ack_timeout, relaxed_ordering);
}

// What a domain says as it opens, the disk's own has said too.
LogCallback count_lines_in(std::shared_ptr<ControlWorker::LineCounts> counts) {
  return [kept = std::move(counts)](LogLevel level, std::string_view line) {
    if (ControlThreads::is_in_loop() && kept->size() < kMaxDistinctLines) {
      ++(*kept)[{level, std::string(line)}];
    }
  };
}

struct SharedWorkers {
  std::mutex mutex;
  std::map<decltype(sharing_key({}, {})), std::weak_ptr<ControlWorker>> by_key;
};

}  // namespace

Result<std::shared_ptr<ControlWorker>> ControlWorker::acquire(
    std::shared_ptr<ControlThreads> threads, const SessionConfig& config,
    const std::string& address) {
  const auto key = sharing_key(config, address);
  auto& shared = os::per_process<SharedWorkers>();
  // Returns the worker for the key, which becomes `offered` if there is none.
  const auto look_up = [&](const std::shared_ptr<ControlWorker>& offered) {
    std::shared_ptr<ControlWorker> found;  // If it is the last, it is destroyed after the unlock.
    const std::lock_guard lock(shared.mutex);
    std::erase_if(shared.by_key, [](const auto& entry) { return entry.second.expired(); });
    found = shared.by_key[key].lock();
    if (found && found->takes_new_disks_) return found;
    shared.by_key[key] = offered;
    return offered;
  };
  if (auto found = look_up(nullptr)) return found;

  auto logged = std::make_shared<LineCounts>();
  fabric::DomainOptions options = config.disk.fabric;
  // UCX has one log for the process, which stays with the disks' own domains.
  options.log = config.addresses.front().scheme == "ucx" ? LogCallback() : count_lines_in(logged);
  // These can be slow, so they hold no lock that another disk needs.
  const auto domain =
      fabric::open_client_domain(address, std::move(options), config.disk.control_timeout);
  FARBLOCK_TRY(domain);
  auto worker = fabric::Worker::create(*domain);
  FARBLOCK_TRY(worker);
  const auto made =
      std::make_shared<ControlWorker>(std::move(threads), std::move(*worker), std::move(logged));
  os::LoopThread& thread = made->threads_->loop_thread();
  Result<> watched;
  thread.call([&] { watched = thread.loop().watch(*made, made->worker_->fd()); });
  FARBLOCK_TRY(watched);
  return look_up(made);
}

ControlWorker::ControlWorker(std::shared_ptr<ControlThreads> threads,
                             std::unique_ptr<fabric::Worker> worker,
                             std::shared_ptr<LineCounts> logged)
    : threads_(std::move(threads)), logged_(std::move(logged)), worker_(std::move(worker)) {}

// The worker's own destructor may wait, so it runs here and not on the loop.
ControlWorker::~ControlWorker() {
  os::LoopThread& thread = threads_->loop_thread();
  thread.call([&] {
    thread.loop().unwatch(worker_->fd());
    thread.loop().forget(*this);
  });
}

void ControlWorker::keep(std::shared_ptr<void> handler) {
  const void* const key = handler.get();
  const std::lock_guard lock(mutex_);
  kept_.emplace(key, std::move(handler));
}

void ControlWorker::release(const void* handler) {
  const std::lock_guard lock(mutex_);
  kept_.erase(handler);
}

// The domain's device may be gone, or no longer lead to the address. A new disk chooses afresh.
void ControlWorker::note_failure() {
  if (fabric::capabilities_of(worker_->domain().scheme()).uses_device) takes_new_disks_ = false;
}

std::vector<ControlWorker::LogLine> ControlWorker::take_log() {
  std::vector<LogLine> lines;
  for (auto& [line, count] : *logged_) {
    lines.push_back(line);
    --count;
  }
  std::erase_if(*logged_, [](const auto& entry) { return entry.second == 0; });
  return lines;
}

}  // namespace farblock::initiator::native
