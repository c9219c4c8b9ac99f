// For the tests of snapshots: real volumes and filesystems, and writers that pass the real gate.
#pragma once

#include <fmt/format.h>

#include <atomic>
#include <functional>
#include <future>
#include <list>
#include <thread>

#include "../volume/rig.h"
#include "export/queue_gate.h"
#include "export/snapshot/snapshot.h"
#include "volume/layers/layer.h"

namespace farblock::exports::rig {

using block::Op;
using test::failed_with;
using test::must;
using test::random_bytes;
using volume::rig::Data;
using volume::rig::Driver;
using volume::rig::read_file;
using volume::rig::shell;
using volume::rig::write_file;

inline constexpr std::uint64_t kTiB = 1024 * kGiB;

std::shared_ptr<ExportedVolume> serve(std::shared_ptr<volume::Volume> volume,
                                      const std::string& state_folder = "");
std::shared_ptr<volume::Volume> open_volume(const std::string& spec);

/// Runs `body` with the folder of a new filesystem, such as "xfs", or "tmpfs" with its size in
/// MiB. Returns false without the right to mount.
bool on_filesystem(const std::string& kind, unsigned size_mib,
                   const std::function<void(const std::string&)>& body);
std::uint64_t free_bytes(const std::string& folder);

/// A queue on a worker of its own, which treats the gate as IoExecutor does. Thread: any.
class WriterQueue {
 public:
  explicit WriterQueue(ExportedVolume& source);
  ~WriterQueue();

  /// Both return when the change has ended.
  Errc write(std::uint64_t offset_bytes, const Data& data);
  Errc clear(Op operation, std::uint64_t offset_bytes, std::uint64_t length_bytes);

 private:
  struct Change : volume::Request, GateMarks {
    WriterQueue* queue = nullptr;
    std::promise<Errc> done;
  };

  Errc run(Op operation, std::uint64_t offset_bytes, std::uint64_t length_bytes, iovec data);
  void work();
  void start(Change& change);
  void finish(Change& change);

  ExportedVolume& source_;
  const std::shared_ptr<os::Mailbox> mailbox_ = must(os::Mailbox::create());
  const std::unique_ptr<volume::IoChannel> channel_ = must(volume::IoChannel::create());
  std::optional<QueueGate> gate_;
  std::list<Change*> in_flight_;
  bool stopping_ = false;
  std::jthread worker_;
};

/// Changes a range without pause, one request after the other, on its queues in turn. So any one
/// moment of the range is its state after some number of these requests.
class OrderedWriter {
 public:
  /// The range must read as zeros.
  OrderedWriter(std::vector<WriterQueue*> queues, block::Extent range, std::uint64_t sector_bytes);

  /// Returns once so many more requests have ended, with the number of all that have.
  std::uint64_t await(std::uint64_t more) const;
  /// Whether `image` is the volume after `earliest` to `latest` requests.
  [[nodiscard]] ::testing::AssertionResult shows_moment(const Data& image, std::uint64_t earliest,
                                                        std::uint64_t latest) const;

 private:
  struct Step {
    Op operation;
    std::uint64_t first_sector;
    std::uint64_t sectors;
  };

  [[nodiscard]] Step step(std::uint64_t number) const;

  const block::Extent range_;
  const std::uint64_t sector_bytes_;
  std::atomic<std::uint64_t> ended_{0};
  std::jthread thread_;
};

/// A new file, as a pool's draft is.
class FileDestination final : public volume::CopyDestination {
 public:
  FileDestination(const std::string& path, std::uint64_t size_bytes);
  Result<> write(std::uint64_t, Bytes) override;
  [[nodiscard]] int fd() const override { return fd_.get(); }

 private:
  const os::Fd fd_;
};

/// One with no file, as an RBD image is.
struct MemoryDestination final : volume::CopyDestination {
  explicit MemoryDestination(std::uint64_t size_bytes) : data(size_bytes) {}
  Result<> write(std::uint64_t offset_bytes, Bytes bytes) override;

  Data data;
  std::atomic<std::uint64_t> written_bytes{0};
  std::function<Result<>()> before_write;
};

Result<> copy(const std::shared_ptr<ExportedVolume>& source, volume::CopyDestination& destination,
              const std::stop_token& stop = {});
Result<> copy(const std::shared_ptr<ExportedVolume>& source, const std::string& path);

/// Lets a test act in the middle of a snapshot.
struct HookedVolume final : volume::Layer {
  using Layer::Layer;

  [[nodiscard]] int regular_file() const override { return lower().regular_file(); }
  [[nodiscard]] std::uint64_t failed_syncs() const override { return more_failed_syncs; }
  Result<std::shared_ptr<Volume>> open_temporary_snapshot() override { return own_snapshot; }
  Result<block::ExtentMap> extents(block::Extent range, std::size_t max_extents) override;
  void execute(volume::Request& request) override;

  /// Each runs once. A copy that is not of reflinks first asks for extents just after its moment.
  std::function<void()> before_extents;
  std::function<void()> before_read;
  std::atomic<std::uint64_t> more_failed_syncs{0};
  Result<std::shared_ptr<Volume>> own_snapshot = nullptr;

 private:
  void run_once(std::function<void()>& hook);

  std::mutex mutex_;
};

}  // namespace farblock::exports::rig
