// One thread reads chunks and another writes them, so that neither end waits for the other.
#include "tools/copy/copy.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <condition_variable>
#include <filesystem>
#include <mutex>

#include "block/image_format.h"
#include "initiator/address.h"
#include "os/bytes.h"
#include "os/error.h"
#include "os/file.h"
#include "os/random.h"
#include "os/text/lists.h"
#include "os/thread/thread.h"
#include "tools/copy/copy_end.h"

namespace farblock::tools {
namespace {

using initiator::is_disk_address;

/// How often a copy asks whether its source has been written, so as to fail early.
constexpr auto kWriteCheckPeriod = std::chrono::seconds(1);

/// Counts the slots that one thread has passed to the other. Closing it wakes the waiting thread.
class SlotSemaphore {
 public:
  explicit SlotSemaphore(std::size_t slots) : slots_(slots) {}

  void release() {
    const std::lock_guard lock(mutex_);
    ++slots_;
    changed_.notify_one();
  }
  void close() {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    changed_.notify_one();
  }
  /// Takes a slot. Returns false if there is none, or with `wait`, if none will come.
  bool acquire(bool wait) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return slots_ > 0 || closed_ || !wait; });
    if (slots_ == 0) return false;
    --slots_;
    return true;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::size_t slots_;
  bool closed_ = false;
};

using Chunks = std::array<Chunk, kChunkSlots>;

/// Passes each chunk from `in` through `end` and `then` to `out`. It waits for the other thread
/// only with no request in flight, which would time out while a slow pipe blocks that thread.
Result<> process_chunks(CopyEnd& end, Chunks& chunks, SlotSemaphore& in, SlotSemaphore& out,
                        const std::function<Result<>(const Chunk&)>& then) {
  bool ended = false;
  for (std::size_t started = 0, finished = 0;; ++finished) {
    while (!ended && started - finished < end.depth() && in.acquire(started == finished)) {
      Chunk& chunk = chunks[started % chunks.size()];
      FARBLOCK_TRY(end.start(chunk));
      ended = chunk.size_bytes == 0;
      if (!ended) ++started;
    }
    if (started == finished) return {};
    const Chunk& chunk = chunks[finished % chunks.size()];
    FARBLOCK_TRY(end.finish(chunk));
    FARBLOCK_TRY(then(chunk));
    out.release();
  }
}

bool is_socket(const std::string& path) { return os::has_file_type(S_IFSOCK, path); }

/// Whether a path is more likely a mistyped address: SOCKET, SOCKET/VOLUME, either of them after an
/// unknown transport, or HOST:PORT. A new file of that name would pass for a successful copy.
bool resembles_address(const std::string& path) {
  if (access(path.c_str(), F_OK) == 0) return is_socket(path);
  const std::string first = path.substr(0, path.find('/'));
  const std::size_t colon = first.rfind(':');
  const bool has_colon = colon != std::string::npos;
  const std::string rest = has_colon ? path.substr(colon + 1) : path;
  if (is_socket(rest) || is_socket(rest.substr(0, rest.rfind('/')))) return true;
  return has_colon && colon + 1 < first.size() && first.find_last_not_of("0123456789") == colon;
}

/// Whether a path is more likely a volume's spec, which only the daemons take.
bool resembles_volume_spec(const std::string& path) {
  return (path.starts_with("file:") || path.starts_with("ram:") || path.starts_with("rbd:")) &&
         access(path.c_str(), F_OK) != 0;
}

/// Returns a text that is equal for two sides that are known to be the same. A stream has none.
Result<std::string> identity_of(const std::string& side, int standard_fd) {
  if (is_disk_address(side)) {
    const auto address = initiator::DiskAddress::parse(split_at_commas(side).front());
    FARBLOCK_TRY(address);
    return address->to_string();
  }
  if (resembles_volume_spec(side)) {
    return fail(Errc::kInvalidArgument,
                "'{}' is a volume's spec; write vhost:SOCKET for a bridge's disk, a file's path "
                "alone, or ./NAME for a file of that name",
                printable(side));
  }
  if (side != "-" && resembles_address(side)) {
    return fail(Errc::kInvalidArgument,
                "'{}' is neither a file nor an address; write tcp://HOST[:PORT]/VOLUME, "
                "shm:SOCKET/VOLUME or vhost:SOCKET, or ./NAME for a file",
                printable(side));
  }
  struct stat status {};
  if ((side == "-" ? fstat(standard_fd, &status) : stat(side.c_str(), &status)) != 0) return "";
  if (S_ISBLK(status.st_mode)) return fmt::format("device {}", status.st_rdev);
  return S_ISREG(status.st_mode) ? fmt::format("file {} {}", status.st_dev, status.st_ino) : "";
}

class Copy {
 public:
  explicit Copy(const CopyOptions& options) : options_(options) {}

  Result<> run() {
    FARBLOCK_TRY(check_sides());
    FARBLOCK_TRY(open_ends());
    Result<> done = move_chunks();
    if (done) done = refuse_image(block::image_format({}, last_bytes_));
    if (done) done = refuse_empty_source();
    if (done) done = check_consistency();
    if (!done)
      return fail(done.error().code, "{}; {}", done.error().message, describe_destination());
    return destination_->commit(written_bytes_);
  }

 private:
  Result<> check_sides() const {
    const auto from = identity_of(options_.source, STDIN_FILENO);
    FARBLOCK_TRY(from);
    const auto to = identity_of(options_.destination, STDOUT_FILENO);
    FARBLOCK_TRY(to);
    if (from->empty() || *from != *to) return {};
    return fail(Errc::kInvalidArgument, "{} and {} are the same; name another destination",
                source_name_, destination_name_);
  }

  Result<> open_ends() {
    auto memory = os::SealedMemory::create("farblock-copy", ChunkMemory::kBytes);
    FARBLOCK_TRY(memory);
    memory_ = {std::move(*memory)};
    for (std::size_t i = 0; i < kChunkSlots; ++i) chunks_[i] = {i, memory_.slot(i)};

    FARBLOCK_TRY(assign(source_, is_disk_address(options_.source)
                                     ? open_disk_source(options_.source, options_.disk, memory_)
                                     : open_file_source(options_.source, source_name_)));
    total_bytes_ = source_->size_bytes();

    if (checks_format()) {
      // With `force`, opening the destination already takes it from its writer.
      const auto format = source_->image_format(options_.disk.force);
      FARBLOCK_TRY(format);
      FARBLOCK_TRY(refuse_image(*format));
    }

    // While we hold a source device, the kernel refuses a destination that overlaps it.
    std::error_code ignored;
    const os::Fd held(std::filesystem::is_block_file(options_.source, ignored)
                          ? open(options_.source.c_str(), O_RDONLY | O_EXCL | O_CLOEXEC)
                          : -1);
    const FitCheck fits = [this](std::uint64_t capacity_bytes) -> Result<> {
      if (total_bytes_.value_or(0) <= capacity_bytes) return {};
      return fail(Errc::kNoSpace,
                  "{} ({} bytes) does not fit in {} ({} bytes); nothing was written", source_name_,
                  *total_bytes_, destination_name_, capacity_bytes);
    };
    auto destination =
        is_disk_address(options_.destination)
            ? open_disk_destination(options_.destination, options_.disk, memory_, fits)
            : open_file_destination(options_.destination, destination_name_,
                                    {fits, source_->permissions(), options_.in_place});
    FARBLOCK_TRY(assign(destination_, std::move(destination)));
    if (total_bytes_) FARBLOCK_TRY(destination_->check_end(*total_bytes_));
    capacity_bytes_ = destination_->size_bytes();
    if (capacity_bytes_) source_->end_after(*capacity_bytes_ + 1);
    return {};
  }

  Result<> move_chunks() {
    SlotSemaphore empty(kChunkSlots);
    SlotSemaphore full(0);
    Result<> read;
    auto reader = os::start_thread("copy-read", [&] {
      read = process_chunks(*source_, chunks_, empty, full,
                            [&](const Chunk& chunk) { return check_chunk(chunk); });
      full.close();
    });
    FARBLOCK_TRY(reader);
    const Result<> written =
        process_chunks(*destination_, chunks_, full, empty, [&](const Chunk& chunk) {
          written_bytes_ += chunk.size_bytes;
          if (options_.progress) options_.progress(written_bytes_, total_bytes_);
          return Result<>();
        });
    empty.close();
    source_->cancel();
    reader->join();
    write_failed_ = !written;
    return written ? read : written;
  }

  /// Checks a chunk before it is written. Thread: the reader's.
  Result<> check_chunk(const Chunk& chunk) {
    if (capacity_bytes_ && !within(chunk.offset_bytes, chunk.size_bytes, *capacity_bytes_)) {
      return fail(Errc::kNoSpace, "{} does not fit in {} ({} bytes)", source_name_,
                  destination_name_, *capacity_bytes_);
    }
    FARBLOCK_TRY(destination_->check_end(chunk.offset_bytes + chunk.size_bytes));
    if (checks_format()) FARBLOCK_TRY(look_for_signature(chunk));
    if (options_.allow_inconsistent) return {};
    digest_.add(chunk);
    if (os::coarse_now() - last_write_check_ < kWriteCheckPeriod) return {};
    last_write_check_ = os::coarse_now();
    const auto written = source_->written();
    FARBLOCK_TRY(written);
    return *written == Written::kYes ? source_was_written() : Result<>();
  }

  /// A volume holds whatever its guest wrote, so only files and pipes are checked.
  [[nodiscard]] bool checks_format() const {
    return !options_.raw && !is_disk_address(options_.source);
  }

  /// A pipe's header and footer are seen only as they pass.
  Result<> look_for_signature(const Chunk& chunk) {
    if (chunk.hole) {
      last_bytes_.clear();
      return {};
    }
    const std::string_view text = text_of({chunk.data, chunk.size_bytes});
    last_bytes_.erase(
        0, last_bytes_.size() - std::min(last_bytes_.size(), block::kImageSignatureBytes));
    last_bytes_ += text.substr(text.size() - std::min(text.size(), block::kImageSignatureBytes));
    return chunk.offset_bytes == 0 ? refuse_image(block::image_format(text)) : Result<>();
  }

  Result<> refuse_image(const char* format) const {
    if (format == nullptr) return {};
    const bool has_path = options_.source != "-" && total_bytes_;
    return fail(Errc::kUnsupported,
                "{} is not a raw disk but has the format {}; add --raw to copy its bytes as they "
                "are, or convert it with: {}",
                source_name_, format,
                block::convert_command(format, has_path ? options_.source : "IMAGE"));
  }

  /// A pipe is empty when the command before it fails, and a disk would then keep its old content.
  [[nodiscard]] Result<> refuse_empty_source() const {
    if (written_bytes_ != 0 || !capacity_bytes_) return {};
    return fail(Errc::kIo, "{} is empty; check the command that made it", source_name_);
  }

  /// If nobody can tell whether the source was written, it is read again. Two equal passes show
  /// that it held the copy's content at the moment between them.
  Result<> check_consistency() {
    if (options_.allow_inconsistent) return {};
    const auto written = source_->written();
    FARBLOCK_TRY(written);
    if (*written == Written::kYes) return source_was_written();
    if (*written == Written::kNo) return {};
    source_->rewind();
    ContentDigest again(seed_);
    SlotSemaphore slots(kChunkSlots);
    FARBLOCK_TRY(process_chunks(*source_, chunks_, slots, slots, [&](const Chunk& chunk) {
      again.add(chunk);
      if (options_.progress) options_.progress(chunk.offset_bytes + chunk.size_bytes, total_bytes_);
      return Result<>();
    }));
    return again == digest_ ? Result<>() : source_was_written();
  }

  [[nodiscard]] Result<> source_was_written() const {
    // One volume can have many addresses, and a file's name besides.
    const bool may_be_itself = total_bytes_ && total_bytes_ == capacity_bytes_;
    return fail(
        Errc::kBusy,
        "{} was written during the copy, which would mix old and new data; {}stop or pause "
        "its writer, or add --allow-inconsistent",
        source_name_,
        may_be_itself ? "make sure that the destination is not the same volume, then " : "");
  }

  [[nodiscard]] std::string describe_destination() const {
    if (destination_->is_atomic()) return fmt::format("{} is left as it was", destination_name_);
    if (written_bytes_ == 0 && !write_failed_) return "nothing was written";
    return fmt::format("the first {} bytes were written{}", written_bytes_,
                       write_failed_ ? ", and perhaps some more" : "");
  }

  const CopyOptions& options_;
  const std::string source_name_ = options_.source == "-" ? "standard input" : options_.source;
  const std::string destination_name_ =
      options_.destination == "-" ? "standard output" : options_.destination;
  ChunkMemory memory_;  // Outlives both ends.
  Chunks chunks_;
  std::unique_ptr<CopySource> source_;
  std::unique_ptr<CopyDestination> destination_;
  std::optional<std::uint64_t> total_bytes_;
  std::optional<std::uint64_t> capacity_bytes_;
  std::uint64_t written_bytes_ = 0;
  bool write_failed_ = false;
  std::string last_bytes_;  // Of what has been read; enough to hold a footer.
  const std::uint64_t seed_ = os::random_id();
  ContentDigest digest_{seed_};
  TimePoint last_write_check_ = os::coarse_now();
};

}  // namespace

Result<> copy(const CopyOptions& options) { return Copy(options).run(); }

}  // namespace farblock::tools
