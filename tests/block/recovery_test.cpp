// Restarts, deadlines, claims, fences and the honest flush.
#include <cstring>
#include <filesystem>
#include <fstream>
#include <future>
#include <thread>

#include "export/state_file.h"
#include "os/thread/thread.h"
#include "rig.h"

namespace farblock::test {
namespace {

using initiator::ResumeState;
using initiator::Session;

Result<> claim(Session& session, ResumeState* resume = nullptr) {
  session.begin_claim(resume, {.access = initiator::AttachOptions::Access::kWrite});
  return session.await_claim(Duration::max());
}

class Recovery : public OnEachTransport {
 protected:
  // As a bridge opens its disk.
  std::shared_ptr<Session> start_unclaimed(const std::string& name) {
    auto session =
        must(initiator::open_session({address()}, options(true, name), {.claim_at_once = false}));
    must(session->wait_attached());
    return session;
  }
  Disk disk_of(const std::shared_ptr<Session>& session) { return make_disk(session, options()); }

  Disk take_by_force(const std::string& name) {
    DiskOptions forcing = options(true, name);
    forcing.force = true;
    return must(Disk::open(address(), forcing));
  }

  Disk open_impatient() {
    DiskOptions impatient = options();
    impatient.io_timeout = 300ms;
    return must(Disk::open(address(), impatient));
  }

  // Starts a write that the volume holds back.
  void stall_write(Queue& queue, const Buffer& buffer) {
    ASSERT_OK(queue.read(0, buffer.segment(kBlock, kBlock), 0));
    ASSERT_OK(next(queue).status);
    faulty->stall(1);
    ASSERT_OK(queue.write(0, buffer.segment(0, kBlock), 7));
    ASSERT_TRUE(poll_until(queue, [&] { return faulty->stalled() == 1; }));
  }

  void restart(const std::string& kind) {
    stop_target();
    serve_again(kind);
  }

  const Data first = random_bytes(kBlock, 1);
  const Data second = random_bytes(kBlock, 2);
};
ON_EACH_TRANSPORT(Recovery);

template <typename T>
bool still_waits(const std::future<T>& future) {
  return future.wait_for(200ms) == std::future_status::timeout;
}

TEST_P(Recovery, restarts_under_verifying_io_are_only_pauses) {
  serve(GetParam(), "file");
  Disk disk = open();
  std::atomic<int> rounds = 0;
  std::jthread load([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      const Data data = random_bytes(rounds % 2 == 0 ? kBlock : 600 * kKiB, rounds);
      Data back(data.size());
      EXPECT_OK(disk.write(0, data));
      EXPECT_OK(disk.read(0, back));
      EXPECT_TRUE(back == data);
      ++rounds;
    }
  });
  for (int i = 0; i < 5; ++i) {
    restart("file");
    const int seen = rounds;
    ASSERT_TRUE(eventually([&] { return rounds > seen + 2; }));
  }
  EXPECT_OK(disk.flush());
}

TEST_P(Recovery, requests_fail_at_their_deadline_and_work_resumes) {
  serve(GetParam(), "file");
  Disk disk = open_impatient();
  ASSERT_TRUE(eventually([&] { return disk.write(0, first).has_value(); }));
  stop_target();
  const TimePoint start = os::now();
  EXPECT_TRUE(failed_with(disk.write(0, second), Errc::kTimedOut, address()));
  EXPECT_GE(os::now() - start, 250ms);
  const std::size_t logged = client_log.lines_with("1 request timed out after 0.3 s").size();
  EXPECT_GT(logged, 0U);
  EXPECT_TRUE(failed_with(disk.write(0, second), Errc::kTimedOut));
  EXPECT_EQ(client_log.lines_with("request timed out").size(), logged);
  serve_again("file");
  Data back(kBlock);
  ASSERT_TRUE(eventually([&] { return disk.read(0, back).has_value(); }));
  EXPECT_TRUE(back == first);
}

TEST_P(Recovery, a_write_that_timed_out_never_lands_after_a_later_one) {
  serve_faulty(GetParam());
  faulty->require_staging();  // Or the buffer would stay held.
  Disk disk = open_impatient();
  const Buffer buffer = buffer_with(disk, random_bytes(2 * kBlock, 3));
  Queue queue = must(disk.open_queue(1));
  faulty->stall(1);
  ASSERT_OK(queue.write(0, buffer.segment(0, kBlock), 0));
  EXPECT_EQ(next(queue).status, Errc::kTimedOut);
  EXPECT_TRUE(failed_with(disk.write(0, second), Errc::kTimedOut));
  faulty->resume();
  ASSERT_TRUE(eventually([&] { return disk.write(0, second).has_value(); }));
  Disk reader = open(false);
  EXPECT_TRUE(read(reader, 0) == second);
}

TEST_P(Recovery, a_buffer_that_was_handed_back_is_never_touched) {
  serve_faulty(GetParam());
  ASSERT_OK(open().write(0, first));
  const auto session = start_unclaimed("x");
  Disk disk = disk_of(session);
  const Buffer buffer = must(disk.allocate(kBlock));
  Queue queue = must(disk.open_queue(1));
  ASSERT_OK(queue.read(kBlock, buffer.segment(0, kBlock), 0));
  ASSERT_OK(next(queue).status);
  faulty->stall(1);
  ASSERT_OK(queue.read(0, buffer.segment(0, kBlock), 0));
  ASSERT_TRUE(poll_until(queue, [&] { return faulty->stalled() == 1; }));

  session->abandon({Errc::kCancelled, "enough"});
  IoCompletion done{};
  if (scheme_of(GetParam()) == "shm") {  // The volume is reading into the buffer itself.
    ASSERT_EQ(queue.wait({&done, 1}, 200ms), 0U);
    faulty->resume();
  }
  EXPECT_EQ(next(queue).status, Errc::kCancelled);
  std::memcpy(buffer.data(), second.data(), kBlock);
  faulty->resume();
  stop_target();
  EXPECT_EQ(std::memcmp(buffer.data(), second.data(), kBlock), 0);
}

TEST_P(Recovery, a_new_ram_volume_is_not_resumed) {
  serve(GetParam(), "ram");
  Disk disk = open();
  EXPECT_FALSE(disk.failure());
  restart("ram");
  EXPECT_TRUE(failed_with(disk.write(0, first), Errc::kDataLost, "not the one that was open"));
  EXPECT_TRUE(failed_with(disk.flush(), Errc::kDataLost));
  EXPECT_TRUE(failed_with(disk.failure().value_or(Error{}), Errc::kDataLost, "not the one"));
}

TEST_P(Recovery, a_replaced_file_is_not_resumed) {
  serve(GetParam(), "file");
  Disk disk = open(false);
  stop_target();
  std::filesystem::rename(scratch.path("v.img"), scratch.path("old.img"));
  serve_again("file");
  Data back(kBlock);
  EXPECT_TRUE(failed_with(disk.read(0, back), Errc::kDataLost, "not the one that was open"));
}

TEST_P(Recovery, the_next_path_is_tried_when_one_is_down) {
  settings.listen = {GetParam() == "shm" ? "shm:" + scratch.path("other.sock") : GetParam()};
  serve(GetParam(), "file");
  const std::vector<std::string> paths = {address(), settings.listen[1] + "/v"};
  Disk disk = must(Disk::open(paths, options()));
  ASSERT_OK(disk.write(0, first));
  settings.listen.erase(settings.listen.begin());
  restart("file");
  EXPECT_TRUE(read(disk, 0) == first);
  EXPECT_OK(Disk::open(paths));
}

TEST_P(Recovery, a_session_can_start_before_its_target_and_tells_of_its_presence) {
  serve(GetParam(), "file");
  stop_target();
  std::atomic<int> changes = 0;
  const auto session = must(initiator::open_session(
      {address()}, options(), {.wait_for_target = true, .on_change = [&] { ++changes; }}));
  ASSERT_TRUE(eventually([&] { return changes == 1; }));
  EXPECT_NE(session->status().problem.find(address()), std::string::npos);
  EXPECT_TRUE(failed_with(session->wait_attached(10ms), Errc::kTimedOut, address()));
  EXPECT_EQ(session->info().size_bytes, 0U);
  serve_again("file");
  ASSERT_OK(session->wait_attached());
  EXPECT_TRUE(session->status().connected);
  stop_target();
  EXPECT_TRUE(eventually([&] { return changes >= 3 && !session->status().connected; }));

  auto blocked = std::async(std::launch::async, [&] { return claim(*session); });
  EXPECT_TRUE(still_waits(blocked));
  session->abandon({Errc::kCancelled, "shutting down"});
  EXPECT_TRUE(failed_with(blocked.get(), Errc::kCancelled, "shutting down"));
  EXPECT_TRUE(session->ended());
}

TEST_P(Recovery, a_second_writer_is_refused_with_the_holders_name) {
  serve(GetParam(), "file");
  std::optional<Disk> holder = must(Disk::open(address(), options(true, "alice")));
  EXPECT_TRUE(failed_with(Disk::open(address(), options()), Errc::kBusy, "alice"));
  EXPECT_OK(Disk::open(address(), options(false)));
  restart("file");
  EXPECT_TRUE(failed_with(Disk::open(address(), options()), Errc::kBusy, "alice"));
  EXPECT_OK(holder->write(0, first));
  holder.reset();
  EXPECT_OK(open().write(0, second));
}

TEST_P(Recovery, a_dead_writers_claim_lapses) {
  serve(GetParam(), "ram");
  const auto session = start_unclaimed("dead");
  ASSERT_OK(claim(*session));
  session->abandon({Errc::kCancelled, "killed"});
  ASSERT_TRUE(target_log.shows("ended the session of dead"));
  EXPECT_OK(open().write(0, first));
}

TEST_P(Recovery, force_waits_for_the_losers_writes_and_the_loser_stays_out) {
  serve_faulty(GetParam());
  Disk loser = open();
  const Buffer buffer = buffer_with(loser, random_bytes(2 * kBlock, 3));
  Queue queue = must(loser.open_queue(1));
  stall_write(queue, buffer);

  auto taking = std::async(std::launch::async, [&] { return take_by_force("winner"); });
  EXPECT_TRUE(still_waits(taking));
  faulty->resume();
  std::optional<Disk> winner = taking.get();
  ASSERT_OK(winner->write(0, second));
  EXPECT_EQ(next(queue).status, Errc::kFenced);
  winner.reset();
  EXPECT_TRUE(failed_with(loser.write(0, first), Errc::kFenced, "winner"));
  Disk reader = open(false);
  EXPECT_TRUE(read(reader, 0) == second);
}

TEST_P(Recovery, a_superseded_writer_is_refused_after_a_restart_too) {
  serve(GetParam(), "file");
  ResumeState resume{};
  const auto partitioned = start_unclaimed("x");
  ASSERT_OK(claim(*partitioned, &resume));
  partitioned->abandon({Errc::kCancelled, "cut off"});
  ASSERT_OK(take_by_force("y").write(0, second));
  restart("file");
  EXPECT_TRUE(failed_with(claim(*start_unclaimed("x"), &resume), Errc::kFenced, "taken volume v"));
}

TEST_P(Recovery, a_successor_of_the_same_name_fences_and_goes_on) {
  serve_faulty(GetParam());
  ResumeState resume{};
  const auto old = start_unclaimed("bridge");
  ASSERT_OK(claim(*old, &resume));
  Disk old_disk = disk_of(old);
  const Buffer buffer = buffer_with(old_disk, random_bytes(2 * kBlock, 3));
  Queue queue = must(old_disk.open_queue(1));
  stall_write(queue, buffer);
  ResumeState inherited = resume;
  old->abandon({Errc::kCancelled, "killed"});

  auto starting = std::async(std::launch::async, [&] { return start_unclaimed("bridge"); });
  EXPECT_TRUE(still_waits(starting));
  faulty->resume();
  const auto successor = starting.get();
  ASSERT_OK(claim(*successor, &inherited));
  EXPECT_OK(disk_of(successor).write(0, second));
  EXPECT_EQ(target_log.lines_with("generation 1").size(), 2U);
}

TEST_P(Recovery, claim_and_release_hand_the_volume_over_and_back) {
  serve_faulty(GetParam());
  const auto source = start_unclaimed("source");
  const auto destination = start_unclaimed("destination");
  Disk from = disk_of(source);
  Disk to = disk_of(destination);
  EXPECT_TRUE(failed_with(from.write(0, first), Errc::kReadOnly));
  ASSERT_OK(claim(*source));
  ASSERT_OK(from.write(0, first));
  EXPECT_TRUE(failed_with(claim(*destination), Errc::kBusy, "source"));
  EXPECT_TRUE(read(to, 0) == first);

  ASSERT_OK(source->release({}));
  EXPECT_EQ(faulty->flushes, 1);
  ASSERT_OK(claim(*destination));
  EXPECT_TRUE(failed_with(from.write(0, first), Errc::kReadOnly));
  ASSERT_OK(destination->release({}));
  EXPECT_EQ(faulty->flushes, 1);
  ASSERT_OK(claim(*source));
  EXPECT_OK(from.write(0, second));
}

TEST_P(Recovery, a_shared_volume_takes_several_writers_and_replays_no_write) {
  serve_faulty(GetParam(), ",shared");
  Disk one = must(Disk::open(address(), options(true, "one")));
  Disk two = open();
  ASSERT_OK(two.write(kBlock, second));
  EXPECT_TRUE(read(one, kBlock) == second);

  const Buffer buffer = buffer_with(one, random_bytes(2 * kBlock, 3));
  Queue queue = must(one.open_queue(1));
  stall_write(queue, buffer);
  auto namesake =
      std::async(std::launch::async, [&] { return Disk::open(address(), options(true, "one")); });
  ASSERT_TRUE(target_log.shows("fenced by a new session of one"));
  faulty->resume();
  EXPECT_EQ(next(queue).status, Errc::kDisconnected);
  EXPECT_OK(namesake.get());
}

TEST_P(Recovery, a_failed_sync_fails_the_next_flush_of_each_writer_once) {
  serve_faulty(GetParam(), ",shared");
  Disk unlucky = open();
  Disk bystander = open();
  Disk clean = open();
  ASSERT_OK(unlucky.write(0, first));
  ASSERT_OK(bystander.write(kBlock, second));
  ASSERT_OK(clean.write(2 * kBlock, second, {.force_unit_access = true}));
  faulty->fail_next(Errc::kIo);
  EXPECT_TRUE(failed_with(unlucky.flush(), Errc::kIo));
  EXPECT_OK(unlucky.flush());
  EXPECT_OK(clean.flush());
  // The count outlives the process.
  restart("file,shared");
  EXPECT_TRUE(failed_with(bystander.flush(), Errc::kDataLost, "may be gone"));
  EXPECT_FALSE(bystander.failure());
  EXPECT_OK(bystander.flush());
}

TEST_P(Recovery, a_write_that_overlaps_a_failed_sync_is_never_called_durable) {
  serve_faulty(GetParam());
  Disk disk = open();
  const Buffer buffer = buffer_with(disk, first);
  Queue queue = must(disk.open_queue());
  for (const bool forced : {true, false}) {
    faulty->stall(1);
    ASSERT_OK(queue.write(0, buffer.segment(0, kBlock), 1, {.force_unit_access = forced}));
    ASSERT_TRUE(poll_until(queue, [&] { return faulty->stalled() == 1; }));
    faulty->fail_next(Errc::kIo);
    EXPECT_TRUE(failed_with(disk.flush(), Errc::kIo));
    faulty->resume();
    EXPECT_EQ(next(queue).status, forced ? Errc::kIo : Errc::kOk);
  }
  EXPECT_TRUE(failed_with(disk.flush(), Errc::kDataLost));
  EXPECT_OK(disk.flush());
}

TEST_P(Recovery, a_successor_inherits_the_unflushed_writes) {
  serve_faulty(GetParam());
  ResumeState resume{};
  const auto old = start_unclaimed("bridge");
  ASSERT_OK(claim(*old, &resume));
  ASSERT_OK(disk_of(old).write(0, first));
  ResumeState inherited = resume;
  old->abandon({Errc::kCancelled, "killed"});
  faulty->fail_next(Errc::kIo);
  EXPECT_FALSE(open(false).flush());

  const auto successor = start_unclaimed("bridge");
  ASSERT_OK(claim(*successor, &inherited));
  Disk disk = disk_of(successor);
  EXPECT_TRUE(failed_with(disk.flush(), Errc::kDataLost));
  EXPECT_OK(disk.flush());
}

TEST_P(Recovery, a_successor_inherits_a_loss_until_the_failed_flush_has_been_passed_on) {
  serve_faulty(GetParam());
  ResumeState resume{};
  const auto old = start_unclaimed("bridge");
  ASSERT_OK(claim(*old, &resume));
  Disk old_disk = disk_of(old);
  Queue queue = must(old_disk.open_queue(1));
  ASSERT_OK(old_disk.write(0, first));
  faulty->fail_next(Errc::kIo);
  ASSERT_OK(queue.flush(0));
  ASSERT_EQ(next(queue).status, Errc::kIo);
  ResumeState not_passed_on = resume;
  static_cast<void>(queue.arm());
  ResumeState passed_on = resume;
  old->abandon({Errc::kCancelled, "killed"});

  for (ResumeState* inherited : {&not_passed_on, &passed_on}) {
    const auto successor = start_unclaimed("bridge");
    ASSERT_OK(claim(*successor, inherited));
    EXPECT_EQ(disk_of(successor).flush().has_value(), inherited == &passed_on);
    successor->abandon({Errc::kCancelled, "killed"});
  }
}

TEST_P(Recovery, a_claim_that_cannot_be_recorded_is_refused) {
  serve(GetParam(), "file");
  const std::string temporary =
      exports::state_path(scratch.path(), settings.volumes[0].volume->info().identity) + ".new";
  std::filesystem::create_directory(temporary);
  const auto refused = Disk::open(address(), options());
  ASSERT_FALSE(refused);
  EXPECT_TRUE(failed_with(refused, refused.error().code, "cannot record the claim"));
  std::filesystem::remove(temporary);
  EXPECT_OK(open().write(0, first));
}

TEST_P(Recovery, a_damaged_state_file_stops_the_start) {
  serve(GetParam(), "file");
  target.reset();
  std::ofstream(exports::state_path(scratch.path(), settings.volumes[0].volume->info().identity))
      << "junk";
  EXPECT_TRUE(failed_with(target::Target::start(settings), Errc::kIo, "damaged"));
}

TEST_P(Recovery, a_stuck_volume_and_a_deaf_client_delay_nobody_else) {
  settings.cpus = {os::usable_cpus().front()};
  settings.staging_bytes = 0;
  settings.volumes.push_back({"w", open_volume("file", "w")});
  serve_faulty(GetParam());
  Disk deaf = must(Disk::open(address("w"), options(false)));
  const Buffer large = must(deaf.allocate(4 * kMiB));
  Queue unpolled = must(deaf.open_queue(64));
  for (int i = 0; i < 64; ++i) ASSERT_OK(unpolled.read(0, large.segment(0, 4 * kMiB), 0));
  unpolled.submit();
  Disk stuck = open();
  const Buffer buffer = must(stuck.allocate(2 * kBlock));
  Queue queue = must(stuck.open_queue(1));
  stall_write(queue, buffer);

  Disk healthy = must(Disk::open(address("w"), options()));
  const Data data = random_bytes(2 * kMiB, 4);
  ASSERT_OK(healthy.write(0, data));
  EXPECT_TRUE(read(healthy, 0, data.size()) == data);
  faulty->resume();
}

TEST_P(Recovery, stopping_answers_what_has_arrived_and_flushes) {
  serve_faulty(GetParam());
  Disk disk = open();
  const Buffer buffer = must(disk.allocate(2 * kBlock));
  Queue queue = must(disk.open_queue(1));
  stall_write(queue, buffer);
  auto stopping = std::async(std::launch::async, [&] { return target->stop(30s); });
  EXPECT_TRUE(still_waits(stopping));
  faulty->resume();
  EXPECT_OK(stopping.get());
  EXPECT_EQ(faulty->flushes, 1);
}

TEST_P(Recovery, stopping_gives_up_on_a_stuck_request_and_still_flushes) {
  serve_faulty(GetParam());
  Disk disk = open();
  const Buffer buffer = must(disk.allocate(2 * kBlock));
  Queue queue = must(disk.open_queue(1));
  stall_write(queue, buffer);
  EXPECT_TRUE(failed_with(target->stop(400ms), Errc::kTimedOut));
  EXPECT_EQ(faulty->flushes, 1);
  faulty->resume();
}

}  // namespace
}  // namespace farblock::test
