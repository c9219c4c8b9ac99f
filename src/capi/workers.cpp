#include "capi/workers.h"

#include "capi/connections.h"

void farblock_endpoint::on_connected(Endpoint& /*from*/) {
  if (handler.on_connected != nullptr) handler.on_connected(user_data, this);
}

void farblock_endpoint::on_completion(Endpoint& /*from*/,
                                      const farblock::fabric::Completion& completion) {
  if (handler.on_completion == nullptr) return;
  const farblock_completion converted = farblock::capi::to_completion(completion);
  handler.on_completion(user_data, this, &converted);
}

void farblock_endpoint::on_message(Endpoint& /*from*/, farblock::fabric::Message& message) {
  if (handler.on_message == nullptr) return;
  const farblock_message converted = farblock::capi::to_message(message);
  handler.on_message(user_data, this, &converted);
}

void farblock_endpoint::on_immediate(Endpoint& /*from*/, std::uint32_t immediate,
                                     std::size_t size_bytes) {
  if (handler.on_immediate != nullptr) handler.on_immediate(user_data, this, immediate, size_bytes);
}

void farblock_endpoint::on_error(Endpoint& /*from*/, const farblock::Error& error) {
  if (handler.on_error == nullptr) return;
  handler.on_error(user_data, this, static_cast<farblock_status>(error.code),
                   error.message.c_str());
}

void farblock_endpoint::on_closed(Endpoint& /*from*/) {
  std::list<farblock_endpoint> ending;  // It frees this even if the callback throws.
  ending.splice(ending.end(), worker->endpoints, position);
  if (handler.on_closed != nullptr) handler.on_closed(user_data, this);
}

namespace farblock::capi {
extern "C" {

farblock_status farblock_worker_create(farblock_domain* domain, farblock_worker** worker) {
  return guard(__func__, [&] {
    farblock_worker*& made = cleared(worker, "worker");
    return make_handle(fabric::Worker::create(need(domain, "domain").domain), made);
  });
}

void farblock_worker_free(farblock_worker* worker) { delete worker; }

farblock_status farblock_worker_submit(farblock_worker* worker) {
  return guard(__func__, [&] { need(worker, "worker").worker->submit(); });
}

farblock_status farblock_worker_poll(farblock_worker* worker, bool* worked) {
  set_if_wanted(worked, false);
  return guard(__func__, [&] { set_if_wanted(worked, need(worker, "worker").worker->poll()); });
}

farblock_status farblock_worker_wait(farblock_worker* worker, int64_t timeout_ns, bool* worked) {
  set_if_wanted(worked, false);
  return guard(__func__, [&] {
    const std::chrono::nanoseconds timeout(timeout_ns);
    set_if_wanted(worked, need(worker, "worker").worker->wait(timeout));
  });
}

int farblock_worker_fd(const farblock_worker* worker) {
  return guard_value(__func__, -1, [&] { return need(worker, "worker").worker->fd(); });
}

farblock_status farblock_worker_arm(farblock_worker* worker, bool* may_sleep) {
  return guard(__func__, [&] {
    bool& armed = cleared(may_sleep, "may_sleep");
    armed = need(worker, "worker").worker->arm();
  });
}

farblock_status farblock_worker_post(farblock_worker* worker, void (*task)(void* user_data),
                                     void* user_data) {
  return guard(__func__, [&] {
    need(task, "task");
    need(worker, "worker").worker->post([task, user_data] { task(user_data); });
  });
}

farblock_status farblock_worker_get_counters(const farblock_worker* worker,
                                             farblock_counters* counters) {
  return guard(__func__, [&] {
    const fabric::Counters from = need(worker, "worker").worker->counters();
    need_output(counters, "counters")
        .fill({.work_requests = from.work_requests,
               .doorbells = from.doorbells,
               .signalled = from.signalled,
               .writes = from.writes,
               .reads = from.reads,
               .copied_bytes = from.copied_bytes});
  });
}

farblock_status farblock_worker_connect(farblock_worker* worker, const char* address,
                                        const farblock_handler* handler, void* user_data,
                                        const farblock_connect_options* options,
                                        farblock_endpoint** endpoint) {
  set_if_wanted(endpoint, nullptr);
  return guard(__func__, [&] {
    fabric::Worker& from = *need(worker, "worker").worker;
    return add_endpoint(worker, handler, user_data, endpoint, [&](fabric::Handler& events) {
      return from.connect(text_of(address, "address"), events, to_connect_options(options));
    });
  });
}

farblock_status farblock_endpoint_get_info(const farblock_endpoint* endpoint,
                                           farblock_connection_info* info) {
  return guard(__func__, [&] {
    const fabric::Endpoint& from = *need(endpoint, "endpoint").endpoint;
    farblock_connection_info to = to_connection_info(from, from.peer_data());
    to.peer_instance = from.peer_instance();
    to.inline_bytes = static_cast<std::uint32_t>(from.limits().inline_bytes);
    to.flags = flag_if(from.connected(), FARBLOCK_CONNECTION_OPEN) |
               flag_if(from.limits().one_sided, FARBLOCK_CONNECTION_ONE_SIDED);
    need_output(info, "info").fill(to);
  });
}

farblock_worker* farblock_endpoint_worker(const farblock_endpoint* endpoint) {
  return guard_value<farblock_worker*>(__func__, nullptr,
                                       [&] { return need(endpoint, "endpoint").worker; });
}

farblock_status farblock_endpoint_set_handler(farblock_endpoint* endpoint,
                                              const farblock_handler* handler, void* user_data) {
  return guard(__func__, [&] {
    need(endpoint, "endpoint").handler = read_options(handler, "handler");
    endpoint->user_data = user_data;
  });
}

void farblock_endpoint_close(farblock_endpoint* endpoint) {
  if (endpoint != nullptr) guard(__func__, [&] { endpoint->endpoint->close(); });
}

void farblock_endpoint_abort(farblock_endpoint* endpoint) {
  if (endpoint != nullptr) guard(__func__, [&] { endpoint->endpoint->abort(); });
}

}  // extern "C"
}  // namespace farblock::capi
