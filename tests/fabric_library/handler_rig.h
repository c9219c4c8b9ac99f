// A pool's server and client, whose handlers a test puts together from functions.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "farblock/fabric_pool.h"
#include "library_test.h"

namespace farblock::fabric {

/// Passes values from handlers to the test, or back. Thread: any.
template <typename T>
class Channel {
 public:
  void put(T value) {
    const std::lock_guard lock(mutex_);
    values_.push_back(std::move(value));
    changed_.notify_all();
  }

  /// Ends the test if nothing comes.
  T take() {
    std::unique_lock lock(mutex_);
    if (!changed_.wait_for(lock, std::chrono::seconds(60), [this] { return !values_.empty(); })) {
      throw std::runtime_error("a handler was never called");
    }
    T oldest = std::move(values_.front());
    values_.pop_front();
    return oldest;
  }

  std::size_t size() {
    const std::lock_guard lock(mutex_);
    return values_.size();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<T> values_;
};

/// Each function is optional.
struct Script {
  std::function<void(const SharedEndpoint&)> connected{};
  std::function<void(const SharedEndpoint&, PoolMessage&)> message{};
  std::function<void(std::uint32_t, std::size_t)> immediate{};
  std::function<void(const SharedEndpoint&)> closed{};
};

class Scripted final : public PoolHandler {
 public:
  explicit Scripted(Script script) : script_(std::move(script)) {}

  void on_connected(const SharedEndpoint& peer) override {
    if (script_.connected) script_.connected(peer);
  }
  void on_message(const SharedEndpoint& peer, PoolMessage message) override {
    if (script_.message) script_.message(peer, message);
  }
  void on_immediate(const SharedEndpoint&, std::uint32_t value, std::size_t size_bytes) override {
    if (script_.immediate) script_.immediate(value, size_bytes);
  }
  void on_closed(const SharedEndpoint& peer) override {
    if (script_.closed) script_.closed(peer);
  }

 private:
  Script script_;
};

inline void echo(const SharedEndpoint& peer, PoolMessage& message) {
  EXPECT_OK(peer.send_active_copy(message.header(), message.payload()));
}

/// What a handler uses must outlive it, so a test ends with stop() if its scripts use its
/// variables.
class HandlerRig : public LibraryTest {
 protected:
  using Ending = std::optional<Error>;

  void TearDown() override { stop(); }

  void stop() {
    client.reset();
    server.reset();
  }

  /// Every connection of the server gets a handler of its own with `script`.
  void serve(const Script& script, const EndpointOptions& options = {}) {
    const auto on_request = [script](const Request&) { return std::make_shared<Scripted>(script); };
    server = test::must(server_pool->serve(place(), {on_request, options}));
  }

  /// A client whose messages go to `answers`.
  SharedEndpoint new_client() {
    return test::must(client_pool.connect_with_handler(
        server->address(), std::make_shared<Scripted>(Script{.message = keep_in(answers)}),
        patient));
  }

  static decltype(Script::message) keep_in(Channel<PoolMessage>& channel) {
    return [&channel](const SharedEndpoint&, PoolMessage& message) {
      channel.put(std::move(message));
    };
  }
  decltype(Script::closed) note_ending() {
    return [this](const SharedEndpoint& peer) { endings.put(peer.error()); };
  }

  void say(std::string_view text) { EXPECT_OK(client->send_active_copy(bytes_of_text(text))); }
  std::string next_answer() { return std::string(text_of(answers.take().header())); }

  Channel<PoolMessage> answers;
  Channel<PoolMessage> kept;
  Channel<Ending> endings;
  Channel<std::string> notes;
  std::optional<WorkerPool> server_pool =
      test::must(WorkerPool::create(server_domain, {.workers = 2}));
  WorkerPool client_pool = test::must(WorkerPool::create(client_domain));
  std::optional<PoolServer> server;
  std::optional<SharedEndpoint> client;
};

}  // namespace farblock::fabric
