// The calls that any thread may make on a pool's connection, and waiting for them.
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

#include "fabric/library/lane.h"

namespace farblock::fabric {
namespace {

enum State : std::uint32_t { kRunning, kAwaited, kEnded };

// Not std::atomic's wait, which has no timeout and may not be notified once the waiter has gone.
void futex(std::atomic<std::uint32_t>* word, int operation, std::uint32_t value,
           const timespec* timeout = nullptr) {
  syscall(SYS_futex, word, operation, value, timeout);
}

}  // namespace

Pending::Pending(detail::PoolConnection& connection, Slices data, const Arguments& arguments)
    : connection_(connection), arguments_(arguments), slice_count_(data.size()) {
  if (data.size() > kMaxSlices) {
    refuse(Errc::kInvalidArgument);
    return;
  }
  std::copy(data.begin(), data.end(), slices_.begin());
  connection.lane().submit(*this);
}

Pending::~Pending() {
  cancel();
  wait();
}

void Pending::finish(const Completion& completion) {
  completion_ = completion;
  completion_.context = 0;
  std::atomic<std::uint32_t>* word = &state_;
  if (word->exchange(kEnded, std::memory_order_release) == kAwaited) {
    futex(word, FUTEX_WAKE_PRIVATE, 1);
  }
}

void Pending::refuse(Errc code) { finish({arguments_.operation, code}); }

bool Pending::wait_for(std::chrono::nanoseconds timeout) {
  const auto ended = [this] { return state_.load(std::memory_order_acquire) == kEnded; };
  if (ended() || timeout <= Duration::zero()) return ended();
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

SharedEndpoint::SharedEndpoint(std::unique_ptr<detail::PoolConnection> connection)
    : connection_(std::move(connection)) {}
SharedEndpoint::SharedEndpoint(SharedEndpoint&&) noexcept = default;
SharedEndpoint& SharedEndpoint::operator=(SharedEndpoint&&) noexcept = default;
SharedEndpoint::~SharedEndpoint() = default;

Pending SharedEndpoint::send(Slices data) const {
  const auto post = [](Endpoint& to, Slices slices, const Pending::Arguments&, std::uint64_t id) {
    return to.send(slices, {id});
  };
  return {*connection_, data, {post, Operation::kSend}};
}

Pending SharedEndpoint::receive(Slices buffer) const {
  const auto post = [](Endpoint& to, Slices slices, const Pending::Arguments&, std::uint64_t id) {
    return to.receive(slices, id);
  };
  return {*connection_, buffer, {post, Operation::kReceive}};
}

Pending SharedEndpoint::send_tagged(std::uint64_t tag, Slices data) const {
  const auto post = [](Endpoint& to, Slices slices, const auto& with, std::uint64_t id) {
    return to.send_tagged(with.value, slices, {id});
  };
  return {*connection_, data, {.post = post, .operation = Operation::kSend, .value = tag}};
}

Pending SharedEndpoint::receive_tagged(std::uint64_t tag, std::uint64_t mask, Slices buffer) const {
  const auto post = [](Endpoint& to, Slices slices, const auto& with, std::uint64_t id) {
    return to.receive_tagged(with.value, with.mask, slices, id);
  };
  return {
      *connection_,
      buffer,
      {.post = post, .operation = Operation::kReceive, .value = tag, .mask = mask, .tagged = true}};
}

Pending SharedEndpoint::send_active(std::span<const std::byte> header, Slices payload) const {
  const auto post = [](Endpoint& to, Slices slices, const auto& with, std::uint64_t id) {
    return to.send_active(with.header, slices, {id});
  };
  return {*connection_, payload, {.post = post, .operation = Operation::kSend, .header = header}};
}

Pending SharedEndpoint::write(Slices source, const RemoteRegion& region,
                              std::uint64_t offset_bytes) const {
  const auto post = [](Endpoint& to, Slices slices, const auto& with, std::uint64_t id) {
    return to.write(slices, with.region, with.offset_bytes, {id});
  };
  return {*connection_, source, {post, Operation::kWrite, region, offset_bytes}};
}

Pending SharedEndpoint::write_with_immediate(Slices source, const RemoteRegion& region,
                                             std::uint64_t offset_bytes,
                                             std::uint32_t immediate) const {
  const auto post = [](Endpoint& to, Slices slices, const auto& with, std::uint64_t id) {
    return to.write_with_immediate(slices, with.region, with.offset_bytes, with.value, {id});
  };
  return {*connection_, source, {post, Operation::kWrite, region, offset_bytes, immediate}};
}

Pending SharedEndpoint::read(Slices destination, const RemoteRegion& region,
                             std::uint64_t offset_bytes) const {
  const auto post = [](Endpoint& to, Slices slices, const auto& with, std::uint64_t id) {
    return to.read(slices, with.region, with.offset_bytes, {id});
  };
  return {*connection_, destination, {post, Operation::kRead, region, offset_bytes}};
}

Pending SharedEndpoint::atomic_write(std::uint64_t value, const RemoteRegion& region,
                                     std::uint64_t offset_bytes) const {
  const auto post = [](Endpoint& to, Slices, const auto& with, std::uint64_t id) {
    return to.atomic_write(with.value, with.region, with.offset_bytes, {id});
  };
  return {*connection_, {}, {post, Operation::kAtomicWrite, region, offset_bytes, value}};
}

Pending SharedEndpoint::flush() const {
  const auto post = [](Endpoint& to, Slices, const Pending::Arguments&, std::uint64_t id) {
    return to.flush({id});
  };
  return {*connection_, {}, {post, Operation::kFlush}};
}

Pending SharedEndpoint::flush_persistent(const RemoteRegion& region, std::uint64_t offset_bytes,
                                         std::uint64_t size_bytes) const {
  const auto post = [](Endpoint& to, Slices, const auto& with, std::uint64_t id) {
    return to.flush_persistent(with.region, with.offset_bytes, with.value, {id});
  };
  return {*connection_, {}, {post, Operation::kFlush, region, offset_bytes, size_bytes}};
}

void SharedEndpoint::close() const { connection_->end(true); }
void SharedEndpoint::abort() const { connection_->end(false); }
std::optional<Error> SharedEndpoint::error() const { return connection_->error(); }
std::span<const std::byte> SharedEndpoint::peer_data() const { return connection_->peer_data; }
std::uint64_t SharedEndpoint::peer_instance() const { return connection_->peer_instance; }
std::uint64_t SharedEndpoint::client_id() const { return connection_->client_id; }
const std::string& SharedEndpoint::key_name() const { return connection_->key_name; }

}  // namespace farblock::fabric
