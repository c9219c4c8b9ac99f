// Mistakes for which a call has no error to return. Each aborts the program, and is named.
#include <future>
#include <thread>

#include "farblock/fabric_pool.h"
#include "farblock/fabric_session.h"
#include "library_test.h"

namespace farblock::fabric {
namespace {

using test::must;

/// A death test's child must make its own objects, since those of its parent only give errors.
class Aborts : public ::testing::Test {
 protected:
  void SetUp() override { GTEST_FLAG_SET(death_test_style, "threadsafe"); }
  static Domain domain() { return must(Domain::open("shm")); }
};

template <typename Handle, typename Use>
void use_after_move(Handle handle, Use use) {
  const Handle taken = std::move(handle);
  static_cast<void>(use(handle));  // NOLINT(bugprone-use-after-move)
}

/// Runs `mistake` from inside a worker's poll().
void in_a_poll(const Domain& domain, const std::function<void(Node&)>& mistake) {
  Node node(domain);
  node.worker->post([&] { mistake(node); });
  node.worker->poll();
}

SharedEndpoint connected_to_itself(const Domain& domain) {
  const WorkerPool pool = must(WorkerPool::create(domain));
  const PoolListener listener = must(pool.listen(""));
  const auto accepted = std::async([&] { return listener.accept(std::chrono::seconds(30)); });
  return must(pool.connect(listener.address(), {.timeout = std::chrono::seconds(30)}));
}

TEST_F(Aborts, a_handle_that_was_moved_from_is_named) {
  const auto address = [](const auto& listener) { return listener.address(); };
  EXPECT_DEATH(use_after_move(must(BufferPool::create(domain(), 1, 8)),
                              [](const BufferPool& pool) { return pool.take(); }),
               "misuse: a BufferPool was used after it had been moved from");
  EXPECT_DEATH(use_after_move(must(ServerSession::listen(domain(), "")), address),
               "misuse: a Session was used after");
  EXPECT_DEATH(use_after_move(must(must(WorkerPool::create(domain())).listen("")), address),
               "misuse: a PoolListener was used after");
  const ServeOptions serving{[](const Request&) { return std::make_shared<PoolHandler>(); }};
  EXPECT_DEATH(use_after_move(must(must(WorkerPool::create(domain())).serve("", serving)), address),
               "misuse: a PoolServer was used after");
  EXPECT_DEATH(
      use_after_move(Node(domain()).listen("shm", {.on_request = [](Request) {}}), address),
      "misuse: a Listener was used after");
  EXPECT_DEATH(use_after_move(connected_to_itself(domain()),
                              [](const SharedEndpoint& endpoint) { return endpoint.flush(); }),
               "misuse: a SharedEndpoint was used after");
}

TEST_F(Aborts, a_second_thread_in_a_worker_or_its_endpoint_is_named) {
  const auto polls = [](Node& node) { std::jthread([&] { node.worker->poll(); }).join(); };
  EXPECT_DEATH(in_a_poll(domain(), polls), "misuse: .* two threads at once");
  const auto posts = [](Node& node) {
    Handler handler;
    Endpoint* const endpoint = must(node.worker->connect("shm:/nonexistent/socket", handler));
    std::jthread([&] { static_cast<void>(endpoint->flush()); }).join();
  };
  EXPECT_DEATH(in_a_poll(domain(), posts), "misuse: .* two threads at once");
}

TEST_F(Aborts, a_handler_that_polls_or_destroys_its_worker_is_named) {
  EXPECT_DEATH(in_a_poll(domain(), [](Node& node) { node.worker->poll(); }),
               "misuse: a fabric Worker was polled from one of its own handlers");
  EXPECT_DEATH(in_a_poll(domain(), [](Node& node) { node.worker.reset(); }),
               "misuse: a fabric Worker was destroyed from one of its own handlers");
}

TEST_F(Aborts, a_handler_may_call_exit_although_its_worker_or_session_is_static) {
  const auto from_worker = [&] {
    static const Node node(domain());
    node.worker->post([] { std::exit(7); });
    node.worker->poll();
  };
  EXPECT_EXIT(from_worker(), ::testing::ExitedWithCode(7), "");
  const auto from_session = [&] {
    static ClientSession session = must(ClientSession::create(domain()));
    std::promise<void> started;
    session.post([&] {
      started.get_future().wait();
      std::exit(7);
    });
    must(session.start());
    started.set_value();
    for (;;) pause();
  };
  EXPECT_EXIT(from_session(), ::testing::ExitedWithCode(7), "");
}

TEST_F(Aborts, a_pools_handler_may_call_exit_although_its_server_is_static) {
  const auto from_pool = [&] {
    static const WorkerPool pool = must(WorkerPool::create(domain()));
    static std::optional<PoolServer> server;
    std::promise<void> started;
    const auto on_request = [&](const Request&) -> std::shared_ptr<PoolHandler> {
      started.get_future().wait();
      std::exit(7);
    };
    server = must(pool.serve("", {on_request}));
    const std::string address = server->address();
    started.set_value();
    static_cast<void>(must(WorkerPool::create(domain())).connect(address));
    for (;;) pause();
  };
  EXPECT_EXIT(from_pool(), ::testing::ExitedWithCode(7), "");
}

TEST_F(Aborts, a_worker_may_pass_from_one_thread_to_another) {
  const Node node(domain());
  int tasks = 0;
  for (int turn = 0; turn < 2; ++turn) {
    node.worker->post([&] { ++tasks; });
    std::jthread([&] { node.worker->poll(); }).join();
    node.worker->poll();
  }
  EXPECT_EQ(tasks, 2);
}

}  // namespace
}  // namespace farblock::fabric
