// The block tests' rig.
#include "rig.h"

#include <algorithm>
#include <cstdlib>

#include "os/fd.h"
#include "volume/io_channel.h"
#include "volume/spec.h"

#ifdef __SANITIZE_THREAD__
extern "C" void AnnotateBenignRaceSized(const char* file, int line, const volatile void* start,
                                        std::size_t size_bytes, const char* description);
#endif

namespace farblock::test {

std::vector<std::string> listen_addresses() {
  const char* chosen = std::getenv("FARBLOCK_TEST_LISTEN");
  if (chosen != nullptr && *chosen != '\0') return {chosen};
  return {"tcp://127.0.0.1:0", "shm"};
}

std::string scheme_of(const std::string& address) { return address.substr(0, address.find(':')); }

LogCallback Log::callback() {
  return [this](LogLevel, std::string_view line) {
    const std::lock_guard lock(mutex_);
    lines_.emplace_back(line);
  };
}

std::vector<std::string> Log::lines_with(std::string_view words) const {
  const std::lock_guard lock(mutex_);
  std::vector<std::string> found;
  for (const std::string& line : lines_) {
    if (line.find(words) != std::string::npos) found.push_back(line);
  }
  return found;
}

::testing::AssertionResult Log::shows(std::string_view words) const {
  if (eventually([&] { return !lines_with(words).empty(); })) return ::testing::AssertionSuccess();
  auto failure = ::testing::AssertionFailure() << "no line has '" << words << "':";
  for (const std::string& line : lines_with("")) failure << "\n" << line;
  return failure;
}

void FaultyVolume::execute(volume::Request& request) {
  const bool flush = request.operation == block::Op::kFlush;
  if (flush) ++flushes;
  if (request.force_unit_access) ++durable_writes;
  if (const Errc result = next_result_.exchange(Errc::kOk); result != Errc::kOk) {
    if (flush) ++failed_syncs_;
    return request.channel->complete(request, result);
  }
  if (to_stall_ > 0) {
    const std::lock_guard lock(mutex_);
    if (to_stall_-- > 0) return stalled_.push_back(&request);
  }
  Layer::execute(request);
}

std::size_t FaultyVolume::stalled() const {
  const std::lock_guard lock(mutex_);
  return stalled_.size();
}

void FaultyVolume::resume() {
  const std::lock_guard lock(mutex_);
  to_stall_ = 0;
  const auto channel = must(volume::IoChannel::create());
  for (volume::Request* request : std::exchange(stalled_, {})) {
    volume::Request copy = *request;
    copy.on_complete = [](volume::Request&) {};
    channel->start(lower(), copy);
    while (!channel->poll()) {
      if (channel->arm()) os::wait_readable(channel->fd(), 1s);
    }
    request->channel->post_completion(*request, copy.result);
  }
}

Rig::~Rig() {
  if (faulty) faulty->resume();
}

std::shared_ptr<volume::Volume> Rig::open_volume(const std::string& kind, const std::string& name) {
  const std::string extras = kind.substr(std::min(kind.find(','), kind.size()));
  const std::string spec =
      kind.starts_with("ram")
          ? fmt::format("ram:{}{}", kVolumeBytes, extras)
          : fmt::format("file:{},size={}{}", scratch.path(name + ".img"), kVolumeBytes, extras);
  auto opened = must(volume::open(must(volume::parse_spec(spec))));
#ifdef __SANITIZE_THREAD__
  // Only the client orders the workers' accesses to a disk's blocks, over a connection that
  // ThreadSanitizer cannot follow.
  if (const auto blocks = opened->direct_access().memory; !blocks.empty()) {
    AnnotateBenignRaceSized(__FILE__, __LINE__, blocks.data(), blocks.size(), "a RAM volume");
  }
#endif
  return opened;
}

void Rig::listen_on(const std::string& listen) {
  settings.listen.insert(settings.listen.begin(),
                         listen == "shm" ? "shm:" + scratch.path("t.sock") : listen);
}

void Rig::serve(const std::string& listen, const std::string& kind) {
  listen_on(listen);
  serve_again(kind);
}

void Rig::serve_faulty(const std::string& listen, const std::string& options) {
  listen_on(listen);
  faulty = std::make_shared<FaultyVolume>(open_volume("file" + options));
  settings.volumes.push_back({"v", faulty});
  start_target();
}

void Rig::serve_again(const std::string& kind) {
  settings.volumes.push_back({"v", open_volume(kind)});
  start_target();
}

void Rig::start_target() {
  settings.state_folder = scratch.path();
  settings.log = target_log.callback();
  // On loopback UCX runs over TCP.
  if (!settings.listen.empty() && scheme_of(settings.listen.front()) == "ucx") {
    settings.access.insecure = true;
  }
  target = must(target::Target::start(settings));
  settings.listen = target->addresses();
}

void Rig::stop_target() {
  EXPECT_OK(target->stop(20s));
  target.reset();
  settings.volumes.clear();
  faulty.reset();
}

std::string Rig::address(const std::string& volume) const {
  return settings.listen.front() + "/" + volume;
}

DiskOptions Rig::options(bool writable, const std::string& name) {
  return {.writable = writable, .name = name, .control_timeout = 20s, .log = client_log.callback()};
}

Data read(Disk& disk, std::uint64_t offset_bytes, std::size_t size_bytes) {
  Data data(size_bytes);
  must(disk.read(offset_bytes, data));
  return data;
}

IoCompletion next(Queue& queue) {
  IoCompletion done{};
  if (queue.wait({&done, 1}, 30s) == 0) throw std::runtime_error("no completion came");
  return done;
}

bool poll_until(Queue& queue, const std::function<bool()>& done) {
  return eventually([&] {
    IoCompletion early{};
    EXPECT_EQ(queue.poll({&early, 1}), 0U) << describe(early.status);
    return done();
  });
}

Buffer buffer_with(Disk& disk, const Data& content) {
  Buffer buffer = must(disk.allocate(content.size()));
  std::copy(content.begin(), content.end(), buffer.data());
  return buffer;
}

}  // namespace farblock::test
