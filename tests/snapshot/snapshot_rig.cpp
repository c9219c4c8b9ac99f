#include "snapshot_rig.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mount.h>
#include <sys/statvfs.h>

#include <array>
#include <filesystem>
#include <random>

#include "os/error.h"
#include "os/memory/mapping.h"

#ifdef __SANITIZE_THREAD__
extern "C" void AnnotateBenignRaceSized(const char* file, int line, const volatile void* address,
                                        std::size_t size_bytes, const char* description);
#endif

namespace farblock::exports::rig {
namespace {

// Each sector of a write holds the request's number, plus one, in all of its words.
Data stamped(std::uint64_t stamp, std::uint64_t size_bytes) {
  Data data(size_bytes);
  std::memcpy(data.data(), &stamp, sizeof(stamp));
  for (std::size_t done = sizeof(stamp); done < size_bytes; done *= 2) {
    std::memcpy(&data[done], data.data(), std::min(done, size_bytes - done));
  }
  return data;
}

}  // namespace

std::shared_ptr<ExportedVolume> serve(std::shared_ptr<volume::Volume> volume,
                                      const std::string& state_folder) {
  volume->set_in_use(true);
  return must(ExportedVolume::create(
      {.name = "v", .volume = std::move(volume), .state_folder = state_folder, .workers = 1}));
}

std::shared_ptr<volume::Volume> open_volume(const std::string& spec) {
  auto opened = must(volume::rig::open_text(spec));
#ifdef __SANITIZE_THREAD__
  // A snapshot reads with no lock, and drops what a writer was admitted to meanwhile.
  if (const auto blocks = opened->direct_access().memory; !blocks.empty()) {
    AnnotateBenignRaceSized(__FILE__, __LINE__, blocks.data(), blocks.size(), "a RAM volume");
  }
#endif
  return opened;
}

bool on_filesystem(const std::string& kind, unsigned size_mib,
                   const std::function<void(const std::string&)>& body) {
  const test::Scratch scratch;
  const std::string folder = scratch.path("mnt");
  std::filesystem::create_directory(folder);
  return volume::rig::with_private_mounts([&] {
    shell(kind == "tmpfs"
              ? fmt::format("mount -t tmpfs -o size={}M none {}", size_mib, folder)
              : fmt::format("truncate -s {0}M {1}.fs && mkfs.{2} -q {1}.fs >/dev/null && "
                            "mount -o loop {1}.fs {1}",
                            size_mib, folder, kind));
    body(folder);
    umount2(folder.c_str(), MNT_DETACH);
  });
}

std::uint64_t free_bytes(const std::string& folder) {
  struct statvfs status {};
  EXPECT_EQ(statvfs(folder.c_str(), &status), 0);
  return status.f_bavail * status.f_frsize;
}

WriterQueue::WriterQueue(ExportedVolume& source) : source_(source) {
  gate_.emplace(source.write_gate, source.filesystem, mailbox_,
                QueueGate::Callbacks{
                    .changes_in_flight =
                        [this] {
                          for (Change* change : in_flight_) change->met_guard = true;
                          return std::vector<const volume::Request*>(in_flight_.begin(),
                                                                     in_flight_.end());
                        },
                    .resume = [this](volume::Request& held) { start(static_cast<Change&>(held)); },
                    .on_progress = [](const volume::Request& /*held*/) {}});
  gate_->join();
  worker_ = std::jthread([this] { work(); });
}

WriterQueue::~WriterQueue() {
  mailbox_->post([this] { stopping_ = true; });
}

Errc WriterQueue::write(std::uint64_t offset_bytes, const Data& data) {
  const auto aligned = must(os::Mapping::anonymous(data.size()));
  std::memcpy(aligned.data(), data.data(), data.size());
  return run(Op::kWrite, offset_bytes, data.size(), {aligned.data(), data.size()});
}

Errc WriterQueue::clear(Op operation, std::uint64_t offset_bytes, std::uint64_t length_bytes) {
  return run(operation, offset_bytes, length_bytes, {});
}

Errc WriterQueue::run(Op operation, std::uint64_t offset_bytes, std::uint64_t length_bytes,
                      iovec data) {
  Change change;
  change.operation = operation;
  change.offset_bytes = offset_bytes;
  change.length_bytes = length_bytes;
  if (operation == Op::kWrite) change.segments = {&data, 1};
  change.queue = this;
  change.on_complete = [](volume::Request& done) {
    static_cast<Change&>(done).queue->finish(static_cast<Change&>(done));
  };
  std::future<Errc> result = change.done.get_future();
  mailbox_->post([&] { start(change); });
  return result.get();
}

void WriterQueue::work() {
  while (!stopping_) {
    if (mailbox_->run() || channel_->poll() || !channel_->arm()) continue;
    std::array<pollfd, 2> events{{{mailbox_->fd(), POLLIN, 0}, {channel_->fd(), POLLIN, 0}}};
    poll(events.data(), events.size(), -1);
  }
}

void WriterQueue::start(Change& change) {
  if (gate_->is_guarded() && !gate_->passes(change, change)) return;
  {
    static std::mutex counting;  // All queues count as the volume's one worker.
    const std::lock_guard lock(counting);
    source_.stats(0).begin_change();
  }
  in_flight_.push_back(&change);
  channel_->start(*source_.volume, change);
}

void WriterQueue::finish(Change& change) {
  in_flight_.remove(&change);
  if (change.met_guard) gate_->end_change(change, change);
  if (change.result == Errc::kNoSpace && gate_->holds_for_space(change, change)) return;
  std::promise<Errc> done = std::move(change.done);
  done.set_value(change.result);
}

OrderedWriter::OrderedWriter(std::vector<WriterQueue*> queues, block::Extent range,
                             std::uint64_t sector_bytes)
    : range_(range),
      sector_bytes_(sector_bytes),
      thread_([this, queues = std::move(queues)](const std::stop_token& stop) {
        for (std::uint64_t number = 0; !stop.stop_requested(); ended_ = ++number) {
          WriterQueue& queue = *queues[number % queues.size()];
          const Step next = step(number);
          const std::uint64_t offset = range_.offset_bytes + next.first_sector * sector_bytes_;
          const std::uint64_t length = next.sectors * sector_bytes_;
          EXPECT_OK(next.operation == Op::kWrite ? queue.write(offset, stamped(number + 1, length))
                                                 : queue.clear(next.operation, offset, length));
        }
      }) {}

// The first request fills the range. Discards are whole pages, which every source here zeroes.
OrderedWriter::Step OrderedWriter::step(std::uint64_t number) const {
  const std::uint64_t all = range_.length_bytes / sector_bytes_;
  if (number == 0) return {Op::kWrite, 0, all};
  std::minstd_rand random(stable_hash(raw_text_of(number)) % 2'000'000'000 + 1);
  const std::uint64_t kind = random() % 32;
  Step chosen{kind == 0 ? Op::kDiscard : kind == 1 ? Op::kWriteZeroes : Op::kWrite};
  chosen.sectors = 1 + random() % ((kind < 4 ? 200 : 12) * kKiB / sector_bytes_);
  chosen.first_sector = random() % (all - chosen.sectors - 8);
  if (chosen.operation != Op::kDiscard) return chosen;
  return {Op::kDiscard, round_down(chosen.first_sector, 8), round_up(chosen.sectors, 8)};
}

std::uint64_t OrderedWriter::await(std::uint64_t more) const {
  const std::uint64_t goal = ended_ + more;
  EXPECT_TRUE(test::eventually([&] { return ended_ >= goal; })) << "the writer hangs";
  return ended_;
}

::testing::AssertionResult OrderedWriter::shows_moment(const Data& image, std::uint64_t earliest,
                                                       std::uint64_t latest) const {
  std::vector<std::uint64_t> found(range_.length_bytes / sector_bytes_);
  for (std::size_t sector = 0; sector < found.size(); ++sector) {
    const std::byte* const bytes = &image.at(range_.offset_bytes + sector * sector_bytes_);
    std::memcpy(&found[sector], bytes, 8);
    if (std::memcmp(bytes, bytes + 8, sector_bytes_ - 8) != 0) {
      return ::testing::AssertionFailure() << "sector " << sector << " is torn";
    }
  }
  std::vector<std::uint64_t> model(found.size());
  for (std::uint64_t ended = 0; ended <= latest; ++ended) {
    if (ended >= earliest && model == found) return ::testing::AssertionSuccess();
    const Step next = step(ended);
    std::fill_n(&model[next.first_sector], next.sectors,
                next.operation == Op::kWrite ? ended + 1 : 0);
  }
  return ::testing::AssertionFailure() << "it is no state from " << earliest << " to " << latest
                                       << "; its newest stamp is " << std::ranges::max(found);
}

FileDestination::FileDestination(const std::string& path, std::uint64_t size_bytes)
    : fd_(open(path.c_str(), O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0600)) {
  EXPECT_EQ(ftruncate(fd_.get(), size_bytes), 0);
}

Result<> FileDestination::write(std::uint64_t, Bytes) {
  return fail(Errc::kIo, "a destination with a file is written through its descriptor");
}

Result<> MemoryDestination::write(std::uint64_t offset_bytes, Bytes bytes) {
  if (before_write) FARBLOCK_TRY(before_write());
  if (!within(offset_bytes, bytes.size(), data.size())) return fail(Errc::kIo, "past the end");
  std::memcpy(&data[offset_bytes], bytes.data(), bytes.size());
  written_bytes += bytes.size();
  return {};
}

Result<> copy(const std::shared_ptr<ExportedVolume>& source, volume::CopyDestination& destination,
              const std::stop_token& stop) {
  CopyProgress progress;
  const std::uint64_t size_bytes = source->size().size_bytes;
  FARBLOCK_TRY(copy_moment(source, size_bytes, destination, progress, stop, {}));
  EXPECT_EQ(progress.done_bytes, size_bytes);
  EXPECT_EQ(progress.total_bytes, size_bytes);
  return {};
}

Result<> copy(const std::shared_ptr<ExportedVolume>& source, const std::string& path) {
  FileDestination destination(path, source->size().size_bytes);
  return copy(source, destination);
}

void HookedVolume::run_once(std::function<void()>& hook) {
  std::unique_lock lock(mutex_);
  const std::function<void()> taken = std::exchange(hook, nullptr);
  lock.unlock();
  if (taken) taken();
}

Result<block::ExtentMap> HookedVolume::extents(block::Extent range, std::size_t max_extents) {
  run_once(before_extents);
  return Layer::extents(range, max_extents);
}

void HookedVolume::execute(volume::Request& request) {
  if (request.operation == Op::kRead) run_once(before_read);
  Layer::execute(request);
}

}  // namespace farblock::exports::rig
