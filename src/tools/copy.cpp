// One thread reads chunks and another writes them, so that neither end waits for the other.
#include "tools/copy.h"

#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <condition_variable>
#include <mutex>

#include "initiator/address.h"
#include "os/bytes.h"
#include "os/disk_image.h"
#include "os/error.h"
#include "os/text.h"
#include "os/thread.h"
#include "tools/copy_ends.h"

namespace farblock::tools {
namespace {

using initiator::is_disk_address;

/// Counts the slots that one thread has handed to the other.
class Handover {
 public:
  explicit Handover(std::size_t slots) : slots_(slots) {}

  void give() {
    const std::lock_guard lock(mutex_);
    ++slots_;
    changed_.notify_one();
  }
  void close() {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    changed_.notify_one();
  }
  /// False if there is none; with `wait`, if none will come.
  bool take(bool wait) {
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

/// Takes the chunks in turn through `end` and `then`. It waits for the other thread only with no
/// request in flight, which would time out while a slow pipe holds that thread up.
Result<> drive(CopyEnd& end, Chunks& chunks, Handover& in, Handover& out,
               const std::function<Result<>(const Chunk&)>& then) {
  bool ended = false;
  for (std::size_t started = 0, finished = 0;; ++finished) {
    while (!ended && started - finished < end.depth() && in.take(started == finished)) {
      Chunk& chunk = chunks[started % chunks.size()];
      FARBLOCK_TRY(end.start(chunk));
      ended = chunk.size_bytes == 0;
      if (!ended) ++started;
    }
    if (started == finished) return {};
    const Chunk& chunk = chunks[finished % chunks.size()];
    FARBLOCK_TRY(end.finish(chunk));
    FARBLOCK_TRY(then(chunk));
    out.give();
  }
}

bool is_socket(const std::string& path) {
  struct stat status {};
  return stat(path.c_str(), &status) == 0 && S_ISSOCK(status.st_mode);
}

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

/// What tells one side from every other, as far as can be known here; empty for a stream.
Result<std::string> identity_of(const std::string& side, int standard_fd) {
  if (is_disk_address(side)) {
    const auto address = initiator::DiskAddress::parse(split_at_commas(side).front());
    FARBLOCK_TRY(address);
    return address->to_string();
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
  explicit Copy(const CopyOptions& options)
      : options_(options),
        source_name_(options.source == "-" ? "standard input" : options.source),
        destination_name_(options.destination == "-" ? "standard output" : options.destination) {}

  Result<> run() {
    FARBLOCK_TRY(check_sides());
    FARBLOCK_TRY(allocate());
    FARBLOCK_TRY(open_ends());
    if (const auto moved = move_chunks(); !moved) {
      return fail(moved.error().code, "{}; {}", moved.error().message, damage());
    }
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

  Result<> allocate() {
    auto memory = ChunkMemory::create();
    FARBLOCK_TRY(memory);
    memory_ = std::move(*memory);
    for (std::size_t slot = 0; slot < kChunkSlots; ++slot)
      chunks_[slot] = {slot, memory_.slot(slot)};
    return {};
  }

  Result<> open_ends() {
    auto source = is_disk_address(options_.source)
                      ? open_disk_source(options_.source, options_.disk, memory_)
                      : open_file_source(options_.source, source_name_);
    FARBLOCK_TRY(source);
    source_ = std::move(*source);
    total_bytes_ = source_->size_bytes();

    const FitCheck fits = [this](std::uint64_t capacity_bytes) -> Result<> {
      if (total_bytes_.value_or(0) <= capacity_bytes) return {};
      return fail(Errc::kNoSpace,
                  "{} ({} bytes) does not fit in {} ({} bytes); nothing was written", source_name_,
                  *total_bytes_, destination_name_, capacity_bytes);
    };
    auto destination =
        is_disk_address(options_.destination)
            ? open_disk_destination(options_.destination, options_.disk, memory_, fits)
            : open_file_destination(options_.destination, destination_name_, fits);
    FARBLOCK_TRY(destination);
    destination_ = std::move(*destination);
    capacity_bytes_ = destination_->size_bytes();
    if (capacity_bytes_) source_->end_after(*capacity_bytes_ + 1);
    return {};
  }

  Result<> move_chunks() {
    Handover empty(kChunkSlots);
    Handover full(0);
    Result<> read;
    auto reader = os::start_thread("copy-read", [&] {
      read =
          drive(*source_, chunks_, empty, full, [&](const Chunk& chunk) { return admit(chunk); });
      full.close();
    });
    FARBLOCK_TRY(reader);
    const Result<> written = drive(*destination_, chunks_, full, empty, [&](const Chunk& chunk) {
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

  /// On the reader's thread, before a chunk is written.
  Result<> admit(const Chunk& chunk) const {
    if (chunk.offset_bytes == 0 && !chunk.hole) warn_of_format({chunk.data, chunk.size_bytes});
    if (!capacity_bytes_ || within(chunk.offset_bytes, chunk.size_bytes, *capacity_bytes_)) {
      return {};
    }
    return fail(Errc::kNoSpace, "{} does not fit in {} ({} bytes)", source_name_, destination_name_,
                *capacity_bytes_);
  }

  void warn_of_format(Bytes start) const {
    const char* format = os::image_format(text_of(start));
    if (format == nullptr) return;
    const bool has_path = options_.source != "-" && !is_disk_address(options_.source);
    log(options_.disk.log, LogLevel::kWarning, "{} is a {} image and is copied as it is, {}",
        source_name_, format, os::how_to_convert(format, has_path ? options_.source : "IMAGE"));
  }

  [[nodiscard]] std::string damage() const {
    if (written_bytes_ == 0 && !write_failed_) return "nothing was written";
    return fmt::format("the first {} bytes were written{}", written_bytes_,
                       write_failed_ ? ", and perhaps some more" : "");
  }

  const CopyOptions& options_;
  const std::string source_name_;
  const std::string destination_name_;
  ChunkMemory memory_;  // Outlives both ends.
  Chunks chunks_;
  std::unique_ptr<CopySource> source_;
  std::unique_ptr<CopyDestination> destination_;
  std::optional<std::uint64_t> total_bytes_;
  std::optional<std::uint64_t> capacity_bytes_;
  std::uint64_t written_bytes_ = 0;
  bool write_failed_ = false;
};

}  // namespace

Result<> copy(const CopyOptions& options) { return Copy(options).run(); }

}  // namespace farblock::tools
