// Listeners, and the requests that they give.
#include <map>
#include <mutex>

#include "capi/connections.h"
#include "capi/keys.h"
#include "capi/workers.h"

struct farblock_listener {
  farblock::fabric::Listener listener;
};

struct farblock_request {
  farblock::fabric::Request request;
  farblock_worker* worker;
  std::optional<farblock_key> key;
};

namespace farblock::capi {
namespace {

/// The handles of the workers that have had a listener's connections, since a Request names only
/// the C++ object. Thread: any.
class WorkerHandles {
 public:
  fabric::Worker& add(farblock_worker& handle) {
    const std::lock_guard lock(mutex_);
    handles_[handle.worker.get()] = &handle;
    return *handle.worker;
  }

  farblock_worker* find(const fabric::Worker& worker) {
    const std::lock_guard lock(mutex_);
    return handles_.at(&worker);
  }

 private:
  std::mutex mutex_;
  std::map<const fabric::Worker*, farblock_worker*> handles_;
};

fabric::ListenOptions to_listen_options(const farblock_listen_options* given,
                                        farblock_worker& own) {
  const farblock_listen_options from = read_options(given, "options");
  need(from.on_request, "on_request");
  const auto workers = std::make_shared<WorkerHandles>();
  workers->add(own);

  fabric::ListenOptions to{.socket_group = or_empty(from.socket_group)};
  to.on_request = [from, workers](fabric::Request request) {
    farblock_worker* worker = workers->find(request.worker());
    std::optional<farblock_key> key;
    if (const std::optional<Key>& proved = request.key()) key = {*proved};
    from.on_request(from.user_data, new farblock_request{std::move(request), worker, key});
  };
  if (from.place != nullptr) {
    to.place = [from, workers, &own]() -> fabric::Worker& {
      farblock_worker* chosen = from.place(from.user_data);
      return workers->add(chosen != nullptr ? *chosen : own);
    };
  }
  if (from.on_turned_away != nullptr) {
    to.on_turned_away = [from](Errc code) {
      from.on_turned_away(from.user_data, static_cast<farblock_status>(code));
    };
  }
  if (from.keys != nullptr) to.keys = from.keys->ring;
  set_unless_zero(to.timeout, from.timeout_ms);
  set_unless_zero(to.max_unauthenticated, from.max_unauthenticated);
  set_unless_zero(to.socket_mode, from.socket_mode);
  return to;
}

}  // namespace

extern "C" {

farblock_status farblock_worker_listen(farblock_worker* worker, const char* address,
                                       const farblock_listen_options* options,
                                       farblock_listener** listener) {
  return guard(__func__, [&] {
    farblock_listener*& made = cleared(listener, "listener");
    const fabric::ListenOptions how = to_listen_options(options, need(worker, "worker"));
    fabric::Worker& on = *worker->worker;
    return make_handle(address != nullptr ? on.listen(address, how) : on.listen(how), made);
  });
}

const char* farblock_listener_address(const farblock_listener* listener) {
  return guard_value<const char*>(
      __func__, nullptr, [&] { return need(listener, "listener").listener.address().c_str(); });
}

void farblock_listener_close(farblock_listener* listener) { delete listener; }

farblock_status farblock_request_get_info(const farblock_request* request,
                                          farblock_connection_info* info) {
  return guard(__func__, [&] {
    const fabric::Request& from = need(request, "request").request;
    need_output(info, "info").fill(to_connection_info(from, from.private_data()));
  });
}

const farblock_key* farblock_request_key(const farblock_request* request) {
  return guard_value<const farblock_key*>(__func__, nullptr, [&] {
    const std::optional<farblock_key>& key = need(request, "request").key;
    return key ? &*key : nullptr;
  });
}

farblock_worker* farblock_request_worker(const farblock_request* request) {
  return guard_value<farblock_worker*>(__func__, nullptr,
                                       [&] { return need(request, "request").worker; });
}

farblock_status farblock_request_accept(farblock_request* request, const farblock_handler* handler,
                                        void* user_data, const farblock_endpoint_options* options,
                                        farblock_endpoint** endpoint) {
  const std::unique_ptr<farblock_request> owned(request);
  set_if_wanted(endpoint, nullptr);
  return guard(__func__, [&] {
    farblock_request& from = need(request, "request");
    return add_endpoint(from.worker, handler, user_data, endpoint, [&](fabric::Handler& events) {
      return from.request.accept(events, to_endpoint_options(options, "options"));
    });
  });
}

farblock_status farblock_request_reject(farblock_request* request, farblock_status status,
                                        const char* reason) {
  const std::unique_ptr<farblock_request> owned(request);
  return guard(__func__, [&] {
    const Errc code = to_refusal(status);
    need(request, "request").request.reject(text_of(reason, "reason"), code);
    if (static_cast<farblock_status>(code) != status) {
      refuse("status", "is not the code of an error, so the peer got FARBLOCK_REFUSED");
    }
  });
}

}  // extern "C"
}  // namespace farblock::capi
