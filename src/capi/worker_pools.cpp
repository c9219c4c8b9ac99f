// Worker pools, their servers and their handlers.
#include "capi/keys.h"
#include "capi/shared_endpoints.h"

struct farblock_worker_pool {
  farblock::fabric::WorkerPool pool;
};

struct farblock_server {
  farblock::fabric::PoolServer server;
};

namespace farblock::capi {
namespace {

/// Passes one connection's events on to the C callbacks.
class SharedHandler final : public fabric::PoolHandler {
 public:
  SharedHandler(const farblock_shared_handler& handler, void* user_data)
      : handler_(handler), user_data_(user_data) {
    set_unless_zero(fetch_limit_bytes, handler.fetch_limit_bytes);
  }
  SharedHandler(const SharedHandler&) = delete;

  ~SharedHandler() override {
    if (!owes_on_closed_ || handler_.on_closed == nullptr) return;
    guard("on_closed", [&] { handler_.on_closed(user_data_, nullptr); });
  }

  /// From now on the callback hears of the end even if the connection is never made, because
  /// `user_data` may need to be freed.
  void admit(void* user_data) {
    user_data_ = user_data;
    owes_on_closed_ = true;
  }

  void on_connected(const fabric::SharedEndpoint& endpoint) override {
    if (handler_.on_connected != nullptr) handler_.on_connected(user_data_, handle_of(endpoint));
  }

  void on_message(const fabric::SharedEndpoint& endpoint, fabric::PoolMessage message) override {
    if (handler_.on_message == nullptr) return;
    SharedMessage converted(std::move(message));
    handler_.on_message(user_data_, handle_of(endpoint), &converted);
  }

  void on_immediate(const fabric::SharedEndpoint& endpoint, std::uint32_t immediate,
                    std::size_t size_bytes) override {
    if (handler_.on_immediate == nullptr) return;
    handler_.on_immediate(user_data_, handle_of(endpoint), immediate, size_bytes);
  }

  void on_closed(const fabric::SharedEndpoint& endpoint) override {
    owes_on_closed_ = false;
    if (handler_.on_closed != nullptr) handler_.on_closed(user_data_, handle_of(endpoint));
  }

 private:
  const farblock_shared_handler handler_;
  void* user_data_;
  bool owes_on_closed_ = false;
};

Result<std::shared_ptr<fabric::PoolHandler>> answer_request(const farblock_serve_options& server,
                                                            const farblock_shared_handler& handler,
                                                            const fabric::Request& request) {
  auto made = std::make_shared<SharedHandler>(handler, server.user_data);
  if (server.on_request == nullptr) return made;
  farblock_connection_info peer = to_connection_info(request, request.private_data());
  peer.struct_size = sizeof peer;
  farblock_answer answer{.user_data = server.user_data};
  const farblock_status status = server.on_request(server.user_data, &peer, &answer);
  if (status != FARBLOCK_OK) {
    const Errc code = to_refusal(status);
    const std::string_view reason(answer.reason, strnlen(answer.reason, sizeof answer.reason));
    return tl::unexpected(Error{code, std::string(reason.empty() ? describe(code) : reason)});
  }
  made->admit(answer.user_data);
  if (answer.private_data_bytes > sizeof answer.private_data) {
    return tl::unexpected(Error{Errc::kInvalidArgument, "the server's private data is too long"});
  }
  const auto data = bytes_of(answer.private_data, answer.private_data_bytes, "private_data");
  made->private_data.assign(data.begin(), data.end());
  return made;
}

fabric::ServeOptions to_serve_options(const farblock_serve_options* given) {
  const farblock_serve_options from = read_options(given, "options");
  const farblock_shared_handler handler = read_options(from.handler, "handler");
  fabric::ServeOptions to{.endpoint = to_endpoint_options(from.endpoint, "endpoint")};
  to.on_request = [from, handler](const fabric::Request& request) {
    return answer_request(from, handler, request);
  };
  if (from.keys != nullptr) to.keys = from.keys->ring;
  return to;
}

}  // namespace

extern "C" {

farblock_status farblock_worker_pool_create(farblock_domain* domain,
                                            const farblock_worker_pool_options* options,
                                            farblock_worker_pool** pool) {
  return guard(__func__, [&] {
    farblock_worker_pool*& made = cleared(pool, "pool");
    const farblock_worker_pool_options from = read_options(options, "options");
    fabric::WorkerPoolOptions to;
    set_unless_zero(to.workers, from.workers);
    if (from.cpus != nullptr) to.cpus.assign(from.cpus, from.cpus + to.workers);
    return make_handle(fabric::WorkerPool::create(need(domain, "domain").domain, to), made);
  });
}

void farblock_worker_pool_free(farblock_worker_pool* pool) { delete pool; }

farblock_status farblock_worker_pool_serve(farblock_worker_pool* pool, const char* address,
                                           const farblock_serve_options* options,
                                           farblock_server** server) {
  return guard(__func__, [&] {
    farblock_server*& made = cleared(server, "server");
    const fabric::WorkerPool& on = need(pool, "pool").pool;
    return make_handle(on.serve(or_empty(address), to_serve_options(options)), made);
  });
}

const char* farblock_server_address(const farblock_server* server) {
  return guard_value<const char*>(__func__, nullptr,
                                  [&] { return need(server, "server").server.address().c_str(); });
}

void farblock_server_close(farblock_server* server) { delete server; }

farblock_status farblock_worker_pool_connect(farblock_worker_pool* pool, const char* address,
                                             const farblock_shared_handler* handler,
                                             void* user_data,
                                             const farblock_connect_options* options,
                                             farblock_shared_endpoint** endpoint) {
  return guard(__func__, [&] {
    farblock_shared_endpoint*& made = cleared(endpoint, "endpoint");
    const fabric::WorkerPool& from = need(pool, "pool").pool;
    const char* to = text_of(address, "address");
    const fabric::ConnectOptions how = to_connect_options(options);
    std::shared_ptr<fabric::PoolHandler> events;
    if (handler != nullptr) {
      events = std::make_shared<SharedHandler>(read_options(handler, "handler"), user_data);
    }
    auto connected = events ? from.connect_with_handler(to, events, how) : from.connect(to, how);
    if (connected) made = new_handle(std::move(*connected));
    return connected;
  });
}

}  // extern "C"
}  // namespace farblock::capi
