// The ucx provider over real UCX, for what the conformance suite cannot reach through the core.
#include <poll.h>
#include <sys/wait.h>
#include <ucs/debug/log_def.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <thread>

#include "support/testing.h"
#include "ucx/recorder.h"

namespace farblock::fabric {
extern "C" const Provider farblock_provider_v2;
}

namespace farblock::fabric::ucx {
namespace {

using test::must;

// In a guest with an RDMA link, the tests run over that. Elsewhere UCX emulates their puts.
os::IpAddress own_address() {
  const char* rdma = std::getenv("GUEST_RDMA_ADDR");
  return must(os::parse_ip(rdma != nullptr ? rdma : "127.0.0.1", 0));
}

std::unique_ptr<ProviderDomain> open_domain(const DomainOptions& options = {}) {
  const os::IpAddress near = own_address();
  return must(farblock_provider_v2.open({&near, 1}, options));
}

struct End {
  Recorder events;
  std::unique_ptr<Link> link;

  Posted say(std::string_view head) { return link->send({}, {.head = bytes_of_text(head)}); }
};

struct Memory {
  Memory(ProviderDomain& domain, std::size_t size_bytes, Access access) : bytes(size_bytes) {
    head.registration = must(domain.register_memory(bytes, {.access = access}));
  }
  Slice slice(std::size_t offset_bytes, std::size_t size_bytes) {
    return {bytes.data() + offset_bytes, size_bytes, &head};
  }

  std::vector<std::byte> bytes;
  detail::RegionHead head;
};

enum class By : std::uint8_t { kSocket, kWorkerAddress };

class UcxLinks : public ::testing::TestWithParam<By> {
 protected:
  UcxLinks() {
    const ProviderAddress where =
        GetParam() == By::kSocket ? ProviderAddress{.ip = own_address()} : ProviderAddress{};
    listener = must(server->listen(where, [&](auto one) { arrived.push_back(std::move(one)); }));
  }

  // Sleeps whenever every worker agrees to, so a lost wake-up ends the test.
  static bool run(const std::vector<ProviderWorker*>& workers, const std::function<bool()>& done) {
    for (const TimePoint limit = os::now() + std::chrono::seconds(30); os::now() < limit;) {
      if (done()) return true;
      std::vector<pollfd> armed;
      for (ProviderWorker* worker : workers) {
        worker->submit();
        const bool worked = worker->poll();
        worker->submit();
        if (!worked && worker->arm()) armed.push_back({worker->fd(), POLLIN, 0});
      }
      if (armed.size() == workers.size() && ::poll(armed.data(), armed.size(), 15'000) == 0) break;
    }
    return false;
  }
  bool run(const std::function<bool()>& done) {
    return run({client.get(), server.get(), other.get()}, done);
  }

  std::unique_ptr<Incoming> call(End& caller) {
    caller.link = must(client->connect(listener->address(), {}, caller.events));
    if (!run([&] { return !arrived.empty(); })) throw std::runtime_error("nobody arrived");
    return std::move(std::exchange(arrived, {}).front());
  }

  // Until each has heard from the other.
  void greet(End& one, End& two) {
    for (End* end : {&one, &two}) {
      ASSERT_TRUE(run([&] { return end->say("hello") != Posted::kBusy; }));
    }
    ASSERT_TRUE(run([&] { return !one.events.heads.empty() && !two.events.heads.empty(); }));
    one.events.heads.clear();
    two.events.heads.clear();
  }

  void join(End& caller, End& callee, ProviderWorker& taker) {
    callee.link = must(taker.adopt(call(caller), callee.events));
    greet(caller, callee);
  }

  std::unique_ptr<ProviderDomain> domain = open_domain();
  std::unique_ptr<ProviderWorker> client = must(domain->create_worker());
  std::unique_ptr<ProviderWorker> server = must(domain->create_worker());
  std::unique_ptr<ProviderWorker> other = must(domain->create_worker());
  std::vector<std::unique_ptr<Incoming>> arrived;
  std::unique_ptr<ProviderListener> listener;
  End a;
  End b;
};

INSTANTIATE_TEST_SUITE_P(, UcxLinks, ::testing::Values(By::kSocket, By::kWorkerAddress),
                         [](const auto& by) {
                           return by.param == By::kSocket ? "socket" : "worker_address";
                         });

TEST_P(UcxLinks, a_link_that_another_worker_took_outlives_the_listeners_worker) {
  auto incoming = call(a);
  std::thread([&] { b.link = must(other->adopt(std::move(incoming), b.events)); }).join();
  greet(a, b);
  listener.reset();
  server.reset();
  ASSERT_EQ(a.say("still here"), Posted::kDone);
  ASSERT_TRUE(run({client.get(), other.get()}, [&] { return !b.events.heads.empty(); }));
  EXPECT_FALSE(a.events.error);
}

TEST_P(UcxLinks, it_is_one_sided_only_with_a_device) {
  join(a, b, *other);
  EXPECT_EQ(a.link->limits().one_sided, std::getenv("GUEST_RDMA_ADDR") != nullptr);
  EXPECT_EQ(b.link->limits().one_sided, a.link->limits().one_sided);
}

TEST_P(UcxLinks, closing_one_link_delivers_its_frames_and_spares_the_others) {
  End c;
  End d;
  auto first = call(a);
  d.link = must(server->adopt(call(c), d.events));
  b.link = must(server->adopt(std::move(first), b.events));
  greet(a, b);
  greet(c, d);
  ASSERT_EQ(b.say("last words"), Posted::kDone);
  b.link->close();
  ASSERT_TRUE(run([&] { return a.events.error.has_value(); }));
  EXPECT_EQ(a.events.heads, std::vector<std::string>{"last words"});
  EXPECT_TRUE(test::failed_with(*a.events.error, Errc::kDisconnected, "closed"));
  a.link->close();
  ASSERT_TRUE(run([&] { return a.events.drained && b.events.drained; }));
  greet(c, d);
}

TEST_P(UcxLinks, dropping_a_connection_on_another_thread_refuses_it) {
  std::thread([incoming = call(a)]() mutable { incoming.reset(); }).join();
  ASSERT_TRUE(run([&] { return a.events.error.has_value(); }));
  EXPECT_EQ(a.events.error->code, Errc::kRefused);
}

TEST_P(UcxLinks, a_connection_may_outlive_its_listener_and_worker) {
  auto incoming = call(a);
  listener.reset();
  server.reset();
  incoming.reset();
  if (GetParam() == By::kSocket) {
    ASSERT_TRUE(run({client.get()}, [&] { return a.events.error.has_value(); }));
    EXPECT_EQ(a.events.error->code, Errc::kRefused);
  }
  a.link->close();
  EXPECT_TRUE(run({client.get()}, [&] { return a.events.drained; }));
}

TEST_P(UcxLinks, a_listener_that_has_closed_refuses) {
  const ProviderAddress where = std::exchange(listener, nullptr)->address();
  a.link = must(client->connect(where, {}, a.events));
  ASSERT_TRUE(run([&] { return a.events.error.has_value(); }));
  EXPECT_EQ(a.events.error->code, Errc::kRefused);
}

TEST_P(UcxLinks, only_links_by_socket_have_a_local_address_and_a_caller_can_choose_its_own) {
  const auto source = must(other->listen({.ip = own_address()}, [](auto) {}))->address().ip;
  a.link = must(client->connect(listener->address(), source, a.events));
  ASSERT_TRUE(run([&] { return !arrived.empty(); }));
  b.link = must(server->adopt(std::move(arrived.front()), b.events));
  greet(a, b);
  const auto text = [](const std::optional<os::IpAddress>& address) {
    return address ? address->to_string() : "";
  };
  EXPECT_EQ(text(a.link->local_address()), GetParam() == By::kSocket ? text(source) : "");
  EXPECT_EQ(text(b.link->local_address()), text(listener->address().ip));
}

TEST_P(UcxLinks, a_source_that_no_interface_has_is_refused_at_once) {
  const auto holder = must(other->listen({.ip = own_address()}, [](auto) {}));
  const os::IpAddress source = must(os::parse_ip("127.0.0.2", 0));
  EXPECT_TRUE(test::failed_with(client->connect(holder->address(), source, a.events),
                                Errc::kNotFound, "cannot connect from 127.0.0.2"));
}

TEST_P(UcxLinks, a_source_port_that_is_in_use_is_named) {
  const auto holder = must(other->listen({.ip = own_address()}, [](auto) {}));
  a.link = must(client->connect(holder->address(), holder->address().ip, a.events));
  ASSERT_TRUE(run([&] { return a.events.error.has_value(); }));
  EXPECT_TRUE(a.events.error->message.starts_with("cannot connect from"))
      << a.events.error->message;
}

TEST_P(UcxLinks, a_call_to_a_worker_that_is_gone_can_be_given_up) {
  const ProviderAddress where = listener->address();
  listener.reset();
  server.reset();
  auto link = client->connect(where, {}, a.events);
  if (!link) {
    EXPECT_EQ(link.error().code, Errc::kRefused);
    return;
  }
  a.link = std::move(*link);
  a.link->close();
  EXPECT_TRUE(run({client.get()}, [&] { return a.events.drained; }));
}

// A caller sends its request only when it polls. By then UCX has accepted its TCP connection.
TEST_P(UcxLinks, a_request_that_arrives_after_its_listener_has_closed_is_refused) {
  a.link = must(client->connect(listener->address(), {}, a.events));
  b.link = must(other->connect(listener->address(), {}, b.events));
  ASSERT_TRUE(run({other.get(), server.get()}, [&] { return !arrived.empty(); }));
  listener.reset();
  ASSERT_TRUE(run([&] { return a.events.error.has_value(); }));
  EXPECT_EQ(a.events.error->code, Errc::kRefused);
  EXPECT_EQ(arrived.size(), 1);
}

// A new connection has an event queued for it, and the number of its closed socket soon belongs to
// another worker; see async_pause.h.
TEST_P(UcxLinks, threads_close_and_open_connections_at_the_same_time) {
  const bool cheap = GetParam() == By::kSocket && std::getenv("GUEST_RDMA_ADDR") == nullptr;
  std::atomic<int> calling = cheap ? 4 : 2;
  const auto call_and_hang_up = [&, where = listener->address()] {
    const auto caller = must(domain->create_worker());
    for (int round = 0; round < (cheap ? 20 : 1); ++round) {
      std::vector<End> ends(cheap ? 16 : 2);
      for (End& end : ends) end.link = must(caller->connect(where, {}, end.events));
      for (End& end : ends) end.link->close();
      EXPECT_TRUE(run({caller.get()}, [&] {
        return std::ranges::all_of(ends, [](const End& end) { return end.events.drained; });
      }));
    }
    --calling;
  };
  std::vector<std::jthread> threads(calling);
  for (std::jthread& thread : threads) thread = std::jthread(call_and_hang_up);
  while (calling != 0) {
    if (!server->poll()) std::this_thread::yield();
    arrived.clear();
  }
}

// UCX's emulation of a get needs the owner to poll. A device does not.
TEST_P(UcxLinks, with_a_device_a_read_needs_nothing_of_the_owner) {
  constexpr std::size_t kBytes = 65536;
  join(a, b, *server);
  Memory source(*domain, kBytes, Access::kRead);
  Memory target(*domain, kBytes, Access::kLocal);
  std::ranges::copy(test::random_bytes(kBytes, 1), source.bytes.begin());
  const auto exported = b.link->export_region(*source.head.registration);
  const auto region = must(a.link->import_region(exported->rkey, kBytes, Access::kRead));
  std::vector polled = {client.get()};
  if (!a.link->limits().one_sided) polled.push_back(server.get());

  const Slice slice = target.slice(0, kBytes);
  ASSERT_EQ(a.link->read({}, {{&slice, 1}, kBytes, region.get(), 0}), Posted::kPending);
  ASSERT_TRUE(run(polled, [&] { return a.events.done == 1; }));
  EXPECT_EQ(target.bytes, source.bytes);
}

TEST_P(UcxLinks, a_receiver_that_does_not_poll_stops_the_sender_and_loses_nothing) {
  join(a, b, *server);
  const std::vector<std::byte> payload(a.link->limits().frame_payload_bytes);
  const Slice slice(payload.data(), payload.size());
  std::size_t sent = 0;
  for (int refusals = 0; refusals < 100; client->submit(), client->poll()) {
    const std::string head = std::to_string(sent);
    const Frame frame{bytes_of_text(head), {}, {&slice, 1}, payload.size()};
    refusals = a.link->send({}, frame) == Posted::kBusy ? refusals + 1 : (++sent, 0);
    ASSERT_LT(sent * payload.size(), std::size_t{64} << 20);
  }
  a.events.writable = false;
  ASSERT_TRUE(run([&] { return a.events.writable && b.events.heads.size() == sent; }));
  for (std::size_t n = 0; n < sent; ++n) ASSERT_EQ(b.events.heads[n], std::to_string(n));
}

// When a worker ends, UCX logs each request that has not come back to its pool.
TEST_P(UcxLinks, closing_with_messages_stuck_leaks_no_request) {
  join(a, b, *server);
  const std::vector<std::byte> payload(a.link->limits().frame_payload_bytes);
  const Slice slice(payload.data(), payload.size());
  const Frame frame{{}, {}, {&slice, 1}, payload.size()};
  for (int refusals = 0; refusals < 100; client->submit(), client->poll()) {
    refusals = a.link->send({}, frame) == Posted::kBusy ? refusals + 1 : 0;
  }
  std::string lines;
  auto logging = open_domain({.log = [&](LogLevel, std::string_view line) { lines += line; }});
  a.link->close();
  ASSERT_TRUE(run({client.get()}, [&] { return a.events.drained; }));
  a.link.reset();
  client.reset();
  logging.reset();
  EXPECT_EQ(lines.find("not returned"), std::string::npos) << lines;
}

TEST_P(UcxLinks, pairs_of_a_write_and_a_frame_share_one_message_which_follows_the_writes) {
  constexpr std::size_t kPairs = 32;
  constexpr std::size_t kBytes = 20'000;
  join(a, b, *other);
  Memory source(*domain, kPairs * kBytes, Access::kLocal);
  Memory target(*domain, kPairs * kBytes, Access::kWrite);
  const auto pattern = test::random_bytes(source.bytes.size(), 1);
  std::copy(pattern.begin(), pattern.end(), source.bytes.begin());
  const auto exported = b.link->export_region(*target.head.registration);
  const auto region = must(a.link->import_region(exported->rkey, pattern.size(), Access::kWrite));
  b.events.after_frame = [&] {
    EXPECT_EQ(std::memcmp(target.bytes.data(), pattern.data(), b.events.heads.size() * kBytes), 0);
  };

  const std::uint64_t doorbells = client->counters.doorbells;
  std::size_t pending = 0;
  for (std::size_t n = 0; n < kPairs; ++n) {
    const Slice slice = source.slice(n * kBytes, kBytes);
    const Posted posted = a.link->write({}, {{&slice, 1}, kBytes, region.get(), n * kBytes});
    ASSERT_NE(posted, Posted::kBusy);
    pending += posted == Posted::kPending ? 1 : 0;
    ASSERT_EQ(a.say("written"), Posted::kDone);
  }
  ASSERT_TRUE(run([&] { return b.events.heads.size() == kPairs && a.events.done == pending; }));
  EXPECT_EQ(client->counters.doorbells - doorbells, kPairs + 1);
}

TEST_P(UcxLinks, frames_that_were_not_submitted_are_dropped_with_the_work) {
  join(a, b, *server);
  ASSERT_EQ(a.say("damaged"), Posted::kDone);
  a.link->drop_work();
  a.link->close();
  ASSERT_TRUE(run([&] { return b.events.error.has_value(); }));
  EXPECT_EQ(b.events.error->code, Errc::kDisconnected);
  EXPECT_TRUE(b.events.heads.empty());
}

TEST_P(UcxLinks, an_rkey_is_refused_if_it_is_cut_or_for_another_link_or_size) {
  End c;
  End d;
  join(a, b, *server);
  join(c, d, *server);
  Memory memory(*domain, 4096, Access::kRead);
  const auto exported = b.link->export_region(*memory.head.registration);
  const auto refuses = [](End& end, Bytes rkey, std::size_t size_bytes) {
    return test::failed_with(end.link->import_region(rkey, size_bytes, Access::kRead),
                             Errc::kProtocol, "key");
  };
  EXPECT_NE(must(a.link->import_region(exported->rkey, 4096, Access::kRead)), nullptr);
  EXPECT_TRUE(refuses(a, exported->rkey, 8192));
  EXPECT_TRUE(refuses(c, exported->rkey, 4096));
  for (std::size_t cut = 0; cut < exported->rkey.size(); ++cut) {
    EXPECT_TRUE(refuses(a, Bytes(exported->rkey).first(cut), 4096)) << cut;
  }
  Memory local(*domain, 4096, Access::kLocal);
  EXPECT_EQ(b.link->export_region(*local.head.registration), nullptr);
}

TEST_P(UcxLinks, once_drained_a_peer_that_missed_the_close_cannot_write) {
  constexpr std::size_t kBytes = 65536;
  join(a, b, *server);
  Memory source(*domain, kBytes, Access::kLocal);
  Memory target(*domain, kBytes, Access::kWrite);
  std::fill(source.bytes.begin(), source.bytes.end(), std::byte{1});
  auto exported = b.link->export_region(*target.head.registration);
  const auto region = must(a.link->import_region(exported->rkey, kBytes, Access::kWrite));
  EXPECT_FALSE(target.head.registration->revoke());

  b.link->close();
  ASSERT_TRUE(run({server.get()}, [&] { return b.events.drained; }));
  exported.reset();
  EXPECT_TRUE(target.head.registration->revoke());

  const Slice slice = source.slice(0, kBytes);
  ASSERT_NE(a.link->write({}, {{&slice, 1}, kBytes, region.get(), 0}), Posted::kBusy);
  ASSERT_TRUE(run([&] { return a.events.error.has_value(); }));
  a.link->close();
  ASSERT_TRUE(run([&] { return a.events.drained; }));
  EXPECT_EQ(target.bytes, std::vector<std::byte>(kBytes));
}

TEST(Ucx, a_cut_or_altered_worker_address_is_refused_at_once) {
  const auto domain = open_domain();
  const auto worker = must(domain->create_worker());
  const std::string whole = must(worker->listen({}, [](auto) {}))->address().path;
  Recorder events;
  for (std::size_t at = 0; at < whole.size(); ++at) {
    std::string altered = whole;
    altered[at] = whole[at] == '0' ? '1' : '0';
    for (const std::string& text : {altered, whole.substr(0, at)}) {
      EXPECT_TRUE(test::failed_with(worker->connect({.path = text}, {}, events),
                                    Errc::kInvalidArgument, "cut short or altered"));
    }
  }
}

TEST(Ucx, a_child_of_fork_is_refused_a_domain_while_its_parent_has_one) {
  const auto domain = open_domain();
  const os::IpAddress near = own_address();
  const pid_t child = fork();
  if (child == 0) {
    const auto own = farblock_provider_v2.open({&near, 1}, {});
    _exit(test::failed_with(own, Errc::kUnsupported, "fork") ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

TEST(Ucx, leaves_no_signal_handler_and_logs_through_the_callback) {
  std::string lines;
  const auto domain = open_domain({.log = [&](LogLevel, std::string_view line) { lines += line; }});
  for (const int signal : {SIGHUP, SIGILL}) {  // Sanitizers have the others.
    struct sigaction action {};
    sigaction(signal, nullptr, &action);
    EXPECT_TRUE(action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) << signal;
  }
  ucs_log_dispatch(__FILE__, __LINE__, "", UCS_LOG_LEVEL_WARN, &ucs_global_opts.log_component,
                   "%d lanes", 3);
  EXPECT_NE(lines.find("ucx trusts its network"), std::string::npos) << lines;
  EXPECT_NE(lines.find("UCX: 3 lanes"), std::string::npos) << lines;
}

}  // namespace
}  // namespace farblock::fabric::ucx
