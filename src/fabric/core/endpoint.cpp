// Endpoint's calls, passed to the parts of its Connection.
#include "fabric/core/connection.h"

#include "fabric/setup/dialling.h"

namespace farblock::fabric {

using detail::Connection;
using detail::OpKind;

namespace {

Connection& self(Endpoint* endpoint) { return *static_cast<Connection*>(endpoint); }
const Connection& self(const Endpoint* endpoint) {
  return *static_cast<const Connection*>(endpoint);
}

// Runs one of the user's calls on the connection, unless the caller may not make it.
template <typename Body>
[[gnu::always_inline]] inline Errc checked(Endpoint* endpoint, const Body& body) {
  Connection& connection = self(endpoint);
  detail::WorkerState& worker = connection.worker_state();
  if (!worker.admit()) return Errc::kDisconnected;
  const os::CallerCheck::Call call(worker.caller, os::CallerCheck::kPost);
  return body(connection);
}

[[gnu::always_inline]] inline Errc post_checked(Endpoint* endpoint,
                                                const detail::OpRequest& request) {
  return checked(endpoint, [&](Connection& to) { return to.send_queue.post(request); });
}

[[gnu::always_inline]] inline std::optional<std::uint64_t> try_checked(Endpoint* endpoint,
                                                                       const Atomic& change,
                                                                       const RemoteRegion& region,
                                                                       std::uint64_t offset_bytes) {
  std::uint64_t old_value = 0;
  const Errc outcome = checked(endpoint, [&](Connection& to) {
    return to.send_queue.try_atomic(change, region, offset_bytes, old_value) ? Errc::kOk
                                                                             : Errc::kBusy;
  });
  return outcome == Errc::kOk ? std::optional(old_value) : std::nullopt;
}

}  // namespace

Errc Endpoint::send(Slices data, Post post) {
  return post_checked(this, {OpKind::kSend, post, data});
}

Errc Endpoint::receive(Slices buffer, std::uint64_t context) {
  return checked(this,
                 [&](Connection& to) { return to.matcher.receive(false, 0, 0, buffer, context); });
}

Errc Endpoint::send_tagged(std::uint64_t tag, Slices data, Post post) {
  return post_checked(this, {.kind = OpKind::kTagged, .post = post, .slices = data, .value = tag});
}

Errc Endpoint::receive_tagged(std::uint64_t tag, std::uint64_t mask, Slices buffer,
                              std::uint64_t context) {
  return checked(
      this, [&](Connection& to) { return to.matcher.receive(true, tag, mask, buffer, context); });
}

Errc Endpoint::cancel_receive(std::uint64_t context) {
  return checked(this, [&](Connection& to) { return to.matcher.cancel(context); });
}

Errc Endpoint::post_active(std::span<const std::byte> header, std::span<const Slice> payload,
                           Post post) {
  return checked(this,
                 [&](Connection& to) { return to.send_queue.post_active(header, payload, post); });
}

Errc Endpoint::post_write(std::span<const Slice> source, const RemoteRegion& region,
                          std::uint64_t offset_bytes, Post post) {
  return checked(this, [&](Connection& to) {
    return to.send_queue.post_write(source, region, offset_bytes, post);
  });
}

Errc Endpoint::write_with_immediate(Slices source, const RemoteRegion& region,
                                    std::uint64_t offset_bytes, std::uint32_t immediate,
                                    Post post) {
  return post_checked(
      this, {OpKind::kWriteWithImmediate, post, source, {}, &region, offset_bytes, immediate});
}

Errc Endpoint::post_read(std::span<const Slice> destination, const RemoteRegion& region,
                         std::uint64_t offset_bytes, Post post) {
  return post_checked(this, {OpKind::kRead, post, destination, {}, &region, offset_bytes});
}

Errc Endpoint::write_batch(std::span<const BatchRange> ranges, Post post) {
  return checked(
      this, [&](Connection& to) { return to.send_queue.post_batch(OpKind::kWrite, ranges, post); });
}

Errc Endpoint::read_batch(std::span<const BatchRange> ranges, Post post) {
  return checked(
      this, [&](Connection& to) { return to.send_queue.post_batch(OpKind::kRead, ranges, post); });
}

Errc Endpoint::atomic_write(std::uint64_t value, const RemoteRegion& region,
                            std::uint64_t offset_bytes, Post post) {
  post.fence = true;
  return post_checked(this, {OpKind::kWriteWord, post, {}, {}, &region, offset_bytes, value});
}

Errc Endpoint::compare_swap(const RemoteRegion& region, std::uint64_t offset_bytes,
                            std::uint64_t expected, std::uint64_t desired, Post post) {
  const Atomic change{Atomic::Kind::kCompareSwap, desired, expected};
  return checked(this, [&](Connection& to) {
    return to.send_queue.post_atomic(change, region, offset_bytes, post);
  });
}

Errc Endpoint::fetch_add(const RemoteRegion& region, std::uint64_t offset_bytes,
                         std::uint64_t addend, Post post) {
  const Atomic change{Atomic::Kind::kFetchAdd, addend};
  return checked(this, [&](Connection& to) {
    return to.send_queue.post_atomic(change, region, offset_bytes, post);
  });
}

std::optional<std::uint64_t> Endpoint::try_compare_swap(const RemoteRegion& region,
                                                        std::uint64_t offset_bytes,
                                                        std::uint64_t expected,
                                                        std::uint64_t desired) {
  return try_checked(this, {Atomic::Kind::kCompareSwap, desired, expected}, region, offset_bytes);
}

std::optional<std::uint64_t> Endpoint::try_fetch_add(const RemoteRegion& region,
                                                     std::uint64_t offset_bytes,
                                                     std::uint64_t addend) {
  return try_checked(this, {Atomic::Kind::kFetchAdd, addend}, region, offset_bytes);
}

Errc Endpoint::flush(Post post) { return post_checked(this, {OpKind::kFlush, post}); }

Errc Endpoint::flush_persistent(const RemoteRegion& region, std::uint64_t offset_bytes,
                                std::uint64_t size_bytes, Post post) {
  return post_checked(this, {OpKind::kSync, post, {}, {}, &region, offset_bytes, size_bytes});
}

Errc Endpoint::prepare(const RemoteRegion& region) {
  return checked(this, [&](Connection& to) {
    if (!to.takes_posts()) return Errc::kDisconnected;
    to.rkeys.release(to.rkeys.acquire(region.key));
    return Errc::kOk;
  });
}

std::byte* Endpoint::borrow(const RemoteRegion& region, std::uint64_t offset_bytes,
                            std::size_t size_bytes, Access access) {
  return self(this).worker_.admit() && self(this).takes_posts()
             ? self(this).rkeys.borrow(region.key, offset_bytes, size_bytes, access)
             : nullptr;
}

Errc Endpoint::give_back(const RemoteRegion& region) {
  return self(this).worker_.admit() ? self(this).rkeys.give_back(region.key) : Errc::kDisconnected;
}

void Endpoint::close() {
  Connection& connection = self(this);
  if (!connection.worker_.admit()) return;
  connection.stop_keeping_messages();
  if (!connection.takes_posts()) return;
  connection.closing_ = true;
  if (connected()) connection.set_deadline(connection.options_.timeout);
  connection.schedule();
}

void Endpoint::abort() {
  if (!self(this).worker_.admit()) return;
  self(this).stop_keeping_messages();
  self(this).end(Errc::kCancelled);
}

std::uint64_t Endpoint::posted() const { return self(this).send_queue.posted(); }
std::uint64_t Endpoint::finished() const {
  const detail::SendQueue& queue = self(this).send_queue;
  const auto* large = queue.rendezvous.oldest();
  return large != nullptr ? std::min(large->sequence, queue.retired()) : queue.retired();
}

bool Endpoint::connected() const {
  return self(this).phase_ == detail::Phase::kOpen && !self(this).worker_.caller.inherited();
}
Limits Endpoint::limits() const {
  return {self(this).inline_bytes(), self(this).link_limits().one_sided};
}
std::span<const std::byte> Endpoint::peer_data() const { return self(this).peer().data; }
std::uint64_t Endpoint::peer_instance() const { return self(this).peer().instance; }
std::uint64_t Endpoint::client_id() const { return self(this).peer().client_id; }
const std::string& Endpoint::peer_address() const { return self(this).peer().address; }
const std::string& Endpoint::local_address() const { return self(this).peer().local_address; }
const std::string& Endpoint::key_name() const { return self(this).peer().key_name; }
Worker& Endpoint::worker() const { return self(this).worker_.worker; }
void Endpoint::set_handler(Handler& handler) { self(this).handler_ = &handler; }

std::optional<std::string> numeric_address(const Endpoint& endpoint) {
  const std::optional<os::IpAddress>& ip = self(&endpoint).handshake.resolved_ip();
  if (!ip) return std::nullopt;
  return fmt::format("{}://{}", self(&endpoint).domain().scheme, ip->to_string());
}

}  // namespace farblock::fabric
