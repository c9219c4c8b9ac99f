#include "capi/shared_endpoints.h"

namespace farblock::capi {
namespace {

using fabric::SharedEndpoint;

constexpr const char* kFlushRule = "an earlier silent call was wrong";

/// Runs `body`, which returns an operation's final status, as guard() does. If the operation has
/// failed with its connection, the message is the connection's, which has the cause.
template <typename Body>
farblock_status run_on(const farblock_shared_endpoint* endpoint, const char* function,
                       const char* rule, const Body& body) {
  const farblock_status status =
      guard(function, rule, [&] { return body(need_endpoint(endpoint)); });
  if (status == FARBLOCK_OK || endpoint == nullptr) return status;
  guard(function, [&] {
    const std::optional<Error> cause = endpoint_of(endpoint)->error();
    if (cause && static_cast<farblock_status>(cause->code) == status) report(*cause);
  });
  return status;
}

Errc wait_for_message(fabric::Pending pending, std::int64_t timeout_ns,
                      farblock_completion* completion) {
  const bool late = !pending.wait_for(std::chrono::nanoseconds(timeout_ns));
  if (late) pending.cancel();
  fabric::Completion ended = pending.wait();  // A message may have come meanwhile.
  if (late && ended.status == Errc::kCancelled) ended.status = Errc::kTimedOut;
  set_if_wanted(completion, to_completion(ended));
  return ended.status;
}

fabric::Post to_atomic_post(std::uint32_t flags, const std::uint64_t* old_value) {
  const fabric::Post post = to_post(0, flags);
  if (post.silent && old_value != nullptr) refuse("old_value", "must be NULL in a silent call");
  return post;
}

Errc wait_for_atomic(fabric::Pending pending, std::uint64_t* old_value) {
  const fabric::Completion ended = pending.wait();
  if (ended.status == Errc::kOk) set_if_wanted(old_value, ended.old_value);
  return ended.status;
}

std::optional<fabric::PoolMessage>& need_owned(const farblock_shared_message* message) {
  auto& owned =
      need(static_cast<SharedMessage*>(need(message, "message").internal), "internal").owned;
  if (!owned) refuse("message", "has been kept; use the kept one");
  return owned;
}

}  // namespace

extern "C" {

farblock_status farblock_shared_endpoint_share(const farblock_shared_endpoint* endpoint,
                                               farblock_shared_endpoint** other) {
  return guard(__func__, [&] {
    farblock_shared_endpoint*& made = cleared(other, "other");
    made = new_handle(need_endpoint(endpoint).share());
  });
}

farblock_status farblock_shared_endpoint_get_info(const farblock_shared_endpoint* endpoint,
                                                  farblock_connection_info* info) {
  return guard(__func__, [&] {
    const SharedEndpoint& from = need_endpoint(endpoint);
    farblock_connection_info to = to_connection_info(from, from.peer_data());
    to.peer_instance = from.peer_instance();
    need_output(info, "info").fill(to);
  });
}

farblock_status farblock_shared_endpoint_check(const farblock_shared_endpoint* endpoint) {
  return guard(__func__, [&] { return to_result(need_endpoint(endpoint).error()); });
}

void farblock_shared_endpoint_close(const farblock_shared_endpoint* endpoint) {
  if (endpoint != nullptr) guard(__func__, [&] { endpoint_of(endpoint)->close(); });
}

void farblock_shared_endpoint_abort(const farblock_shared_endpoint* endpoint) {
  if (endpoint != nullptr) guard(__func__, [&] { endpoint_of(endpoint)->abort(); });
}

void farblock_shared_endpoint_free(farblock_shared_endpoint* endpoint) {
  delete endpoint_of(endpoint);
}

farblock_status farblock_shared_endpoint_send(const farblock_shared_endpoint* endpoint,
                                              const farblock_slice* slices, size_t count,
                                              uint32_t flags) {
  return run_on(endpoint, __func__, kMessageRule, [&](const SharedEndpoint& to) {
    return to.send(SliceList(slices, count).get(), to_post(0, flags)).wait().status;
  });
}

farblock_status farblock_shared_endpoint_receive(const farblock_shared_endpoint* endpoint,
                                                 const farblock_slice* slices, size_t count,
                                                 int64_t timeout_ns,
                                                 farblock_completion* completion) {
  return run_on(endpoint, __func__, kMessageRule, [&](const SharedEndpoint& to) {
    return wait_for_message(to.receive(SliceList(slices, count).get()), timeout_ns, completion);
  });
}

farblock_status farblock_shared_endpoint_send_tagged(const farblock_shared_endpoint* endpoint,
                                                     uint64_t tag, const farblock_slice* slices,
                                                     size_t count, uint32_t flags) {
  return run_on(endpoint, __func__, kMessageRule, [&](const SharedEndpoint& to) {
    return to.send_tagged(tag, SliceList(slices, count).get(), to_post(0, flags)).wait().status;
  });
}

farblock_status farblock_shared_endpoint_receive_tagged(const farblock_shared_endpoint* endpoint,
                                                        uint64_t tag, uint64_t mask,
                                                        const farblock_slice* slices, size_t count,
                                                        int64_t timeout_ns,
                                                        farblock_completion* completion) {
  return run_on(endpoint, __func__, kMessageRule, [&](const SharedEndpoint& to) {
    return wait_for_message(to.receive_tagged(tag, mask, SliceList(slices, count).get()),
                            timeout_ns, completion);
  });
}

farblock_status farblock_shared_endpoint_send_active(const farblock_shared_endpoint* endpoint,
                                                     const void* header, size_t header_bytes,
                                                     const farblock_slice* slices, size_t count,
                                                     uint32_t flags) {
  return run_on(endpoint, __func__, kMessageRule, [&](const SharedEndpoint& to) {
    const auto head = bytes_of(header, header_bytes, "header");
    return to.send_active(head, SliceList(slices, count).get(), to_post(0, flags)).wait().status;
  });
}

farblock_status farblock_shared_endpoint_send_active_copy(const farblock_shared_endpoint* endpoint,
                                                          const void* header, size_t header_bytes,
                                                          const farblock_slice* slices,
                                                          size_t count) {
  return run_on(endpoint, __func__, kMessageRule, [&](const SharedEndpoint& to) {
    return to.send_active_copy(bytes_of(header, header_bytes, "header"),
                               SliceList(slices, count).get());
  });
}

farblock_status farblock_shared_message_accept(const farblock_shared_message* message,
                                               const farblock_slice* slices, size_t count) {
  return guard(__func__, kAcceptRule, [&] {
    return need_owned(message)->accept(SliceList(slices, count).get()).wait().status;
  });
}

farblock_status farblock_shared_message_keep(const farblock_shared_message* message,
                                             farblock_shared_message** kept) {
  return guard(__func__, [&] {
    farblock_shared_message*& made = cleared(kept, "kept");
    std::optional<fabric::PoolMessage>& original = need_owned(message);
    made = new SharedMessage(std::move(*original));
    original.reset();
  });
}

void farblock_shared_message_free(farblock_shared_message* kept) {
  delete static_cast<SharedMessage*>(kept);
}

farblock_status farblock_shared_endpoint_write(const farblock_shared_endpoint* endpoint,
                                               const farblock_slice* slices, size_t count,
                                               const farblock_remote_region* remote,
                                               uint64_t offset_bytes, uint32_t flags) {
  return run_on(endpoint, __func__, kAccessRule, [&](const SharedEndpoint& to) {
    const SliceList from(slices, count);
    return to.write(from.get(), need_remote(remote), offset_bytes, to_post(0, flags)).wait().status;
  });
}

farblock_status farblock_shared_endpoint_write_with_immediate(
    const farblock_shared_endpoint* endpoint, const farblock_slice* slices, size_t count,
    const farblock_remote_region* remote, uint64_t offset_bytes, uint32_t immediate,
    uint32_t flags) {
  return run_on(endpoint, __func__, kAccessRule, [&](const SharedEndpoint& to) {
    fabric::Pending pending =
        to.write_with_immediate(SliceList(slices, count).get(), need_remote(remote), offset_bytes,
                                immediate, to_post(0, flags));
    return pending.wait().status;
  });
}

farblock_status farblock_shared_endpoint_read(const farblock_shared_endpoint* endpoint,
                                              const farblock_slice* slices, size_t count,
                                              const farblock_remote_region* remote,
                                              uint64_t offset_bytes, uint32_t flags) {
  return run_on(endpoint, __func__, kAccessRule, [&](const SharedEndpoint& to) {
    const SliceList into(slices, count);
    return to.read(into.get(), need_remote(remote), offset_bytes, to_post(0, flags)).wait().status;
  });
}

farblock_status farblock_shared_endpoint_write_batch(const farblock_shared_endpoint* endpoint,
                                                     const farblock_batch_range* ranges,
                                                     size_t count, uint32_t flags) {
  return run_on(endpoint, __func__, kAccessRule, [&](const SharedEndpoint& to) {
    std::vector<fabric::BatchRange> room;
    return to.write_batch(to_batch(ranges, count, room), to_post(0, flags)).wait().status;
  });
}

farblock_status farblock_shared_endpoint_read_batch(const farblock_shared_endpoint* endpoint,
                                                    const farblock_batch_range* ranges,
                                                    size_t count, uint32_t flags) {
  return run_on(endpoint, __func__, kAccessRule, [&](const SharedEndpoint& to) {
    std::vector<fabric::BatchRange> room;
    return to.read_batch(to_batch(ranges, count, room), to_post(0, flags)).wait().status;
  });
}

farblock_status farblock_shared_endpoint_atomic_write(const farblock_shared_endpoint* endpoint,
                                                      const farblock_remote_region* remote,
                                                      uint64_t offset_bytes, uint64_t value,
                                                      uint32_t flags) {
  return run_on(endpoint, __func__, kWordRule, [&](const SharedEndpoint& to) {
    const fabric::Post post = to_post(0, flags);
    return to.atomic_write(value, need_remote(remote), offset_bytes, post).wait().status;
  });
}

farblock_status farblock_shared_endpoint_compare_swap(const farblock_shared_endpoint* endpoint,
                                                      const farblock_remote_region* remote,
                                                      uint64_t offset_bytes, uint64_t expected,
                                                      uint64_t desired, uint32_t flags,
                                                      uint64_t* old_value) {
  return run_on(endpoint, __func__, kWordRule, [&](const SharedEndpoint& to) {
    const fabric::Post post = to_atomic_post(flags, old_value);
    return wait_for_atomic(
        to.compare_swap(need_remote(remote), offset_bytes, expected, desired, post), old_value);
  });
}

farblock_status farblock_shared_endpoint_fetch_add(const farblock_shared_endpoint* endpoint,
                                                   const farblock_remote_region* remote,
                                                   uint64_t offset_bytes, uint64_t addend,
                                                   uint32_t flags, uint64_t* old_value) {
  return run_on(endpoint, __func__, kWordRule, [&](const SharedEndpoint& to) {
    const fabric::Post post = to_atomic_post(flags, old_value);
    return wait_for_atomic(to.fetch_add(need_remote(remote), offset_bytes, addend, post),
                           old_value);
  });
}

farblock_status farblock_shared_endpoint_flush(const farblock_shared_endpoint* endpoint,
                                               uint32_t flags) {
  return run_on(endpoint, __func__, kFlushRule, [&](const SharedEndpoint& to) {
    return to.flush(to_post(0, flags)).wait().status;
  });
}

farblock_status farblock_shared_endpoint_flush_persistent(const farblock_shared_endpoint* endpoint,
                                                          const farblock_remote_region* remote,
                                                          uint64_t offset_bytes,
                                                          uint64_t size_bytes, uint32_t flags) {
  return run_on(endpoint, __func__, kFlushRule, [&](const SharedEndpoint& to) {
    const fabric::Post post = to_post(0, flags);
    return to.flush_persistent(need_remote(remote), offset_bytes, size_bytes, post).wait().status;
  });
}

}  // extern "C"
}  // namespace farblock::capi
