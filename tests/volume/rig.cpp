// The system calls behind rig.h.
#include "rig.h"

#include <fcntl.h>
#include <linux/loop.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <future>

#include "os/error.h"
#include "os/memory/mapping.h"

namespace farblock::volume::rig {
namespace {

// The list of the driver that is polling on this thread.
thread_local std::deque<Request*>* completed_by_poll = nullptr;

void require(bool condition, const std::string& what) {
  if (!condition) throw std::runtime_error(what + " failed: " + errno_error(errno).message);
}

}  // namespace

Result<std::shared_ptr<Volume>> open_text(const std::string& text, const LogCallback& log) {
  auto spec = parse_spec(text);
  FARBLOCK_TRY(spec);
  spec->lock_timeout = {};
  return open(*spec, log);
}

void write_file(const std::string& path, const Data& data) {
  const os::Fd file(::open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0600));
  require(std::cmp_equal(::write(file.get(), data.data(), data.size()), data.size()), path);
}

Data read_file(const std::string& path) {
  Data data(std::filesystem::file_size(path));
  const os::Fd file(::open(path.c_str(), O_RDONLY));
  require(std::cmp_equal(::read(file.get(), data.data(), data.size()), data.size()), path);
  return data;
}

std::uint64_t allocated_bytes(const std::string& path) {
  struct stat status {};
  require(stat(path.c_str(), &status) == 0, path);
  return status.st_blocks * 512;
}

void shell(const std::string& command) {
  require(std::system(("PATH=$PATH:/usr/sbin; " + command).c_str()) == 0, command);
}

void Driver::start(Volume& volume, Request& request) {
  request.on_complete = [](Request& done) { completed_by_poll->push_back(&done); };
  channel_->start(volume, request);
}

Request& Driver::next() {
  completed_by_poll = &completed_;
  const TimePoint deadline = os::now() + std::chrono::seconds(30);
  while (completed_.empty()) {
    if (channel_->poll()) continue;  // It may have been a request that the volume started.
    if (channel_->arm()) os::wait_readable(channel_->fd(), deadline - os::now());
    if (os::now() >= deadline) throw std::runtime_error("no request completed");
  }
  Request& request = *completed_.front();
  completed_.pop_front();
  return request;
}

Errc Driver::run(Request request) {
  start(*volume_, request);
  EXPECT_EQ(&next(), &request);
  return request.result;
}

Errc Driver::transfer(Request request, std::span<std::byte> data) {
  const iovec segment{data.data(), data.size()};
  request.length_bytes = data.size();
  request.segments = {&segment, 1};
  return run(request);
}

Errc Driver::write(std::uint64_t offset_bytes, const Data& data, bool force_unit_access) {
  const auto aligned = test::must(os::Mapping::anonymous(data.size()));
  std::memcpy(aligned.data(), data.data(), data.size());
  return transfer({.operation = block::Op::kWrite,
                   .force_unit_access = force_unit_access,
                   .offset_bytes = offset_bytes},
                  aligned.bytes());
}

Data Driver::read(std::uint64_t offset_bytes, std::size_t size_bytes) {
  const auto aligned = test::must(os::Mapping::anonymous(size_bytes));
  std::memset(aligned.data(), 0xee, size_bytes);
  const Errc result = transfer({.offset_bytes = offset_bytes}, aligned.bytes());
  if (result != Errc::kOk) throw std::runtime_error(std::string(describe(result)));
  return {aligned.data(), aligned.data() + size_bytes};
}

LogCallback Log::callback() {
  return [this](LogLevel, std::string_view line) {
    const std::lock_guard lock(mutex_);
    text_.append(line).push_back('\n');
  };
}

bool Log::holds(std::string_view words) {
  const std::lock_guard lock(mutex_);
  return text_.find(words) != std::string::npos;
}

Result<LoopDevice> LoopDevice::attach(const std::string& file, unsigned sector_bytes,
                                      bool read_only) {
  const os::Fd control(::open("/dev/loop-control", O_RDWR | O_CLOEXEC));
  if (!control) return fail_errno("no loop devices");
  const os::Fd backing(::open(file.c_str(), (read_only ? O_RDONLY : O_RDWR) | O_CLOEXEC));
  loop_config config{.fd = static_cast<__u32>(backing.get()), .block_size = sector_bytes};
  config.info.lo_flags = LO_FLAGS_AUTOCLEAR;
  while (true) {
    LoopDevice device;
    device.path_ = fmt::format("/dev/loop{}", ioctl(control.get(), LOOP_CTL_GET_FREE));
    device.fd_.reset(::open(device.path_.c_str(), O_RDWR | O_CLOEXEC));
    if (device.fd_ && ioctl(device.fd_.get(), LOOP_CONFIGURE, &config) == 0) return device;
    if (errno != EBUSY) return fail_errno("cannot set up {}", device.path_);
  }
}

bool with_private_mounts(const std::function<void()>& body) {
  return std::async(std::launch::async,
                    [&] {
                      if (unshare(CLONE_NEWNS) != 0) return false;
                      require(mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0,
                              "mount");
                      body();
                      return true;
                    })
      .get();
}

}  // namespace farblock::volume::rig
