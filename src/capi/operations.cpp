// What an endpoint posts: messages, reads, writes, batches, atomics and flushes.
#include "capi/connections.h"
#include "capi/workers.h"

namespace farblock::capi {
namespace {

using fabric::Endpoint;

/// Runs `body` on the handle's Endpoint, as guard() does.
template <typename Body>
[[gnu::always_inline]] inline farblock_status post_on(farblock_endpoint* endpoint,
                                                      const char* function, const char* rule,
                                                      const Body& body) {
  return guard(function, rule, [&] { return body(*need(endpoint, "endpoint").endpoint); });
}

/// The same for an atomic that is done at once, or not at all.
template <typename Body>
[[gnu::always_inline]] inline bool try_on(farblock_endpoint* endpoint, const char* function,
                                          uint64_t* old_value, const Body& body) {
  return guard_value(function, false, [&] {
    const std::optional<std::uint64_t> found = body(*need(endpoint, "endpoint").endpoint);
    set_if_wanted(old_value, found.value_or(0));
    return found.has_value();
  });
}

struct OwnedMessage : farblock_message {
  explicit OwnedMessage(const fabric::Message& original) : owned(original) {
    farblock_message::operator=(to_message(owned));
  }

  fabric::Message owned;
};

fabric::Message& need_message(const farblock_message* message) {
  return need(static_cast<fabric::Message*>(need(message, "message").internal), "internal");
}

}  // namespace

extern "C" {

farblock_status farblock_endpoint_send(farblock_endpoint* endpoint, const farblock_slice* slices,
                                       size_t count, uint64_t context, uint32_t flags) {
  return post_on(endpoint, __func__, kMessageRule, [&](Endpoint& to) {
    return to.send(SliceList(slices, count).get(), to_post(context, flags));
  });
}

farblock_status farblock_endpoint_receive(farblock_endpoint* endpoint, const farblock_slice* slices,
                                          size_t count, uint64_t context) {
  return post_on(endpoint, __func__, kMessageRule,
                 [&](Endpoint& to) { return to.receive(SliceList(slices, count).get(), context); });
}

farblock_status farblock_endpoint_send_tagged(farblock_endpoint* endpoint, uint64_t tag,
                                              const farblock_slice* slices, size_t count,
                                              uint64_t context, uint32_t flags) {
  return post_on(endpoint, __func__, kMessageRule, [&](Endpoint& to) {
    return to.send_tagged(tag, SliceList(slices, count).get(), to_post(context, flags));
  });
}

farblock_status farblock_endpoint_receive_tagged(farblock_endpoint* endpoint, uint64_t tag,
                                                 uint64_t mask, const farblock_slice* slices,
                                                 size_t count, uint64_t context) {
  return post_on(endpoint, __func__, kMessageRule, [&](Endpoint& to) {
    return to.receive_tagged(tag, mask, SliceList(slices, count).get(), context);
  });
}

farblock_status farblock_endpoint_cancel_receive(farblock_endpoint* endpoint, uint64_t context) {
  return post_on(endpoint, __func__, nullptr,
                 [&](Endpoint& to) { return to.cancel_receive(context); });
}

farblock_status farblock_worker_receive_tagged(farblock_worker* worker, uint64_t tag, uint64_t mask,
                                               const farblock_slice* slices, size_t count,
                                               uint64_t context) {
  return guard(__func__, kMessageRule, [&] {
    fabric::Worker& to = *need(worker, "worker").worker;
    return to.receive_tagged(tag, mask, SliceList(slices, count).get(), context);
  });
}

farblock_status farblock_worker_cancel_receive(farblock_worker* worker, uint64_t context) {
  return guard(__func__, [&] { return need(worker, "worker").worker->cancel_receive(context); });
}

farblock_status farblock_endpoint_send_active(farblock_endpoint* endpoint, const void* header,
                                              size_t header_bytes, const farblock_slice* slices,
                                              size_t count, uint64_t context, uint32_t flags) {
  return post_on(endpoint, __func__, kMessageRule, [&](Endpoint& to) {
    return to.send_active(bytes_of(header, header_bytes, "header"), SliceList(slices, count).get(),
                          to_post(context, flags));
  });
}

farblock_status farblock_message_accept(const farblock_message* message,
                                        const farblock_slice* slices, size_t count,
                                        uint64_t context) {
  return guard(__func__, kAcceptRule, [&] {
    return need_message(message).accept(SliceList(slices, count).get(), context);
  });
}

farblock_status farblock_message_keep(const farblock_message* message, farblock_message** kept) {
  return guard(__func__, [&] {
    farblock_message*& made = cleared(kept, "kept");
    made = new OwnedMessage(need_message(message));
  });
}

void farblock_message_free(farblock_message* kept) { delete static_cast<OwnedMessage*>(kept); }

farblock_status farblock_endpoint_write(farblock_endpoint* endpoint, const farblock_slice* slices,
                                        size_t count, const farblock_remote_region* remote,
                                        uint64_t offset_bytes, uint64_t context, uint32_t flags) {
  return post_on(endpoint, __func__, kAccessRule, [&](Endpoint& to) {
    return to.write(SliceList(slices, count).get(), need_remote(remote), offset_bytes,
                    to_post(context, flags));
  });
}

farblock_status farblock_endpoint_write_with_immediate(farblock_endpoint* endpoint,
                                                       const farblock_slice* slices, size_t count,
                                                       const farblock_remote_region* remote,
                                                       uint64_t offset_bytes, uint32_t immediate,
                                                       uint64_t context, uint32_t flags) {
  return post_on(endpoint, __func__, kAccessRule, [&](Endpoint& to) {
    return to.write_with_immediate(SliceList(slices, count).get(), need_remote(remote),
                                   offset_bytes, immediate, to_post(context, flags));
  });
}

farblock_status farblock_endpoint_read(farblock_endpoint* endpoint, const farblock_slice* slices,
                                       size_t count, const farblock_remote_region* remote,
                                       uint64_t offset_bytes, uint64_t context, uint32_t flags) {
  return post_on(endpoint, __func__, kAccessRule, [&](Endpoint& to) {
    return to.read(SliceList(slices, count).get(), need_remote(remote), offset_bytes,
                   to_post(context, flags));
  });
}

farblock_status farblock_endpoint_write_batch(farblock_endpoint* endpoint,
                                              const farblock_batch_range* ranges, size_t count,
                                              uint64_t context, uint32_t flags) {
  return post_on(endpoint, __func__, kAccessRule, [&](Endpoint& to) {
    return to.write_batch(to_batch(ranges, count, endpoint->worker->batch),
                          to_post(context, flags));
  });
}

farblock_status farblock_endpoint_read_batch(farblock_endpoint* endpoint,
                                             const farblock_batch_range* ranges, size_t count,
                                             uint64_t context, uint32_t flags) {
  return post_on(endpoint, __func__, kAccessRule, [&](Endpoint& to) {
    return to.read_batch(to_batch(ranges, count, endpoint->worker->batch), to_post(context, flags));
  });
}

farblock_status farblock_endpoint_atomic_write(farblock_endpoint* endpoint,
                                               const farblock_remote_region* remote,
                                               uint64_t offset_bytes, uint64_t value,
                                               uint64_t context, uint32_t flags) {
  return post_on(endpoint, __func__, kWordRule, [&](Endpoint& to) {
    return to.atomic_write(value, need_remote(remote), offset_bytes, to_post(context, flags));
  });
}

farblock_status farblock_endpoint_compare_swap(farblock_endpoint* endpoint,
                                               const farblock_remote_region* remote,
                                               uint64_t offset_bytes, uint64_t expected,
                                               uint64_t desired, uint64_t context, uint32_t flags) {
  return post_on(endpoint, __func__, kWordRule, [&](Endpoint& to) {
    return to.compare_swap(need_remote(remote), offset_bytes, expected, desired,
                           to_post(context, flags));
  });
}

farblock_status farblock_endpoint_fetch_add(farblock_endpoint* endpoint,
                                            const farblock_remote_region* remote,
                                            uint64_t offset_bytes, uint64_t addend,
                                            uint64_t context, uint32_t flags) {
  return post_on(endpoint, __func__, kWordRule, [&](Endpoint& to) {
    return to.fetch_add(need_remote(remote), offset_bytes, addend, to_post(context, flags));
  });
}

bool farblock_endpoint_try_compare_swap(farblock_endpoint* endpoint,
                                        const farblock_remote_region* remote, uint64_t offset_bytes,
                                        uint64_t expected, uint64_t desired, uint64_t* old_value) {
  return try_on(endpoint, __func__, old_value, [&](Endpoint& to) {
    return to.try_compare_swap(need_remote(remote), offset_bytes, expected, desired);
  });
}

bool farblock_endpoint_try_fetch_add(farblock_endpoint* endpoint,
                                     const farblock_remote_region* remote, uint64_t offset_bytes,
                                     uint64_t addend, uint64_t* old_value) {
  return try_on(endpoint, __func__, old_value, [&](Endpoint& to) {
    return to.try_fetch_add(need_remote(remote), offset_bytes, addend);
  });
}

farblock_status farblock_endpoint_flush(farblock_endpoint* endpoint, uint64_t context,
                                        uint32_t flags) {
  return post_on(endpoint, __func__, nullptr,
                 [&](Endpoint& to) { return to.flush(to_post(context, flags)); });
}

farblock_status farblock_endpoint_flush_persistent(farblock_endpoint* endpoint,
                                                   const farblock_remote_region* remote,
                                                   uint64_t offset_bytes, uint64_t size_bytes,
                                                   uint64_t context, uint32_t flags) {
  return post_on(endpoint, __func__, nullptr, [&](Endpoint& to) {
    return to.flush_persistent(need_remote(remote), offset_bytes, size_bytes,
                               to_post(context, flags));
  });
}

farblock_status farblock_endpoint_prepare(farblock_endpoint* endpoint,
                                          const farblock_remote_region* remote) {
  return post_on(endpoint, __func__, nullptr,
                 [&](Endpoint& to) { return to.prepare(need_remote(remote)); });
}

uint64_t farblock_endpoint_posted(const farblock_endpoint* endpoint) {
  return guard_value<uint64_t>(__func__, 0,
                               [&] { return need(endpoint, "endpoint").endpoint->posted(); });
}

uint64_t farblock_endpoint_finished(const farblock_endpoint* endpoint) {
  return guard_value<uint64_t>(__func__, 0,
                               [&] { return need(endpoint, "endpoint").endpoint->finished(); });
}

}  // extern "C"
}  // namespace farblock::capi
