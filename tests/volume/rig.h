// What the volume tests share: a driver for a channel, and real devices and mounts.
#pragma once

#include <deque>
#include <mutex>

#include "os/fd.h"
#include "os/text/units.h"
#include "support/testing.h"
#include "volume/io_channel.h"
#include "volume/spec.h"

namespace farblock::volume::rig {

using Data = std::vector<std::byte>;

/// On a filesystem with a device behind it, which /tmp need not be.
inline constexpr const char* kDiskFolder = "/var/tmp";

Result<std::shared_ptr<Volume>> open_text(const std::string& text, const LogCallback& log = {});
void write_file(const std::string& path, const Data& data);
Data read_file(const std::string& path);
std::uint64_t allocated_bytes(const std::string& path);
/// Runs a shell command that must succeed.
void shell(const std::string& command);

/// Runs requests on a channel of its own, sleeping on its descriptor as a worker does.
class Driver {
 public:
  explicit Driver(std::shared_ptr<Volume> volume) : volume_(std::move(volume)) {}

  [[nodiscard]] Volume& volume() const { return *volume_; }
  [[nodiscard]] IoChannel& channel() const { return *channel_; }

  void start(Volume& volume, Request& request);
  /// The requests that next() has yet to return.
  [[nodiscard]] std::size_t in_flight() const { return channel_->in_flight() + completed_.size(); }
  /// The next request to complete. Throws if the descriptor stays silent.
  Request& next();
  Errc run(Request request);
  Errc write(std::uint64_t offset_bytes, const Data& data, bool force_unit_access = false);
  /// Throws if it fails.
  Data read(std::uint64_t offset_bytes, std::size_t size_bytes);
  Errc flush() { return run({.operation = block::Op::kFlush}); }

 private:
  Errc transfer(Request request, std::span<std::byte> data);

  std::shared_ptr<Volume> volume_;
  std::deque<Request*> completed_;
  std::unique_ptr<IoChannel> channel_ = test::must(IoChannel::create());
};

class Log {
 public:
  LogCallback callback();
  bool holds(std::string_view words);

 private:
  std::mutex mutex_;
  std::string text_;
};

/// Goes when its last user closes it.
class LoopDevice {
 public:
  static Result<LoopDevice> attach(const std::string& file, unsigned sector_bytes = 512,
                                   bool read_only = false);
  [[nodiscard]] const std::string& path() const { return path_; }

 private:
  os::Fd fd_;
  std::string path_;
};

/// Runs `body` on a thread whose mounts nobody else sees; false, and not at all, without the right.
bool with_private_mounts(const std::function<void()>& body);

}  // namespace farblock::volume::rig
