#include "fabric/memory/domain.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <thread>

#include "fabric/core/internals.h"
#include "fabric/core/worker.h"
#include "fabric/memory/persistence.h"
#include "fabric/setup/address.h"
#include "fabric/setup/dialling.h"
#include "fabric/setup/providers.h"
#include "os/error.h"
#include "os/memory/bus_guard.h"
#include "os/memory/mapping_check.h"
#include "os/random.h"
#include "os/socket/resolver.h"
#include "os/text/units.h"

namespace farblock::fabric {

using detail::DomainState;
using detail::Internals;
using detail::RegionState;

namespace {

constexpr unsigned kMaxServiceLevel = 15;

// The wait has a bound because the worker's handler may be waiting for this very thread.
constexpr Duration kMaxWaitForPoll = std::chrono::seconds(1);

constexpr std::uint64_t kChecksumMask = 0xffffff;

std::uint64_t checksum_of(const RemoteRegion::Key& rkey, std::uint64_t instance) {
  constexpr std::uint64_t kMultiplier = 0x9e3779b97f4a7c15;  // 2^64 divided by the golden ratio.
  return (((rkey.id ^ instance) * kMultiplier + (rkey.secret & ~kChecksumMask)) * kMultiplier) >>
         40;
}

Result<> check_new_region(const DomainState& domain, std::size_t size_bytes) {
  if (domain.process.inherited()) return fail(os::inherited_error("Domain"));
  if (size_bytes != 0) return {};
  return fail(Errc::kInvalidArgument, "a region cannot be empty; give it at least one byte");
}

// A peer on `shm` maps the file, and a persistent flush syncs it, so it must hold the same bytes.
Result<> check_file(const DomainState& domain, std::span<std::byte> memory,
                    RegionOptions& options) {
  // Guarded memory is a mapping of our own making.
  if (options.fd < 0 || os::is_guarded(memory.data())) return {};
  const Result<> checked = os::check_maps_file(memory, options.fd, options.fd_offset_bytes);
  if (checked) return {};
  if (options.persistent) {
    if (checked.error().code == Errc::kUnsupported) return {};
    return fail(checked.error(), "this memory cannot persist");
  }
  log(domain.log, LogLevel::kWarning, "registering {} without its descriptor: {}",
      format_size(memory.size()), checked.error().message);
  options.fd = -1;
  return {};
}

// A child that wrote to shared memory would change what its parent sends.
void make_private_in_child(RegionState& region) {
  region.fork_hook.emplace([&region] {
    static_cast<void>(mmap(region.bytes.data(), region.bytes.size(), PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, region.file.get(), 0));
  });
}

Result<Region> add_region(const std::shared_ptr<DomainState>& domain, std::span<std::byte> memory,
                          RegionOptions options, os::Mapping mapping = {}) {
  domain->free_dropped_regions();
  auto region = std::make_shared<RegionState>(domain, memory);
  region->mapping = std::move(mapping);
  region->remote = {.key = domain->issue_rkey(),
                    .size_bytes = memory.size(),
                    .access = options.access,
                    .persistent = options.persistent};
  if (options.fd >= 0) {
    FARBLOCK_TRY(assign(region->file, os::Fd::duplicate(options.fd)));
    region->file_offset_bytes = options.fd_offset_bytes;
    options.fd = region->file.get();
  }
  FARBLOCK_TRY(
      assign(region->handle.registration, domain->provider->register_memory(memory, options)));
  if (options.access != Access::kLocal) domain->add(region);
  return Internals::make_region({region, &region->handle}, memory);
}

Result<Region> add_mapped_region(const std::shared_ptr<DomainState>& domain, std::size_t size_bytes,
                                 const RegionOptions& options) {
  auto mapping = options.fd < 0
                     ? os::Mapping::anonymous(size_bytes)
                     : os::Mapping::of_file(options.fd, 0, size_bytes, os::Protection::kReadWrite);
  FARBLOCK_TRY(mapping);
  const std::span<std::byte> memory = mapping->bytes();
  return add_region(domain, memory, options, std::move(*mapping));
}

// With `lookup_timeout`, it is for a domain that will not listen.
Result<Domain> open_near(std::string_view address, DomainOptions options,
                         std::optional<Duration> lookup_timeout) {
  if (options.service_level.value_or(0) > kMaxServiceLevel) {
    return fail(Errc::kInvalidArgument, "there is no service level {}; choose from 0 to {}",
                *options.service_level, kMaxServiceLevel);
  }
  Result<Address> parsed = Address{.scheme = std::string(address)};
  if (std::ranges::count(kSchemes, address) == 0) parsed = Address::parse(address);
  FARBLOCK_TRY(parsed);
  const auto provider = find_provider(parsed->scheme);
  FARBLOCK_TRY(provider);
  std::vector<os::IpAddress> near;
  if (!parsed->host.empty() && (!lookup_timeout || capabilities_of(parsed->scheme).uses_device)) {
    auto found = lookup_timeout ? os::resolve_within(parsed->host, parsed->port, *lookup_timeout)
                                : os::resolve(parsed->host, parsed->port);
    if (!found && found.error().code == Errc::kTimedOut) return fail(found.error());
    // A name that cannot be found now is reported by listen() or connect().
    if (found) near = std::move(*found);
  }
  auto opened = (*provider)->open(near, options);
  FARBLOCK_TRY(opened);
  return make_domain(parsed->scheme, std::move(*opened), std::move(options.log));
}

}  // namespace

RemoteRegion::Key DomainState::issue_rkey() const {
  RemoteRegion::Key rkey{os::random_id(), os::random_id() & ~kChecksumMask};
  rkey.secret |= checksum_of(rkey, instance);
  return rkey;
}

bool DomainState::has_issued(const RemoteRegion::Key& rkey) const {
  return (rkey.secret & kChecksumMask) == checksum_of(rkey, instance);
}

void DomainState::keep_dropped(std::shared_ptr<RegionState> region) {
  const std::lock_guard lock(mutex_);
  dropped_.push_back(std::move(region));
  has_dropped_ = true;
}

void DomainState::free_dropped_regions() {
  if (!has_dropped_) return;
  // One caller at a time, or the last worker to end could miss a region that another is holding.
  const std::lock_guard serialized(workers_mutex_);
  std::unique_lock lock(mutex_);
  std::vector<std::shared_ptr<RegionState>> regions = std::exchange(dropped_, {});
  lock.unlock();
  std::erase_if(regions, [](const auto& region) { return !region->has_work_left(); });
  lock.lock();
  dropped_.insert(dropped_.end(), regions.begin(), regions.end());
  has_dropped_ = !dropped_.empty();
}

std::size_t DomainState::shard_count() {
  constexpr unsigned kMinWorkerShards = 16;
  static const std::size_t count =
      1 + std::max(kMinWorkerShards, std::thread::hardware_concurrency());
  return count;
}

detail::Shard DomainState::add_worker(detail::WorkerState& worker) {
  const std::lock_guard lock(workers_mutex_);
  workers_.push_back(&worker);
  const auto emptiest = std::min_element(workers_in_shard_.begin() + 1, workers_in_shard_.end());
  ++*emptiest;
  return static_cast<detail::Shard>(emptiest - workers_in_shard_.begin());
}

void DomainState::remove_worker(detail::WorkerState& worker) {
  const std::lock_guard lock(workers_mutex_);
  std::erase(workers_, &worker);
  --workers_in_shard_[static_cast<std::size_t>(worker.argument_store.shard)];
}

void DomainState::report_abandoned_memory() {
  std::unique_lock lock(workers_mutex_);
  for (detail::WorkerState* worker : workers_) worker->on_abandoned_memory();
  const TimePoint deadline = os::now() + kMaxWaitForPoll;
  while (std::ranges::any_of(workers_, &detail::WorkerState::may_touch_abandoned_memory) &&
         os::now() < deadline) {
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(50));
    lock.lock();
  }
}

void DomainState::add(const std::shared_ptr<RegionState>& region) {
  const std::lock_guard lock(mutex_);
  regions_.emplace(region->remote.key.id, region);
}

void DomainState::remove(std::uint64_t id) {
  const std::lock_guard lock(mutex_);
  regions_.erase(id);
}

std::shared_ptr<RegionState> DomainState::find(const RemoteRegion::Key& rkey) {
  std::shared_ptr<RegionState> region;
  const std::lock_guard lock(mutex_);
  if (const auto found = regions_.find(rkey.id); found != regions_.end())
    region = found->second.lock();
  return region && region->remote.key == rkey ? region : nullptr;
}

Domain make_domain(std::string_view scheme, std::unique_ptr<ProviderDomain> provider,
                   LogCallback log) {
  auto state = std::make_shared<DomainState>();
  state->scheme = scheme;
  state->provider = std::move(provider);
  state->instance = os::random_id();
  state->log = std::move(log);
  return Internals::make<Domain>(std::move(state));
}

Result<Domain> Domain::open(std::string_view address, DomainOptions options) {
  return open_near(address, std::move(options), std::nullopt);
}

Result<Domain> open_client_domain(std::string_view address, DomainOptions options,
                                  Duration lookup_timeout) {
  Result<Domain> domain = open_near(address, std::move(options), lookup_timeout);
  // Idle queues are not polled, so they would never send the request to drop an rkey.
  if (domain) Internals::state(*domain)->waits_for_peers = false;
  return domain;
}

std::string_view Domain::scheme() const { return state_->scheme; }
bool Domain::exposes_memory() const { return state_->provider->exposes_memory(); }

Result<Region> Domain::allocate(std::size_t size_bytes, Access access) const {
  FARBLOCK_TRY(check_new_region(*state_, size_bytes));
  Result<os::Fd> shared;
  if (access != Access::kLocal && state_->provider->shares_descriptors()) {
    shared = os::create_sealed_memory("farblock-region", size_bytes);
  }
  FARBLOCK_TRY(shared);
  Result<Region> region =
      add_mapped_region(state_, size_bytes, {.access = access, .fd = shared->get()});
  if (region && *shared) make_private_in_child(*detail::state_of(Internals::state(*region)));
  return region;
}

Result<Region> Domain::register_memory(std::span<std::byte> memory,
                                       const RegionOptions& options) const {
  FARBLOCK_TRY(check_new_region(*state_, memory.size()));
  if (options.persistent && !detail::can_persist(options.fd)) {
    return fail(
        Errc::kUnsupported,
        "this memory cannot persist; map a file on stable storage, and give its descriptor");
  }
  // Otherwise a peer's operation, which the owner may carry out, would crash this process.
  const bool written = allows(options.access, Access::kWrite);
  if (options.access != Access::kLocal &&
      !os::is_accessible(memory, written ? os::Protection::kReadWrite : os::Protection::kRead)) {
    return fail(Errc::kInvalidArgument, "peers cannot {}, or grant less",
                written ? "write to memory that is read-only here; map it with PROT_WRITE"
                        : "read memory that is unreadable here; map it with PROT_READ");
  }
  if (os::is_guarded(memory.data())) state_->has_guarded_memory = true;
  RegionOptions checked = options;
  FARBLOCK_TRY(check_file(*state_, memory, checked));
  return add_region(state_, memory, checked);
}

Result<Region> Domain::map_file(const std::string& path, std::size_t size_bytes,
                                Access access) const {
  FARBLOCK_TRY(check_new_region(*state_, size_bytes));
  const os::Fd file(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR));
  struct stat status {};
  if (!file || fstat(file.get(), &status) != 0) return fail_errno("cannot open {}", path);
  const bool persistent = detail::can_persist(file.get());
  if (S_ISREG(status.st_mode)) {
    // A store into a hole on a full filesystem would raise SIGBUS.
    if (const int number = posix_fallocate(file.get(), 0, static_cast<off_t>(size_bytes))) {
      return fail(errno_error(number), "cannot reserve {} in {}", format_size(size_bytes), path);
    }
    if (persistent) FARBLOCK_TRY(detail::persist_name(path));
  }
  return add_mapped_region(state_, size_bytes,
                           {.access = access, .fd = file.get(), .persistent = persistent});
}

}  // namespace farblock::fabric
