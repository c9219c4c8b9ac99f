// Peers that speak the protocol badly, or not at all: first to a target, then to a Disk.
#include <cstring>
#include <future>

#include "os/fd.h"
#include "raw_peer.h"

namespace farblock::test {
namespace {

ON_EACH_TRANSPORT(RawInitiator);

TEST_P(RawInitiator, a_wrong_greeting_is_refused_with_its_cause) {
  serve(listen, "ram");
  protocol::Hello newer = hello(Role::kControl);
  newer.version = 2;
  EXPECT_TRUE(failed_with(greet(bytes_of(newer)), Errc::kUnsupported, "version 2"));
  EXPECT_TRUE(failed_with(greet({}), Errc::kProtocol, "block protocol"));
  EXPECT_TRUE(failed_with(greet(bytes_of(hello(Role{9}))), Errc::kUnsupported, "role 9"));
  EXPECT_TRUE(failed_with(greet(bytes_of(hello(Role::kQueue, 1, 1))), Errc::kDisconnected));
  EXPECT_TRUE(failed_with(greet(bytes_of(hello(Role::kQueue, attach(), UINT32_MAX))),
                          Errc::kInvalidArgument, "depth"));
  EXPECT_TRUE(target_log.shows("version 2"));
}

TEST_P(RawInitiator, a_step_out_of_order_is_told_both_steps_and_changes_nothing) {
  serve(listen, "ram");
  Wire& control = connect(bytes_of(hello(Role::kControl)));
  EXPECT_TRUE(failed_with(control.ask(attach_request(0)), Errc::kProtocol,
                          "received attach, but expected query"));
  EXPECT_TRUE(failed_with(control.ask({.step = Step{77}}), Errc::kUnsupported, "step 77"));
  ASSERT_OK(control.ask({.step = Step::kQuery}));
  EXPECT_TRUE(failed_with(control.ask({.step = Step::kAttach}), Errc::kProtocol, "malformed"));
  EXPECT_TRUE(failed_with(control.ask(attach_request(1U << 31)), Errc::kUnsupported, "flags"));
  Control longer = attach_request(0);
  longer.body.resize(longer.body.size() + 16);
  ASSERT_OK(control.ask(longer));
  EXPECT_TRUE(failed_with(control.ask({.step = Step::kDetach}), Errc::kProtocol,
                          "received detach, but expected drain"));
  EXPECT_OK(control.ask({.step = Step::kDrain}));
  EXPECT_OK(control.ask({.step = Step::kDetach}));
  EXPECT_TRUE(target_log.shows("received detach, but expected drain"));
}

TEST_P(RawInitiator, a_malformed_control_message_ends_only_its_connection) {
  serve(listen, "ram");
  Disk disk = open();
  const protocol::ControlHeader lying{1, 0, 1, 1000, 0};
  for (const Bytes header : {bytes_of(lying), bytes_of(lying).first(3)}) {
    Wire& control = connect(bytes_of(hello(Role::kControl)));
    control.send(header);
    EXPECT_TRUE(control.ends());
  }
  EXPECT_TRUE(target_log.shows("malformed"));
  EXPECT_OK(disk.flush());
  EXPECT_TRUE(client_log.lines_with("lost").empty());
}

TEST_P(RawInitiator, a_peer_that_never_attaches_is_dropped) {
  settings.control_timeout = 500ms;
  serve(listen, "ram");
  EXPECT_TRUE(connect(bytes_of(hello(Role::kControl))).ends());
  EXPECT_TRUE(target_log.shows("did not attach"));
}

TEST_P(RawInitiator, a_silent_writer_loses_its_claim) {
  settings.silence_timeout = 1s;
  serve(listen, "ram");
  attach();
  ASSERT_TRUE(target_log.shows("silent"));
  EXPECT_OK(Disk::open(address(), options()));
}

TEST_P(RawInitiator, a_bad_request_fails_alone) {
  serve(listen, "file");
  Wire& queue = open_queue(attach());
  const fabric::Region source_only = must(domain.allocate(kBlock, fabric::Access::kRead));
  queue.send(bytes_of(
      protocol::RegionBinding{.index = 2, .descriptor = source_only.remote().serialize()}));
  for (const block::Op kind : {block::Op::kRead, block::Op::kWrite}) {
    EXPECT_EQ(result_of(queue, request(kind, {0, kBlock, 1})), Errc::kInvalidArgument);
    EXPECT_EQ(result_of(queue, request(kind, {0, kBlock, UINT64_MAX})), Errc::kInvalidArgument);
    EXPECT_EQ(result_of(queue, request(kind, {1, kBlock, 0})), Errc::kInvalidArgument);
    EXPECT_EQ(result_of(queue, request(kind, {UINT32_MAX, kBlock, 0})), Errc::kInvalidArgument);
    EXPECT_EQ(result_of(queue, request(kind, {0, 512, 0})), Errc::kInvalidArgument);
    for (const std::uint16_t count : {2, 200, 60000}) {
      OneSegment cut_short = request(kind);
      cut_short.request.segment_count = count;
      EXPECT_EQ(result_of(queue, cut_short), Errc::kInvalidArgument);
    }
  }
  EXPECT_EQ(result_of(queue, request(block::Op::kRead, {2, kBlock, 0})), Errc::kAccessDenied);
  EXPECT_EQ(result_of(queue, request(block::Op{99})), Errc::kUnsupported);
  EXPECT_EQ(result_of(queue, request(block::Op::kWrite), Data(100)), Errc::kInvalidArgument);
  EXPECT_EQ(result_of(queue, request(block::Op::kWrite, {2, kBlock, 0})), Errc::kOk);
  EXPECT_EQ(result_of(queue, request(block::Op::kRead)), Errc::kOk);
  EXPECT_TRUE(target_log.shows("by raw on volume v failed"));
}

TEST_P(RawInitiator, a_reader_cannot_write) {
  serve(listen, "ram");
  std::memset(memory.data(), 1, kBlock);
  Wire& queue = open_queue(attach(0));
  EXPECT_EQ(result_of(queue, request(block::Op::kWrite)), Errc::kReadOnly);
  EXPECT_EQ(result_of(queue, request(block::Op::kWrite), Data(kBlock, std::byte{1})),
            Errc::kReadOnly);
  EXPECT_EQ(result_of(queue, request(block::Op::kRead)), Errc::kOk);
  EXPECT_EQ(memory.data()[0], std::byte{0});
}

TEST_P(RawInitiator, a_malformed_message_ends_only_its_queue) {
  serve_faulty(listen);
  const std::uint64_t session = attach();
  Wire& bystander = open_queue(session);
  const auto is_ended_by = [&](const std::vector<Bytes>& messages, std::string_view cause) {
    Wire& queue = open_queue(session, 1);
    for (const Bytes message : messages) queue.send(message);
    EXPECT_TRUE(queue.ends());
    EXPECT_TRUE(target_log.shows(cause));
    faulty->resume();
  };
  const OneSegment reading = request(block::Op::kRead);
  fabric::RemoteRegion forged = memory.remote();
  ++forged.key.secret;
  const protocol::RegionBinding forgery{.descriptor = forged.serialize()};
  is_ended_by({bytes_of(reading).first(5)}, "too short");
  is_ended_by({bytes_of(forgery).first(30)}, "name is malformed");
  is_ended_by({bytes_of(protocol::RegionBinding{.index = protocol::kMaxRegions})},
              "at most 4096 regions");
  is_ended_by({bytes_of(forgery), bytes_of(reading)}, "key is wrong");
  faulty->stall(1);
  is_ended_by({bytes_of(reading), bytes_of(reading)}, "than its depth");
  faulty->stall(1);
  is_ended_by({bytes_of(reading), bytes_of(forgery)}, "replaced a region");
  EXPECT_EQ(result_of(bystander, reading), Errc::kOk);
}

class RawTarget : public RawPeer {
 protected:
  RawTarget() {
    listener =
        must(worker->listen(listen, {.on_request = [this](fabric::Request request) {
                              if (!answers) return unanswered.push_back(std::move(request));
                              Wire& wire = wires.emplace_back(*worker);
                              wire.endpoint =
                                  must(request.accept(wire, {.private_data = bytes_of(greeting)}));
                            }}));
  }

  // Serves connections until `action`, on another thread, is done.
  template <typename T>
  T finish(std::future<T> action) {
    Wire(*worker).pump([&] { return action.wait_for(0s) == std::future_status::ready; });
    return action.get();
  }

  std::future<Result<Disk>> start_opening(std::chrono::milliseconds timeout = 20s) {
    DiskOptions chosen = options(false);
    chosen.control_timeout = timeout;
    return std::async(std::launch::async,
                      [this, chosen] { return Disk::open(listener->address() + "/v", chosen); });
  }

  Wire& wire(std::size_t index) {
    Wire(*worker).pump([&] { return wires.size() > index; });
    return wires.at(index);
  }

  template <typename Body>
  static Control reply_to(Control request, const Body& body) {
    request.set_body(body);
    return request;
  }

  // Answers the query and the attach on a new control connection.
  void admit(std::size_t index) {
    wire(index).send(reply_to(wire(index).next_control(), described));
    wire(index).send(reply_to(wire(index).next_control(), protocol::Attached{5 + index, 0, 1, 0}));
  }

  Disk open_admitted(std::chrono::milliseconds timeout = 20s) {
    auto opening = start_opening(timeout);
    admit(wires.size());
    return must(finish(std::move(opening)));
  }

  Queue open_queue_of(Disk& disk) {
    return must(finish(std::async(std::launch::async, [&] { return disk.open_queue(1); })));
  }

  void vanish() {
    unanswered.clear();
    listener.reset();
    worker.reset();
  }

  const protocol::VolumeDescriptor described{kVolumeBytes, 1, 512, 0, kMiB, 1, 1, 4, 4, 0};
  protocol::Hello greeting = hello(Role::kControl);
  bool answers = true;
  std::vector<fabric::Request> unanswered;
  std::optional<fabric::Listener> listener;
};
ON_EACH_TRANSPORT(RawTarget);

TEST_P(RawTarget, an_older_one_has_only_data_and_no_snapshot) {
  auto opening = start_opening();
  wire(0).send(reply_to(wire(0).next_control(), described));
  wire(0).send(reply_to(wire(0).next_control(), protocol::Attached{5, 0, 1, 0}));
  Disk disk = must(finish(std::move(opening)));
  EXPECT_EQ(must(disk.extents(512, kMiB)).data, (std::vector<Extent>{{512, kMiB}}));

  auto refused = std::async(std::launch::async, [&] {
    return Disk::open(listener->address() + "/v", {.control_timeout = 20s, .snapshot = true});
  });
  wire(1).send(reply_to(wire(1).next_control(), described));
  EXPECT_TRUE(failed_with(finish(std::move(refused)), Errc::kUnsupported, "too old"));
  listener.reset();
  worker.reset();
}

TEST_P(RawTarget, late_replies_and_responses_are_dropped) {
  auto opening = start_opening();
  Wire& control = wire(0);
  const Control query = control.next_control();
  control.send(reply_to(query, described));
  const Control attach = control.next_control();
  control.send({.step = Step::kQuery, .status = Errc::kNotFound, .sequence = query.sequence});
  control.send({.step = Step::kAttach, .status = Errc::kBusy, .sequence = query.sequence});
  control.send(reply_to(attach, protocol::Attached{5, 0, 1, 0}));
  Disk disk = must(finish(std::move(opening)));
  EXPECT_EQ(client_log.lines_with("dropped a late reply").size(), 2U);

  Queue queue = must(finish(std::async(std::launch::async, [&] { return disk.open_queue(1); })));
  const auto respond = [&](std::uint32_t id, Errc status) {
    wire(1).send(bytes_of(protocol::Response{id, static_cast<std::uint16_t>(status), 0, 0}));
  };
  std::uint32_t earlier = UINT32_MAX;
  for (int i = 0; i < 2; ++i) {
    ASSERT_OK(queue.flush(i));
    queue.submit();
    const std::uint32_t id = wire(1).next_header<protocol::Request>().id;
    respond(std::exchange(earlier, id), Errc::kIo);
    respond(id, Errc::kNoSpace);
    respond(id, Errc::kIo);
    EXPECT_EQ(next(queue).status, Errc::kNoSpace);
  }
  listener.reset();
  worker.reset();
}

TEST_P(RawTarget, a_target_that_stops_is_noticed_with_no_request_in_flight) {
  auto opening = start_opening(1s);
  wire(0).send(reply_to(wire(0).next_control(), described));
  wire(0).send(reply_to(wire(0).next_control(), protocol::Attached{5, 0, 1, 0}));
  const Disk disk = must(finish(std::move(opening)));
  EXPECT_TRUE(client_log.shows("silent"));
}

TEST_P(RawTarget, one_that_hangs_holds_up_no_other_disk) {
  auto opening = start_opening();
  wire(0).next_control();
  std::optional<Disk> hanging = open_admitted();
  auto closing = std::async(std::launch::async, [&] { hanging.reset(); });
  EXPECT_EQ(wire(1).next_control().step, Step::kDrain);

  settings.listen = {GetParam() == "shm" ? "shm:" + scratch.path("real.sock") : GetParam()};
  serve_again("ram");
  {
    Disk healthy = open();
    EXPECT_EQ(read(healthy, 0), Data(kBlock));
  }
  EXPECT_EQ(opening.wait_for(0s), std::future_status::timeout);
  EXPECT_EQ(closing.wait_for(0s), std::future_status::timeout);
  vanish();
}

TEST_P(RawTarget, it_reaches_a_buffer_only_through_the_queues_of_its_own_disk) {
  Disk owner = open_admitted();
  const Buffer buffer = buffer_with(owner, random_bytes(kBlock, 1));
  Queue queue = open_queue_of(owner);
  Disk other = open_admitted();
  Queue other_queue = open_queue_of(other);
  const Disk third = open_admitted();
  ASSERT_OK(queue.read(0, buffer.segment(0, kBlock), 0));
  queue.submit();
  const auto binding = wire(1).next_header<protocol::RegionBinding>();
  const fabric::RemoteRegion region = must(fabric::RemoteRegion::parse(binding.descriptor));
  const fabric::Region copy = must(domain.allocate(kBlock));

  const auto read_through = [&](Wire& through, Queue* polled) {
    through.last_status.reset();
    EXPECT_OK(through.endpoint->read(copy.slice(0, kBlock), region, 0));
    through.pump([&] {
      IoCompletion done{};
      if (polled != nullptr) polled->poll({&done, 1});
      return through.last_status.has_value();
    });
    return through.last_status;
  };
  EXPECT_EQ(read_through(wire(3), &other_queue), Errc::kAccessDenied);
  EXPECT_EQ(read_through(wire(4), nullptr), Errc::kAccessDenied);
  EXPECT_EQ(Data(copy.data(), copy.data() + kBlock), Data(kBlock));
  EXPECT_EQ(read_through(wire(1), &queue), Errc::kOk);
  EXPECT_EQ(Data(copy.data(), copy.data() + kBlock), random_bytes(kBlock, 1));
  vanish();
}

TEST_P(RawTarget, messages_do_not_pile_up_behind_a_log_callback_that_blocks) {
  std::promise<void> resume;
  DiskOptions chosen = options(false);
  chosen.log = [resumed = resume.get_future().share()](LogLevel, std::string_view line) {
    if (line.starts_with("dropped a late reply")) resumed.wait();
  };
  auto opening = std::async(std::launch::async,
                            [&] { return Disk::open(listener->address() + "/v", chosen); });
  admit(0);
  const Disk disk = must(finish(std::move(opening)));
  Wire& control = wire(0);
  const Control late{.step = Step::kQuery, .text = std::string(3000, 'x')};
  const Data payload = late.payload();
  // About 4 MiB may wait.
  EXPECT_TRUE(control.pump([&] {
    while (control.endpoint != nullptr &&
           control.endpoint->send_active(
               bytes_of(late.head()), fabric::Slice(payload.data(), payload.size())) == Errc::kOk) {
    }
    return control.endpoint == nullptr;
  }));
  resume.set_value();
  vanish();
}

TEST_P(RawTarget, a_sleeping_queue_notices_that_its_connect_has_timed_out) {
  Disk disk = open_admitted(1s);
  Queue queue = open_queue_of(disk);
  wire(0).endpoint->abort();
  admit(2);
  answers = false;
  ASSERT_OK(queue.flush(0));
  std::atomic<bool> stop{false};
  const auto sleeper = std::async(std::launch::async, [&] {
    for (IoCompletion done{}; !stop;) {
      if (queue.poll({&done, 1}) == 0 && queue.arm() && !stop) os::wait_readable(queue.fd(), 60s);
    }
  });
  EXPECT_TRUE(wire(2).ends());  // The queue has failed the session.
  EXPECT_FALSE(unanswered.empty());
  stop = true;  // The queue has a request, so a tick wakes it.
  vanish();
}

TEST_P(RawTarget, another_version_is_named) {
  greeting.version = 2;
  EXPECT_TRUE(failed_with(finish(start_opening()), Errc::kUnsupported, "version 2"));
}

TEST_P(RawTarget, impossible_facts_are_refused) {
  auto opening = start_opening();
  protocol::VolumeDescriptor impossible = described;
  impossible.block_size_bytes = 0;
  wire(0).send(reply_to(wire(0).next_control(), impossible));
  EXPECT_TRUE(failed_with(finish(std::move(opening)), Errc::kProtocol, "blocks of 0"));
}

TEST_P(RawTarget, a_step_that_is_never_answered_times_out) {
  EXPECT_TRUE(failed_with(finish(start_opening(500ms)), Errc::kTimedOut, listener->address()));
}

}  // namespace
}  // namespace farblock::test
