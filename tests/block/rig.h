// A real target in the test's process, and the means to watch it and to make its volume misbehave.
#pragma once

#include <atomic>
#include <mutex>
#include <string>
#include <vector>

#include "farblock/disk.h"
#include "initiator/session.h"
#include "os/error.h"
#include "os/text/units.h"
#include "support/testing.h"
#include "target/target.h"
#include "volume/layers/layer.h"

namespace farblock::test {

using namespace std::chrono_literals;
using Data = std::vector<std::byte>;

inline constexpr std::uint64_t kVolumeBytes = 16 * kMiB;
inline constexpr std::uint32_t kBlock = 4096;

/// tcp and shm, or only the address in $FARBLOCK_TEST_LISTEN. "shm" stands for a scratch socket.
std::vector<std::string> listen_addresses();
std::string scheme_of(const std::string& address);

class Log {
 public:
  LogCallback callback();
  [[nodiscard]] std::vector<std::string> lines_with(std::string_view words) const;
  /// Waits for such a line.
  [[nodiscard]] ::testing::AssertionResult shows(std::string_view words) const;

 private:
  mutable std::mutex mutex_;
  std::vector<std::string> lines_;
};

/// A layer over a real volume. It can hold requests back, and fail its syncs as Linux does.
class FaultyVolume final : public volume::Layer {
 public:
  explicit FaultyVolume(std::shared_ptr<volume::Volume> real)
      : Layer(std::move(real)), info_(lower().info()) {}

  [[nodiscard]] const volume::Info& info() const override { return info_; }
  [[nodiscard]] std::uint64_t failed_syncs() const override {
    return Layer::failed_syncs() + failed_syncs_;
  }
  void execute(volume::Request& request) override;

  /// Before any queue is opened: the target is not to let it work on an initiator's memory.
  void require_staging() { info_.io_outlives_process = true; }
  /// Holds the next `count` requests back.
  void stall(int count) { to_stall_ = count; }
  [[nodiscard]] std::size_t stalled() const;
  /// Carries them out, and holds no more back.
  void resume();

  /// The next request ends with `result`, and is not run.
  void fail_next(Errc result) { next_result_.store(result); }

  std::atomic<int> flushes{0};
  std::atomic<int> durable_writes{0};

 private:
  volume::Info info_;
  std::atomic<std::uint64_t> failed_syncs_{0};
  std::atomic<Errc> next_result_{Errc::kOk};
  std::atomic<int> to_stall_{0};
  mutable std::mutex mutex_;
  std::vector<volume::Request*> stalled_;
};

class Rig : public ::testing::Test {
 protected:
  ~Rig() override;

  /// `kind` is "ram" or "file", with any options after commas. A name's file is always the same.
  std::shared_ptr<volume::Volume> open_volume(const std::string& kind,
                                              const std::string& name = "v");
  /// Serves a file volume "v" through `faulty`.
  void serve_faulty(const std::string& listen, const std::string& options = "");
  /// Serves a volume "v", and whatever `settings` has already.
  void serve(const std::string& listen, const std::string& kind);
  void start_target();
  /// Lets go of the volumes too.
  void stop_target();
  /// On the same address.
  void serve_again(const std::string& kind);

  [[nodiscard]] std::string address(const std::string& volume = "v") const;
  DiskOptions options(bool writable = true, const std::string& name = "");
  Disk open(bool writable = true) { return must(Disk::open(address(), options(writable))); }

  Scratch scratch;
  Log target_log;
  Log client_log;
  target::Settings settings;
  std::shared_ptr<FaultyVolume> faulty;
  std::unique_ptr<target::Target> target;

 private:
  void listen_on(const std::string& listen);
};

/// A Rig for each of listen_addresses().
class OnEachTransport : public Rig, public ::testing::WithParamInterface<std::string> {};

#define ON_EACH_TRANSPORT(Suite)                                          \
  INSTANTIATE_TEST_SUITE_P(                                               \
      , Suite, ::testing::ValuesIn(::farblock::test::listen_addresses()), \
      [](const auto& each) { return ::farblock::test::scheme_of(each.param); })

Data read(Disk& disk, std::uint64_t offset_bytes, std::size_t size_bytes = kBlock);
/// Waits for one completion; none ends the test.
IoCompletion next(Queue& queue);
/// Polls `queue`, which must complete nothing, until `done`.
bool poll_until(Queue& queue, const std::function<bool()>& done);
Buffer buffer_with(Disk& disk, const Data& content);

/// The same key for the same seed.
inline Key key_of(std::uint64_t seed) {
  const std::vector<std::byte> secret = random_bytes(kKeyBytes, seed);
  return Key::from_secret(std::span(secret).first<kKeyBytes>());
}

}  // namespace farblock::test
