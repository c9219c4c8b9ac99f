// What is behind the handles of workers and endpoints.
#pragma once

#include <list>

#include "capi/memory.h"

/// It is also its connection's Handler, which passes each event on to the C callbacks.
struct farblock_endpoint final : farblock::fabric::Handler {
  using Endpoint = farblock::fabric::Endpoint;

  void on_connected(Endpoint& from) override;
  void on_completion(Endpoint& from, const farblock::fabric::Completion& completion) override;
  void on_message(Endpoint& from, farblock::fabric::Message& message) override;
  void on_immediate(Endpoint& from, std::uint32_t immediate, std::size_t size_bytes) override;
  void on_error(Endpoint& from, const farblock::Error& error) override;
  /// Destroys this.
  void on_closed(Endpoint& from) override;

  Endpoint* endpoint = nullptr;
  void* user_data = nullptr;
  farblock_handler handler{};
  farblock_worker* worker = nullptr;
  std::list<farblock_endpoint>::iterator position;  ///< In its worker's `endpoints`.
};

struct farblock_worker {
  explicit farblock_worker(std::unique_ptr<farblock::fabric::Worker> made)
      : worker(std::move(made)) {}

  std::list<farblock_endpoint> endpoints;  ///< Handlers, so they outlive the worker.
  std::unique_ptr<farblock::fabric::Worker> worker;
  std::vector<farblock::fabric::BatchRange> batch;  ///< Room for the C++ form of one batch.
};

namespace farblock::capi {

/// Makes the handle of the endpoint that `start` connects or accepts with the Handler that it is
/// given. `worker` is used only if that succeeds.
template <typename Start>
Result<fabric::Endpoint*> add_endpoint(farblock_worker* worker, const farblock_handler* handler,
                                       void* user_data, farblock_endpoint** output,
                                       const Start& start) {
  // Allocated first: once the endpoint has its Handler, nothing may fail.
  std::list<farblock_endpoint> one(1);
  farblock_endpoint& handle = one.front();
  handle.handler = read_options(handler, "handler");
  handle.user_data = user_data;
  handle.worker = worker;
  handle.position = one.begin();
  Result<fabric::Endpoint*> started = start(handle);
  if (!started) return started;
  handle.endpoint = *started;
  worker->endpoints.splice(worker->endpoints.end(), one);
  set_if_wanted(output, &handle);
  return started;
}

}  // namespace farblock::capi
