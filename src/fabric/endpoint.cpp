// Endpoint's calls, passed to the parts of its Connection.
#include "fabric/connection.h"
#include "fabric/op_shortcuts.h"

namespace farblock::fabric {

using detail::Connection;
using detail::OpKind;

namespace {

Connection& self(Endpoint* endpoint) { return *static_cast<Connection*>(endpoint); }
const Connection& self(const Endpoint* endpoint) {
  return *static_cast<const Connection*>(endpoint);
}

}  // namespace

Errc Endpoint::send(Slices data, Post post) {
  return self(this).ops.post({OpKind::kSend, post, data});
}

Errc Endpoint::receive(Slices buffer, std::uint64_t context) {
  return self(this).inbox.receive(false, 0, 0, buffer, context);
}

Errc Endpoint::send_tagged(std::uint64_t tag, Slices data, Post post) {
  return self(this).ops.post({.kind = OpKind::kTagged, .post = post, .slices = data, .value = tag});
}

Errc Endpoint::receive_tagged(std::uint64_t tag, std::uint64_t mask, Slices buffer,
                              std::uint64_t context) {
  return self(this).inbox.receive(true, tag, mask, buffer, context);
}

Errc Endpoint::cancel_receive(std::uint64_t context) { return self(this).inbox.cancel(context); }

Errc Endpoint::send_active(std::span<const std::byte> header, Slices payload, Post post) {
  return self(this).ops.post_active(header, payload, post);
}

Errc Endpoint::write(Slices source, const RemoteRegion& region, std::uint64_t offset_bytes,
                     Post post) {
  return self(this).ops.post_write(source, region, offset_bytes, post);
}

Errc Endpoint::write_with_immediate(Slices source, const RemoteRegion& region,
                                    std::uint64_t offset_bytes, std::uint32_t immediate,
                                    Post post) {
  return self(this).ops.post(
      {OpKind::kWriteWithImmediate, post, source, {}, &region, offset_bytes, immediate});
}

Errc Endpoint::read(Slices destination, const RemoteRegion& region, std::uint64_t offset_bytes,
                    Post post) {
  return self(this).ops.post({OpKind::kRead, post, destination, {}, &region, offset_bytes});
}

Errc Endpoint::atomic_write(std::uint64_t value, const RemoteRegion& region,
                            std::uint64_t offset_bytes, Post post) {
  post.fence = true;
  return self(this).ops.post({OpKind::kWriteWord, post, {}, {}, &region, offset_bytes, value});
}

Errc Endpoint::flush(Post post) { return self(this).ops.post({OpKind::kFlush, post}); }

Errc Endpoint::flush_persistent(const RemoteRegion& region, std::uint64_t offset_bytes,
                                std::uint64_t size_bytes, Post post) {
  return self(this).ops.post({OpKind::kSync, post, {}, {}, &region, offset_bytes, size_bytes});
}

Errc Endpoint::prepare(const RemoteRegion& region) {
  if (!self(this).takes_posts()) return Errc::kDisconnected;
  self(this).keys.release(self(this).keys.acquire(region.key));
  return Errc::kOk;
}

std::byte* Endpoint::borrow(const RemoteRegion& region, std::uint64_t offset_bytes,
                            std::size_t size_bytes, Access access) {
  return self(this).takes_posts()
             ? self(this).keys.borrow(region.key, offset_bytes, size_bytes, access)
             : nullptr;
}

Errc Endpoint::give_back(const RemoteRegion& region) {
  return self(this).keys.give_back(region.key);
}

void Endpoint::close() { self(this).close_gracefully(); }
void Endpoint::abort() { self(this).end(Errc::kCancelled); }

std::uint64_t Endpoint::posted() const { return self(this).ops.posted(); }
std::uint64_t Endpoint::finished() const {
  const detail::Offers::Offered* offered = self(this).offers.oldest();
  const std::uint64_t retired = self(this).ops.retired();
  return offered != nullptr ? std::min(offered->sequence, retired) : retired;
}

bool Endpoint::connected() const { return self(this).state_ == Connection::State::kOpen; }
Limits Endpoint::limits() const {
  return {self(this).inline_bytes(), self(this).link_limits().one_sided};
}
std::span<const std::byte> Endpoint::peer_data() const { return self(this).peer_data_; }
std::uint64_t Endpoint::peer_instance() const { return self(this).peer_instance_; }
std::uint64_t Endpoint::client_id() const { return self(this).client_id_; }
const std::string& Endpoint::peer_address() const { return self(this).peer_address_; }
const std::string& Endpoint::key_name() const { return self(this).key_name_; }
Worker& Endpoint::worker() const { return self(this).worker_.worker; }
void Endpoint::set_handler(Handler& handler) { self(this).handler_ = &handler; }

}  // namespace farblock::fabric
