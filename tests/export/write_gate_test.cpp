// The write gate on each data path, with slow storage, stopped clients and blocked workers.
#include <atomic>

#include "queue_rig.h"

namespace farblock::exports::rig {
namespace {

using namespace std::chrono_literals;
using Results = std::vector<Errc>;

struct SwitchedGuard final : ChangeGuard {
  bool admits(std::uint64_t /*offset_bytes*/, std::uint64_t /*length_bytes*/) override {
    ++asked;
    return is_open;
  }

  bool is_open = false;
  int asked = 0;
};

class Gate : public Rig {
 protected:
  ~Gate() override { stop.request_stop(); }

  WriteGate& gate() { return exported->write_gate; }
  bool run_until(const std::function<bool()>& done) {
    return test::eventually([&] {
      worker.settle();
      return done();
    });
  }
  void begin_add(const std::shared_ptr<ChangeGuard>& added, Duration timeout = 60s) {
    adding = std::async(std::launch::async, [this, added, timeout] {
      return gate().add(added, stop.get_token(), timeout);
    });
  }
  bool is_adding() { return adding.wait_for(0s) != std::future_status::ready; }
  Result<> end_add() {
    EXPECT_TRUE(run_until([&] { return !is_adding(); }));
    return adding.get();
  }
  void add(const std::shared_ptr<ChangeGuard>& added) {
    begin_add(added);
    must(end_add());
  }
  // Writes the last block until the guard is asked about it, which shows that the moment is fixed.
  void await_moment(Queue& queue) {
    guard->is_open = true;
    std::size_t started = queue.results.size();
    ASSERT_TRUE(run_until([&] {
      if (queue.results.size() != started) return false;
      if (guard->asked != 0) return true;
      ++started;
      queue.start(Op::kWrite, kVolumeBytes - kBlock);
      return false;
    }));
    queue.results.clear();
  }
  void open(SwitchedGuard& which) {
    which.is_open = true;
    gate().wake();
    worker.settle();
  }

  const std::shared_ptr<SwitchedGuard> guard = std::make_shared<SwitchedGuard>();
  std::stop_source stop;
  std::future<Result<>> adding;
};

struct DataPath {
  const char* name;
  bool direct;
  bool lends_memory;
  bool is_inline;
};

class GateOnPath : public Gate, public ::testing::WithParamInterface<DataPath> {
 protected:
  Queue& queue = (serve(GetParam().direct), open_queue(worker, GetParam().lends_memory));
};

INSTANTIATE_TEST_SUITE_P(, GateOnPath,
                         ::testing::Values(DataPath{"staged", false, false, false},
                                           DataPath{"staged_inline", false, false, true},
                                           DataPath{"borrowed", false, true, false},
                                           DataPath{"ram", true, false, false},
                                           DataPath{"ram_inline", true, false, true}),
                         [](const auto& each) { return each.param.name; });

TEST_P(GateOnPath, changes_wait_for_every_guard_and_other_requests_do_not) {
  const auto second = std::make_shared<SwitchedGuard>();
  queue.start(Op::kWrite, kMiB);
  add(guard);
  add(second);
  queue.start(Op::kWrite, 0, GetParam().is_inline);
  queue.start(Op::kWriteZeroes, kMiB);
  queue.start(Op::kDiscard, 2 * kMiB);
  queue.start(Op::kRead, 0);
  queue.start(Op::kFlush, 0);
  open(*guard);
  EXPECT_EQ(queue.results, Results(3, Errc::kOk));
  EXPECT_TRUE(!is_written(0) && is_written(kMiB));

  gate().remove(*second);
  EXPECT_TRUE(run_until([&] { return queue.results.size() == 6; }));
  EXPECT_EQ(queue.results, Results(6, Errc::kOk));
  EXPECT_TRUE(is_written(0) && !is_written(kMiB));
}

TEST_P(GateOnPath, closing_drops_held_changes_and_draining_answers_them) {
  Queue& drained = open_queue(worker, GetParam().lends_memory);
  add(guard);
  queue.start(Op::kWrite, 0, GetParam().is_inline);
  drained.start(Op::kWrite, kMiB, GetParam().is_inline);
  queue.close();
  drained.drain();
  worker.settle();
  EXPECT_TRUE(queue.retired && !drained.retired);

  open(*guard);
  EXPECT_TRUE(drained.retired);
  EXPECT_EQ(drained.results, Results{Errc::kOk});
  EXPECT_TRUE(queue.results.empty() && !is_written(0) && is_written(kMiB));
}

TEST_F(Gate, a_change_that_finds_no_space_is_repeated_when_snapshots_have_given_theirs_back) {
  serve();
  Queue& staged = open_queue(worker);
  Queue& borrowed = open_queue(worker, true);
  SpaceLoan elsewhere(FilesystemId{UINT64_MAX}, [] { ADD_FAILURE(); });
  elsewhere.note_taken();
  for (Queue* queue : {&staged, &borrowed}) {
    const std::uint64_t offset_bytes = queue == &staged ? 0 : kMiB;
    std::promise<void> may_return;
    SpaceLoan loan(exported->filesystem, [&, allowed = may_return.get_future().share()] {
      allowed.wait();
      loan.note_returned();
    });
    loan.note_taken();
    storage->full_for = 1;
    queue->start(Op::kWrite, offset_bytes);
    EXPECT_TRUE(queue->results.empty());
    may_return.set_value();
    EXPECT_TRUE(run_until([&] { return !queue->results.empty(); }));
    EXPECT_TRUE(is_written(offset_bytes));

    storage->full_for = 1000;
    queue->start(Op::kWrite, 2 * kMiB);
    EXPECT_TRUE(run_until([&] { return queue->results.size() == 2; }));
    EXPECT_EQ(queue->results, (Results{Errc::kOk, Errc::kNoSpace}));
    EXPECT_GE(storage->full_for, 998);
  }
}

TEST_F(Gate, a_change_is_repeated_even_if_the_snapshot_has_ended_before_the_failure_is_seen) {
  serve();
  worker.context.on_sync_failed = [](std::uint64_t /*volume*/) {};
  Queue& queue = open_queue(worker);
  storage->hangs = true;
  queue.start(Op::kWrite, 0);
  queue.start(Op::kFlush, 0);
  {
    SpaceLoan loan(exported->filesystem, [] {});
    loan.note_taken();
    loan.note_returned();
  }
  storage->full_for = 2;
  storage->resume();
  EXPECT_TRUE(run_until([&] { return queue.results.size() == 2; }));
  EXPECT_EQ(queue.results, (Results{Errc::kNoSpace, Errc::kOk}));  // A flush is not repeated.
}

TEST_F(Gate, only_a_queue_whose_change_waits_hears_of_the_progress_of_a_guard) {
  serve();
  Queue& waiting = open_queue(worker);
  const Queue& idle = open_queue(worker);
  add(guard);
  waiting.start(Op::kWriteZeroes, 0);
  EXPECT_EQ(waiting.wait_notices, 0);
  gate().tell_progress();
  EXPECT_TRUE(run_until([&] { return waiting.wait_notices == 1; }));
  EXPECT_EQ(idle.wait_notices, 0);
  open(*guard);
  EXPECT_EQ(waiting.results, Results{Errc::kOk});
}

TEST_F(Gate, a_slow_earlier_write_holds_back_only_the_changes_in_its_unit) {
  serve();
  Queue& slow = open_queue(worker);
  Queue& other = open_queue(worker);
  storage->hangs = true;
  slow.start(Op::kWrite, 0);
  storage->hangs = false;
  begin_add(guard);
  await_moment(other);

  const int asked = guard->asked;
  other.start(Op::kWrite, guard->unit_bytes() - kBlock);
  EXPECT_EQ(guard->asked, asked);
  other.start(Op::kWrite, guard->unit_bytes());
  EXPECT_EQ(other.results.size(), 1U);
  EXPECT_TRUE(is_adding());

  storage->resume();
  EXPECT_OK(end_add());
  worker.settle();
  EXPECT_EQ(other.results, Results(2, Errc::kOk));
}

TEST_F(Gate, a_staged_write_whose_client_has_stopped_comes_after_the_moment) {
  serve();
  Queue& queue = open_queue(worker);
  queue.client_is_stopped = true;
  queue.start(Op::kWrite, 0);
  add(guard);
  queue.resume_client();
  EXPECT_FALSE(is_written(0));
  open(*guard);
  EXPECT_TRUE(is_written(0));
}

TEST_F(Gate, a_write_straight_into_ram_is_waited_for_until_it_ends_or_its_queue_closes) {
  serve(true);
  Queue& resumed = open_queue(worker);
  Queue& closed = open_queue(worker);
  Queue& other = open_queue(worker);
  resumed.client_is_stopped = closed.client_is_stopped = true;
  resumed.start(Op::kWrite, 0);
  closed.start(Op::kWrite, kMiB);
  begin_add(std::make_shared<SwitchedGuard>(), 10ms);
  EXPECT_TRUE(test::failed_with(end_add(), Errc::kTimedOut, "have not ended"));

  begin_add(guard);
  await_moment(other);
  resumed.resume_client();
  EXPECT_TRUE(is_adding());
  closed.close();
  EXPECT_OK(end_add());
}

TEST_F(Gate, no_moment_is_fixed_while_a_worker_is_blocked_and_the_others_go_on) {
  serve();
  Queue& queue = open_queue(worker);
  open_queue(other_worker);
  begin_add(guard);
  ASSERT_TRUE(test::eventually([&] { return !other_worker.loop->mailbox()->empty(); }));
  queue.start(Op::kWrite, 0);
  EXPECT_TRUE(run_until([&] { return is_written(0); }));
  EXPECT_TRUE(guard->asked == 0 && is_adding());

  EXPECT_TRUE(run_until([&] {
    other_worker.settle();
    return !is_adding();
  }));
  EXPECT_OK(end_add());
  queue.start(Op::kWrite, kMiB);
  EXPECT_FALSE(is_written(kMiB));
}

TEST_F(Gate, a_cancelled_guard_holds_nothing_back) {
  serve();
  Queue& queue = open_queue(worker);
  storage->hangs = true;
  queue.start(Op::kWrite, 0);
  storage->hangs = false;
  begin_add(guard);
  stop.request_stop();
  EXPECT_TRUE(test::failed_with(end_add(), Errc::kCancelled));
  queue.start(Op::kWrite, kBlock);
  EXPECT_TRUE(is_written(kBlock));
}

TEST_F(Gate, a_queue_with_a_view_reads_only_that_and_counts_for_the_origin) {
  serve(true);
  const auto view = ram_volume(kMiB);
  view->direct_access().memory[0] = std::byte{7};
  Queue queue(worker, {.volume = exported.get(), .writable = true, .view = view.get()}, false);
  queue.start(Op::kRead, 0);
  EXPECT_EQ(queue.last_read.at(0), std::byte{7});
  queue.start(Op::kRead, kMiB);
  queue.start(Op::kWrite, 0);
  EXPECT_EQ(queue.results, (Results{Errc::kOk, Errc::kOutOfRange, Errc::kReadOnly}));
  EXPECT_EQ(exported->counts().bytes[block::index_of(Op::kRead)], kBlock);
}

}  // namespace
}  // namespace farblock::exports::rig
