// A bridge's local disks, as a vhost: client sees them, and their sessions' care with bad memory.
#include <sys/mman.h>
#include <unistd.h>

#include <future>

#include "../block/rig.h"
#include "bridge/bridge.h"
#include "os/memory/mapping.h"
#include "os/thread/thread.h"

namespace farblock::test {
namespace {

class Local : public Rig {
 protected:
  ~Local() override {
    if (faulty) faulty->resume();
  }

  // With one worker, so that all disks share it.
  void start_bridge() {
    running = must(bridge::Bridge::start({.cpus = {os::usable_cpus().front()},
                                          .control_timeout = 20s,
                                          .log = bridge_log.callback()}));
    host = must(running->start_host(scratch.path()));
  }
  void stop_bridge() {
    static_cast<void>(running->stop(20s));
    running.reset();
    faulty.reset();
  }
  bridge::DiskSettings disk_at(const std::string& socket, const std::string& volume = "v") {
    return {.socket = scratch.path(socket), .addresses = {"file:" + volume}, .volume = volume};
  }
  void serve_locally(std::shared_ptr<volume::Volume> volume, const std::string& name = "v") {
    if (!running) start_bridge();
    must(host->add_volume({name, std::move(volume)}));
    must(running->add_disk(disk_at(name, name)));
  }
  std::shared_ptr<volume::Volume> open_faulty() {
    return faulty = std::make_shared<FaultyVolume>(open_volume("file"));
  }
  Disk open_vhost(const std::string& socket = "v", bool writable = true) {
    return must(Disk::open("vhost:" + scratch.path(socket), options(writable)));
  }
  exports::VolumeStatus volume_status() { return host->status().volumes.at(0); }

  const Data block = random_bytes(kBlock, 1);
  const Data other_block = random_bytes(kBlock, 2);
  Log bridge_log;
  std::unique_ptr<bridge::Bridge> running;
  local::Host* host = nullptr;
};

class LocalKinds : public Local, public ::testing::WithParamInterface<const char*> {};
INSTANTIATE_TEST_SUITE_P(, LocalKinds,
                         ::testing::Values("ram", "file", "file,direct", "file,shared"));

TEST_P(LocalKinds, every_operation_works_whatever_the_shape_of_its_memory) {
  serve_locally(open_volume(GetParam()));
  Disk disk = open_vhost();
  const Data large = random_bytes(5 * kMiB, 3);
  ASSERT_OK(disk.write(kMiB, large));
  EXPECT_TRUE(read(disk, kMiB, large.size()) == large);

  const Buffer from = buffer_with(disk, block);
  const Buffer to = buffer_with(disk, Data(kBlock));
  Queue queue = must(disk.open_queue(4));
  const std::array written = {from.segment(0, 1), from.segment(1, 700),
                              from.segment(701, kBlock - 701)};
  ASSERT_OK(queue.write(0, written, 0, {.force_unit_access = true}));
  EXPECT_OK(next(queue).status);
  const std::array pieces = {to.segment(0, 513), to.segment(513, kBlock - 513)};
  ASSERT_OK(queue.read(0, pieces, 0));
  EXPECT_OK(next(queue).status);
  EXPECT_TRUE(Data(to.data(), to.data() + kBlock) == block);

  ASSERT_OK(disk.write_zeroes(kMiB, kBlock));
  EXPECT_TRUE(read(disk, kMiB) == Data(kBlock));
  EXPECT_OK(disk.discard(2 * kMiB, kMiB));
  EXPECT_OK(disk.flush());
  EXPECT_EQ(running->status().disks.at(0).state, bridge::DiskState::kConnected);
  EXPECT_EQ(volume_status().sessions.at(0).transport, "local");
}

TEST_P(LocalKinds, a_client_follows_a_volume_that_grows) {
  serve_locally(open_volume(GetParam()));
  Disk disk = open_vhost();
  ASSERT_OK(disk.write(0, block));
  EXPECT_EQ(must(host->resize_volume("v", kVolumeBytes + kMiB, 20s)), kVolumeBytes + kMiB);
  ASSERT_TRUE(eventually([&] { return disk.info().size_bytes > kVolumeBytes; }));
  ASSERT_OK(disk.write(kVolumeBytes, block));
  EXPECT_TRUE(read(disk, kVolumeBytes) == block);
  EXPECT_TRUE(failed_with(host->resize_volume("v", kMiB, 20s), Errc::kInvalidArgument));
  EXPECT_TRUE(failed_with(host->resize_volume("x", kMiB, 20s), Errc::kNotFound));
}

TEST_F(Local, a_read_only_volume_is_a_read_only_disk) {
  open_volume("file");
  serve_locally(open_volume("file,read-only"));
  Disk disk = open_vhost("v", false);
  EXPECT_TRUE(disk.info().read_only);
  EXPECT_TRUE(read(disk, 0) == Data(kBlock));
}

TEST_F(Local, two_sockets_on_one_volume_have_one_writer_at_a_time) {
  serve_locally(open_volume("file"));
  ASSERT_OK(running->add_disk(disk_at("second")));
  {
    Disk first = open_vhost();
    ASSERT_OK(first.write(0, block));
    Disk second = open_vhost("second");
    EXPECT_FALSE(second.write(0, other_block));
    EXPECT_TRUE(bridge_log.shows("is being written by"));
    EXPECT_TRUE(read(second, 0) == block);
  }
  ASSERT_TRUE(eventually([&] { return volume_status().sessions.empty(); }));
  EXPECT_OK(open_vhost("second").write(0, other_block));
}

TEST_F(Local, a_failed_sync_fails_the_next_flush_of_every_writer) {
  faulty = std::make_shared<FaultyVolume>(open_volume("file,shared"));
  serve_locally(faulty);
  ASSERT_OK(running->add_disk(disk_at("second")));
  Disk first = open_vhost();
  Disk second = open_vhost("second");
  ASSERT_OK(first.write(0, block));
  ASSERT_OK(second.write(kBlock, block));
  faulty->fail_next(Errc::kIo);
  EXPECT_FALSE(first.flush());
  EXPECT_FALSE(second.flush());
  EXPECT_OK(second.flush());
  EXPECT_EQ(volume_status().failed_syncs, 1U);
}

TEST_F(Local, a_stop_flushes_and_the_next_bridge_remembers_if_that_failed) {
  serve_locally(open_faulty());
  Disk disk = open_vhost();
  ASSERT_OK(disk.write(0, block));
  faulty->fail_next(Errc::kIo);
  EXPECT_TRUE(failed_with(running->stop(20s), Errc::kIo, "may not be durable"));
  running.reset();
  faulty.reset();
  serve_locally(open_volume("file"));
  EXPECT_EQ(volume_status().failed_syncs, 1U);
  EXPECT_FALSE(disk.flush());
  EXPECT_OK(disk.flush());
}

TEST_F(Local, a_client_does_not_go_on_with_a_new_ram_volume) {
  serve_locally(open_volume("ram"));
  Disk disk = open_vhost();
  ASSERT_OK(disk.write(0, block));
  stop_bridge();
  serve_locally(open_volume("ram"));
  Data data(kBlock);
  EXPECT_FALSE(disk.read(0, data));
}

TEST_F(Local, a_disk_moves_to_a_target_and_back_under_its_client) {
  serve_locally(open_volume("file"));
  Disk disk = open_vhost();
  ASSERT_OK(disk.write(0, block));
  stop_bridge();

  serve("shm", "file");
  start_bridge();
  ASSERT_OK(running->add_disk({scratch.path("v"), {address()}}));
  EXPECT_TRUE(read(disk, 0) == block);
  ASSERT_OK(disk.write(0, other_block));
  EXPECT_TRUE(failed_with(running->change_disk(disk_at("v")), Errc::kInvalidArgument));
  stop_bridge();
  stop_target();

  serve_locally(open_volume("file"));
  EXPECT_TRUE(read(disk, 0) == other_block);
  EXPECT_OK(disk.write(0, block));
}

TEST_F(Local, a_request_waits_while_its_volume_is_reopened) {
  serve_locally(open_volume("file"));
  Disk disk = open_vhost();
  ASSERT_OK(disk.write(0, block));
  ASSERT_OK(host->remove_volume("v", 20s));
  ASSERT_OK(host->add_volume({.name = "v", .why_not_open = "it is away"}));
  auto written = std::async(std::launch::async, [&] { return disk.write(kBlock, other_block); });
  EXPECT_TRUE(eventually(
      [&] { return running->status().disks.at(0).error.find("it is away") != std::string::npos; }));
  ASSERT_OK(host->add_volume({"v", open_volume("file")}));
  EXPECT_OK(written.get());
  EXPECT_TRUE(read(disk, 0) == block);
  EXPECT_TRUE(read(disk, kBlock) == other_block);
  EXPECT_OK(disk.flush());
}

TEST_F(Local, a_hung_volume_delays_only_its_disk_whose_stop_waits_for_the_request) {
  serve_locally(open_faulty());
  serve_locally(open_volume("file", "w"), "w");
  Disk hung = open_vhost();
  ASSERT_OK(hung.write(0, block));
  const Buffer buffer = buffer_with(hung, Data(kBlock));
  Queue queue = must(hung.open_queue(1));
  faulty->stall(1);
  ASSERT_OK(queue.read(0, buffer.segment(0, kBlock), 0));
  queue.submit();
  ASSERT_TRUE(poll_until(queue, [&] { return faulty->stalled() == 1; }));
  EXPECT_TRUE(failed_with(running->remove_disk(scratch.path("v"), 20ms), Errc::kTimedOut));

  Disk healthy = open_vhost("w");
  EXPECT_OK(healthy.write(0, other_block));
  EXPECT_OK(healthy.flush());
  EXPECT_TRUE(read(healthy, 0) == other_block);

  faulty->resume();
  EXPECT_OK(next(queue).status);
  EXPECT_TRUE(Data(buffer.data(), buffer.data() + kBlock) == block);
}

// Drives a session as a bridge's worker does, for what a vhost: client cannot bring about.
class LocalSession : public Rig, private os::Poller {
 protected:
  // Not in the destructor, which would change this object while the worker still polls it.
  void TearDown() override {
    if (faulty) faulty->resume();
    if (queue) leave();
    queue.reset();
    buffer = {};
    session.reset();
    if (host) host->halt();
    thread.reset();
  }

  void start(std::shared_ptr<volume::Volume> volume, std::chrono::milliseconds io_timeout = 0ms) {
    must(os::install_bus_guard());
    host = must(local::Host::start({{thread.get()}, scratch.path(), 20s, target_log.callback()}));
    must(host->add_volume({"v", std::move(volume)}));
    DiskOptions chosen = options();
    chosen.io_timeout = io_timeout;
    session = must(host->open_session({"v", "v"}, chosen, {}));
    must(session->wait_attached());
    ASSERT_EQ(ftruncate(memory_file.get(), 2 * kPage), 0);
    memory =
        must(os::Mapping::of_peer(memory_file.get(), 0, 2 * kPage, os::Protection::kReadWrite));
    buffer = must(session->register_buffer(memory.bytes(), {}));
    queue = must(initiator::Internals::open_queue(*session, 4, true));
    thread->call([&] { EXPECT_OK(initiator::join_loop(*queue, thread->loop(), *this)); });
  }
  void leave() {
    thread->call([&] {
      initiator::leave_loop(*queue, thread->loop());
      thread->loop().forget(*this);
    });
  }
  // `request` starts one request on the queue.
  std::future<Errc> begin(const std::function<Errc()>& request) {
    std::future<Errc> status;
    thread->call([&] {
      status = (status_ = {}).get_future();
      EXPECT_OK(request());
      queue->submit();
      thread->loop().wake(*this);
    });
    return status;
  }
  std::future<Errc> begin_read() {
    return begin([&] { return queue->read(0, buffer.segment(0, kBlock), 0); });
  }

  const std::uint32_t kPage = os::page_bytes();
  os::Fd memory_file{memfd_create("guest", MFD_CLOEXEC)};
  os::Mapping memory;
  std::unique_ptr<local::Host> host;
  std::unique_ptr<os::LoopThread> thread = must(os::LoopThread::start("worker"));
  std::shared_ptr<initiator::Session> session;
  Buffer buffer;
  std::optional<Queue> queue;

 private:
  bool poll() override {
    IoCompletion done{};
    if (queue->poll({&done, 1}) == 0) return false;
    status_.set_value(done.status);
    return true;
  }
  bool arm() override { return queue->arm(); }

  std::promise<Errc> status_;
};

class LocalMemory : public LocalSession, public ::testing::WithParamInterface<const char*> {};
INSTANTIATE_TEST_SUITE_P(, LocalMemory, ::testing::Values("ram", "file", "file,direct"));

TEST_P(LocalMemory, a_missing_page_never_becomes_data) {
  start(open_volume(GetParam()));
  const auto write_page = [&](std::uint64_t page) {
    return begin([&] { return queue->write(0, buffer.segment(page * kPage, kBlock), 0); }).get();
  };
  std::ranges::fill(memory.bytes(), std::byte{7});
  ASSERT_OK(write_page(1));
  ASSERT_EQ(ftruncate(memory_file.get(), kPage), 0);
  EXPECT_EQ(write_page(1), Errc::kIo);
  memory.data()[kPage] = std::byte{1};  // Puts zeros in the page's place.
  ASSERT_TRUE(memory.damaged());
  EXPECT_EQ(write_page(1), Errc::kIo);

  const Buffer sound = must(initiator::Internals::allocate(*session, kBlock));
  ASSERT_OK(begin([&] { return queue->read(0, sound.segment(0, kBlock), 0); }).get());
  EXPECT_TRUE(Data(sound.data(), sound.data() + kBlock) == Data(kBlock, std::byte{7}));
}

TEST_F(LocalSession, a_hung_flush_times_out_and_the_session_returns_after_it_has_ended) {
  start(faulty = std::make_shared<FaultyVolume>(open_volume("file")), 200ms);
  faulty->stall(1);
  // On a slow machine one can time out before it reaches the volume.
  while (faulty->stalled() == 0)
    ASSERT_EQ(begin([&] { return queue->flush(0); }).get(), Errc::kTimedOut);
  EXPECT_FALSE(session->attached());
  faulty->resume();
  EXPECT_TRUE(eventually([&] { return begin_read().get() == Errc::kOk; }));
}

TEST_F(LocalSession, an_abandoned_session_keeps_a_request_while_the_volume_uses_its_memory) {
  start(faulty = std::make_shared<FaultyVolume>(open_volume("file")));
  faulty->stall(1);
  auto status = begin_read();
  ASSERT_TRUE(eventually([&] { return faulty->stalled() == 1; }));
  session->abandon({Errc::kCancelled, "abandoned"});
  ASSERT_TRUE(target_log.shows("ended the session"));
  EXPECT_EQ(status.wait_for(20ms), std::future_status::timeout);
  faulty->resume();
  EXPECT_EQ(status.get(), Errc::kCancelled);
}

TEST_F(LocalSession, a_queue_is_destroyed_only_after_the_volume_has_left_its_memory) {
  start(faulty = std::make_shared<FaultyVolume>(open_volume("file")));
  faulty->stall(1);
  begin_read();
  ASSERT_TRUE(eventually([&] { return faulty->stalled() == 1; }));
  leave();
  auto destroyed = std::async(std::launch::async, [&] { queue.reset(); });
  EXPECT_EQ(destroyed.wait_for(20ms), std::future_status::timeout);
  faulty->resume();
  destroyed.get();
}

}  // namespace
}  // namespace farblock::test
