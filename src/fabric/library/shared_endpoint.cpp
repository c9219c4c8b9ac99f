// The calls that any thread may make on a pool's connection, and waiting for them.
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

#include "fabric/core/slices.h"
#include "fabric/library/pool_connection.h"
#include "os/process/misuse.h"

namespace farblock::fabric {
namespace {

enum State : std::uint32_t { kRunning, kAwaited, kEnded };

// Not std::atomic's wait, which has no timeout and may not be notified once the waiter has gone.
void futex(std::atomic<std::uint32_t>* word, int operation, std::uint32_t value,
           const timespec* timeout = nullptr) {
  syscall(SYS_futex, word, operation, value, timeout);
}

// For a list that was not copied. The worker refuses it, so that it knows of a silent failure.
constexpr auto kRefuseBatch = [](Endpoint&, Slices, const auto&, Post) {
  return Errc::kInvalidArgument;
};

constexpr auto kSendActive = [](Endpoint& to, Slices slices, const auto& with, Post how) {
  return to.send_active(with.header, slices, how);
};

}  // namespace

detail::CopiedSend::CopiedSend(PoolConnection& to, std::unique_ptr<std::byte[]> copied,
                               std::size_t header_bytes, std::size_t payload_bytes)
    : connection(to.shared_from_this()),
      bytes(std::move(copied)),
      cost_bytes(sizeof(CopiedSend) + header_bytes + payload_bytes),
      call(to, Slices(bytes.get() + header_bytes, payload_bytes), {},
           {.post = kSendActive,
            .operation = Operation::kSend,
            .header = {bytes.get(), header_bytes},
            .copy = this}) {}

Pending::Pending(detail::PoolConnection& connection, std::span<const Slice> data, Post how,
                 const Arguments& arguments)
    : connection_(connection),
      arguments_(arguments),
      how_(how),
      thread_(__builtin_thread_pointer()) {
  if (connection.inherited()) {
    refuse(Errc::kDisconnected);
    return;
  }
  if (!arguments.ranges.empty()) keep_ranges();
  // The worker refuses a bad list, so that it also knows when a silent call has failed.
  const Slice refused(nullptr, 1);
  if (!detail::total_size(data)) data = {&refused, 1};
  slice_count_ = data.size();
  std::copy(data.begin(), data.end(), slices_.begin());
  detail::begin_use(data, detail::kCallersShard);
  // A copy can be destroyed as soon as it is submitted, so its maker does that.
  if (arguments.copy == nullptr) connection.thread().submit(*this);
}

Pending::Pending(detail::PoolConnection& connection, const Completion& ended)
    : connection_(connection), arguments_{}, thread_(nullptr), completion_(ended), state_(kEnded) {}

void Pending::keep_ranges() {
  const std::span<const BatchRange> given = std::exchange(arguments_.ranges, {});
  const auto is_usable = [](const BatchRange& range) {
    return detail::total_size({&range.local, 1}).has_value();
  };
  if (given.size() > kMaxBatchRanges || !std::ranges::all_of(given, is_usable)) {
    arguments_.post = kRefuseBatch;
    return;
  }
  // Neighbours mostly have the same descriptor, and share its copy.
  const auto needs_copy = [&](std::size_t index) {
    return given[index].region != nullptr &&
           (index == 0 || given[index].region != given[index - 1].region);
  };
  std::size_t copies = 0;
  for (std::size_t index = 0; index < given.size(); ++index) copies += needs_copy(index);
  regions_.reserve(copies);
  ranges_.assign(given.begin(), given.end());
  for (std::size_t index = 0; index < given.size(); ++index) {
    BatchRange& range = ranges_[index];
    if (needs_copy(index)) regions_.push_back(*range.region);
    if (range.region != nullptr) range.region = &regions_.back();
    detail::begin_use({&range.local, 1}, detail::kCallersShard);
  }
  arguments_.ranges = ranges_;
}

Pending::~Pending() {
  cancel();
  wait();
}

void Pending::finish(const Completion& completion) {
  completion_ = completion;
  completion_.context = how_.context;
  detail::end_use({slices_.data(), slice_count_}, detail::kCallersShard);
  for (const BatchRange& range : ranges_) detail::end_use({&range.local, 1}, detail::kCallersShard);
  if (arguments_.copy != nullptr) {
    state_.store(kEnded, std::memory_order_relaxed);
    return connection_.on_copy_ended(std::unique_ptr<detail::CopiedSend>(arguments_.copy));
  }
  std::atomic<std::uint32_t>* word = &state_;
  if (word->exchange(kEnded, std::memory_order_release) == kAwaited) {
    futex(word, FUTEX_WAKE_PRIVATE, 1);
  }
}

void Pending::refuse(Errc code) { finish({arguments_.operation, code}); }

bool Pending::wait_for(std::chrono::nanoseconds timeout) {
  const auto ended = [this] { return state_.load(std::memory_order_acquire) == kEnded; };
  if (!ended() && connection_.inherited()) refuse(Errc::kDisconnected);
  if (ended()) return true;
  if (detail::PoolThread* const thread = detail::PoolThread::of_handler()) {
    return thread->poll_until(ended, timeout, thread == &connection_.thread());
  }
  if (timeout <= Duration::zero()) return false;
  const auto sleep = [this](Duration left) {
    const timespec span{left.count() / 1'000'000'000, left.count() % 1'000'000'000};
    std::uint32_t running = kRunning;
    state_.compare_exchange_strong(running, kAwaited, std::memory_order_relaxed);
    futex(&state_, FUTEX_WAIT_PRIVATE, kAwaited, &span);
  };
  const bool receives = arguments_.operation == Operation::kReceive;
  return os::Waiter::of_this_thread().wait(receives ? os::Awaited::kRequest : os::Awaited::kAnswer,
                                           timeout, ended, sleep) ||
         ended();
}

Completion Pending::wait() {
  (void)wait_for(Duration::max());
  return completion_;
}

void Pending::cancel() {
  if (arguments_.operation == Operation::kReceive && !wait_for({})) connection_.cancel(*this);
}

SharedEndpoint::SharedEndpoint(std::shared_ptr<detail::PoolConnection> connection)
    : connection_(std::move(connection)) {}
SharedEndpoint::SharedEndpoint(SharedEndpoint&&) noexcept = default;

SharedEndpoint& SharedEndpoint::operator=(SharedEndpoint&& other) noexcept {
  return os::move_assign(*this, other, &SharedEndpoint::connection_);
}

SharedEndpoint::~SharedEndpoint() { os::leave_if_inherited(connection_); }

detail::PoolConnection& SharedEndpoint::connection() const {
  return os::not_moved_from(connection_, "a SharedEndpoint");
}

SharedEndpoint SharedEndpoint::share() const { return connection().share(); }

Pending SharedEndpoint::send(Slices data, Post post) const {
  const auto start = [](Endpoint& to, Slices slices, const Pending::Arguments&, Post how) {
    return to.send(slices, how);
  };
  return {connection(), data, post, {start, Operation::kSend}};
}

Pending SharedEndpoint::receive(Slices buffer) const {
  const auto start = [](Endpoint& to, Slices slices, const Pending::Arguments&, Post how) {
    return to.receive(slices, how.context);
  };
  return {connection(), buffer, {}, {start, Operation::kReceive}};
}

Pending SharedEndpoint::send_tagged(std::uint64_t tag, Slices data, Post post) const {
  const auto start = [](Endpoint& to, Slices slices, const auto& with, Post how) {
    return to.send_tagged(with.value, slices, how);
  };
  return {connection(), data, post, {.post = start, .operation = Operation::kSend, .value = tag}};
}

Pending SharedEndpoint::receive_tagged(std::uint64_t tag, std::uint64_t mask, Slices buffer) const {
  const auto start = [](Endpoint& to, Slices slices, const auto& with, Post how) {
    return to.receive_tagged(with.value, with.mask, slices, how.context);
  };
  const Pending::Arguments arguments{
      .post = start, .operation = Operation::kReceive, .value = tag, .mask = mask, .tagged = true};
  return {connection(), buffer, {}, arguments};
}

Pending SharedEndpoint::send_active(std::span<const std::byte> header, Slices payload,
                                    Post post) const {
  const Pending::Arguments arguments{
      .post = kSendActive, .operation = Operation::kSend, .header = header};
  return {connection(), payload, post, arguments};
}

Errc SharedEndpoint::send_active_copy(std::span<const std::byte> header, Slices payload) const {
  return connection().send_copy(header, payload);
}

Pending SharedEndpoint::write(Slices source, const RemoteRegion& region, std::uint64_t offset_bytes,
                              Post post) const {
  const auto start = [](Endpoint& to, Slices slices, const auto& with, Post how) {
    return to.write(slices, with.region, with.offset_bytes, how);
  };
  return {connection(), source, post, {start, Operation::kWrite, region, offset_bytes}};
}

Pending SharedEndpoint::write_with_immediate(Slices source, const RemoteRegion& region,
                                             std::uint64_t offset_bytes, std::uint32_t immediate,
                                             Post post) const {
  const auto start = [](Endpoint& to, Slices slices, const auto& with, Post how) {
    return to.write_with_immediate(slices, with.region, with.offset_bytes, with.value, how);
  };
  return {connection(), source, post, {start, Operation::kWrite, region, offset_bytes, immediate}};
}

Pending SharedEndpoint::read(Slices destination, const RemoteRegion& region,
                             std::uint64_t offset_bytes, Post post) const {
  const auto start = [](Endpoint& to, Slices slices, const auto& with, Post how) {
    return to.read(slices, with.region, with.offset_bytes, how);
  };
  return {connection(), destination, post, {start, Operation::kRead, region, offset_bytes}};
}

Pending SharedEndpoint::write_batch(std::span<const BatchRange> ranges, Post post) const {
  const auto start = [](Endpoint& to, Slices, const auto& with, Post how) {
    return to.write_batch(with.ranges, how);
  };
  return {
      connection(), {}, post, {.post = start, .operation = Operation::kWrite, .ranges = ranges}};
}

Pending SharedEndpoint::read_batch(std::span<const BatchRange> ranges, Post post) const {
  const auto start = [](Endpoint& to, Slices, const auto& with, Post how) {
    return to.read_batch(with.ranges, how);
  };
  return {connection(), {}, post, {.post = start, .operation = Operation::kRead, .ranges = ranges}};
}

Pending SharedEndpoint::atomic_write(std::uint64_t value, const RemoteRegion& region,
                                     std::uint64_t offset_bytes, Post post) const {
  const auto start = [](Endpoint& to, Slices, const auto& with, Post how) {
    return to.atomic_write(with.value, with.region, with.offset_bytes, how);
  };
  return {connection(), {}, post, {start, Operation::kAtomicWrite, region, offset_bytes, value}};
}

Pending SharedEndpoint::compare_swap(const RemoteRegion& region, std::uint64_t offset_bytes,
                                     std::uint64_t expected, std::uint64_t desired,
                                     Post post) const {
  const auto start = [](Endpoint& to, Slices, const auto& with, Post how) {
    return to.compare_swap(with.region, with.offset_bytes, with.expected, with.value, how);
  };
  const Pending::Arguments arguments{.post = start,
                                     .operation = Operation::kCompareSwap,
                                     .region = region,
                                     .offset_bytes = offset_bytes,
                                     .value = desired,
                                     .expected = expected};
  return {connection(), {}, post, arguments};
}

Pending SharedEndpoint::fetch_add(const RemoteRegion& region, std::uint64_t offset_bytes,
                                  std::uint64_t addend, Post post) const {
  const auto start = [](Endpoint& to, Slices, const auto& with, Post how) {
    return to.fetch_add(with.region, with.offset_bytes, with.value, how);
  };
  return {connection(), {}, post, {start, Operation::kFetchAdd, region, offset_bytes, addend}};
}

Pending SharedEndpoint::flush(Post post) const {
  const auto start = [](Endpoint& to, Slices, const Pending::Arguments&, Post how) {
    return to.flush(how);
  };
  return {connection(), {}, post, {start, Operation::kFlush}};
}

Pending SharedEndpoint::flush_persistent(const RemoteRegion& region, std::uint64_t offset_bytes,
                                         std::uint64_t size_bytes, Post post) const {
  const auto start = [](Endpoint& to, Slices, const auto& with, Post how) {
    return to.flush_persistent(with.region, with.offset_bytes, with.value, how);
  };
  return {connection(), {}, post, {start, Operation::kFlush, region, offset_bytes, size_bytes}};
}

void SharedEndpoint::close() const { connection().end(true); }
void SharedEndpoint::abort() const { connection().end(false); }
std::optional<Error> SharedEndpoint::error() const { return connection().error(); }
std::span<const std::byte> SharedEndpoint::peer_data() const { return connection().peer.data; }
std::uint64_t SharedEndpoint::peer_instance() const { return connection().peer.instance; }
std::uint64_t SharedEndpoint::client_id() const { return connection().peer.client_id; }
const std::string& SharedEndpoint::peer_address() const { return connection().peer.address; }
const std::string& SharedEndpoint::local_address() const { return connection().peer.local_address; }
const std::string& SharedEndpoint::key_name() const { return connection().peer.key_name; }

}  // namespace farblock::fabric
