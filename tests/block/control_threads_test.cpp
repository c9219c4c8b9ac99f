// Disks share two threads, and none of them can hold up another.
#include "initiator/control/control_threads.h"

#include <csignal>
#include <filesystem>
#include <fstream>
#include <future>
#include <optional>

#include "bridge/bridge.h"
#include "local/host.h"
#include "rig.h"

namespace farblock::test {
namespace {

using initiator::ControlContext;

// The /proc folders of the control threads.
std::vector<std::filesystem::path> control_threads() {
  std::vector<std::filesystem::path> found;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::ifstream file(task.path() / "comm");
    std::string name;
    file >> name;
    if (name == "fb-control-loop" || name == "fb-strands") found.push_back(task.path());
  }
  return found;
}

bool control_threads_become(std::size_t count) {
  return eventually([&] { return control_threads().size() == count; });
}

bool blocks_signal(const std::filesystem::path& thread, int signal) {
  std::ifstream status(thread / "status");
  std::string word;
  while (status >> word && word != "SigBlk:") continue;
  std::uint64_t mask = 0;
  status >> std::hex >> mask;
  return (mask >> (signal - 1) & 1) != 0;
}

// Blocks those who enter until it is opened. Open it before destroying what waits for them.
class Barrier {
 public:
  void enter() {
    ++entered;
    opened_.wait(false);
  }
  void open() {
    opened_ = true;
    opened_.notify_all();
  }

  std::atomic<std::size_t> entered{0};

 private:
  std::atomic<bool> opened_{false};
};

TEST(Strands, a_strand_runs_its_tasks_in_order_and_then_its_step_until_that_ends_it) {
  const ControlContext context = must(ControlContext::create());
  initiator::Strand& strand = *context.strand();
  std::string seen;
  strand.post([&] { seen += 'a'; });
  strand.post([&] { seen += strand.is_current() ? 'b' : '?'; });
  TimePoint deadline;
  strand.start([&](TimePoint now) -> std::optional<TimePoint> {
    seen += now >= deadline ? 's' : '?';
    deadline = now + 2ms;
    return seen.size() < 5 ? std::optional(deadline) : std::nullopt;
  });
  strand.join();
  strand.post([&] { seen += '?'; });
  EXPECT_EQ(seen, "absss");
  EXPECT_FALSE(strand.is_current());
}

TEST(Strands, lines_of_the_control_loop_are_logged_by_the_strand_and_are_bounded) {
  const ControlContext context = must(ControlContext::create());
  std::size_t lines = 0;
  const LogCallback guarded = context.guard([&](LogLevel, std::string_view) {
    EXPECT_TRUE(context.strand()->is_current());
    ++lines;
  });
  context.threads()->loop_thread().call([&] {
    for (int i = 0; i < 5000; ++i) guarded(LogLevel::kInfo, "a line");
  });
  context.give_up();
  EXPECT_EQ(lines, 4096U);
}

class SharedThreads : public OnEachTransport {
 protected:
  SharedThreads() { serve(GetParam(), "file"); }

  // A device's domain is slow to open.
  static std::size_t many(std::size_t count) {
    const std::string scheme = scheme_of(GetParam());
    return scheme == "tcp" || scheme == "shm" ? count : 3;
  }
  void restart_target() {
    stop_target();
    serve_again("file");
  }
  // Calls `action` for each line that has `words`.
  Disk open_reacting(const std::string& at, const char* words, std::function<void()> action) {
    DiskOptions chosen = options(false);
    chosen.log = [words, react = std::move(action)](LogLevel, std::string_view line) {
      if (line.find(words) != std::string_view::npos) react();
    };
    return must(Disk::open(at, chosen));
  }
  std::unique_ptr<bridge::Bridge> start_bridge() {
    return must(bridge::Bridge::start({.disks = {{socket, {address()}}}, .control_timeout = 20s}));
  }

  const std::string socket = scratch.path("v.sock");
};
ON_EACH_TRANSPORT(SharedThreads);

TEST_P(SharedThreads, many_disks_reconnect_at_once_and_each_logs_to_its_own_callback) {
  std::vector<Log> logs(many(200));
  std::vector<Disk> disks;
  for (Log& log : logs) {
    DiskOptions chosen = options(false);
    chosen.log = log.callback();
    disks.push_back(must(Disk::open(address(), chosen)));
  }
  EXPECT_TRUE(control_threads_become(2));
  restart_target();
  for (const Log& log : logs) {
    ASSERT_TRUE(log.shows("attached to"));
    EXPECT_EQ(log.lines_with("attached to").size(), 1U);
  }
  for (Disk& disk : disks) ASSERT_OK(disk.write_mark());
  EXPECT_TRUE(control_threads_become(2));
  disks.clear();
  EXPECT_TRUE(control_threads_become(0));
}

TEST_P(SharedThreads, vhost_disks_and_a_bridge_use_the_same_two_which_take_no_signal) {
  const auto bridge = start_bridge();
  const std::string local_socket = scratch.path("local.sock");
  must(must(bridge->start_host(scratch.path()))->add_volume({"w", open_volume("ram", "w")}));
  must(bridge->add_disk({.socket = local_socket, .addresses = {"ram:w"}, .volume = "w"}));
  for (const std::string& each : {socket, local_socket}) {
    Disk direct = open(false);
    Disk bridged = must(Disk::open("vhost:" + each, options()));
    EXPECT_EQ(read(bridged, 0), Data(kBlock));
    ASSERT_TRUE(control_threads_become(2));
    // A thread may end meanwhile, if another has taken its work over.
    for (const auto& thread : control_threads()) {
      const bool blocked = blocks_signal(thread, SIGINT) && blocks_signal(thread, SIGTERM);
      EXPECT_TRUE(blocked || !std::filesystem::exists(thread));
    }
  }
}

TEST_P(SharedThreads, log_callbacks_that_block_hold_up_only_their_own_disks) {
  Barrier barrier;
  std::vector<Disk> blocked;
  while (blocked.size() < many(10)) {
    blocked.push_back(open_reacting(address(), "trying again", [&] { barrier.enter(); }));
  }
  Disk bystander = open();
  const Data block = random_bytes(kBlock, 1);
  EXPECT_OK(bystander.write(0, block));
  restart_target();
  EXPECT_TRUE(eventually([&] { return barrier.entered == blocked.size(); }));
  Data seen(kBlock);
  EXPECT_OK(bystander.read(0, seen));
  EXPECT_OK(Disk::open(address(), options(false)));
  barrier.open();
  for (Disk& disk : blocked) EXPECT_EQ(read(disk, 0), block);
  EXPECT_TRUE(control_threads_become(2));
}

TEST_P(SharedThreads, a_log_callback_opens_uses_and_closes_other_disks) {
  std::optional<Disk> other = open(false);
  std::promise<Result<>> used;
  const std::string volume = address();  // The restart assigns the rig's own copy.
  const Disk disk = open_reacting(volume, "attached to", [&] {
    other.reset();
    Result<Disk> opened = Disk::open(volume, options());
    used.set_value(opened ? opened->write(0, Data(kBlock)) : fail(opened.error()));
  });
  restart_target();
  EXPECT_OK(used.get_future().get());
}

TEST_P(SharedThreads, a_log_callback_closes_its_own_disk_and_is_not_called_again) {
  for (const bool bridged : {true, false}) {
    std::unique_ptr<bridge::Bridge> bridge = bridged ? start_bridge() : nullptr;
    std::atomic<Disk*> doomed{nullptr};
    std::atomic<bool> closed{false};
    auto disk =
        std::make_unique<Disk>(open_reacting(bridged ? "vhost:" + socket : address(), "", [&] {
          EXPECT_FALSE(closed);
          const std::unique_ptr<Disk> taken(doomed.exchange(nullptr));
          closed = taken != nullptr;
        }));
    EXPECT_EQ(read(*disk, 0), Data(kBlock));
    doomed = disk.release();
    bridged ? bridge.reset() : restart_target();
    EXPECT_TRUE(control_threads_become(0));
    EXPECT_TRUE(closed);
  }
}

}  // namespace
}  // namespace farblock::test
