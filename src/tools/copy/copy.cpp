// Opens the two ends of a copy, checks what passes between them, and commits the result.
#include "tools/copy/copy.h"

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>

#include "block/image_format.h"
#include "initiator/address.h"
#include "os/bytes.h"
#include "os/error.h"
#include "os/random.h"
#include "os/thread/thread.h"
#include "tools/copy/copy_end.h"
#include "tools/copy/pipeline.h"
#include "tools/copy/sides.h"

namespace farblock::tools {
namespace {

using initiator::is_disk_address;

/// How often a copy asks whether its source has been written, so as to fail early.
constexpr auto kWriteCheckPeriod = std::chrono::seconds(1);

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
    // Closing a distant source takes round trips. If no thread starts, it is closed here.
    const auto closer =
        os::start_thread("copy-close", [source = std::move(source_)]() mutable { source.reset(); });
    return destination_->commit(written_.done_bytes);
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
    FARBLOCK_TRY(assign(memory_, create_memory_for(options_.source, options_.destination)));
    DiskOptions reading = options_.disk;
    reading.snapshot = !options_.allow_inconsistent;
    FARBLOCK_TRY(assign(source_, is_disk_address(options_.source)
                                     ? open_disk_source(options_.source, reading, memory_)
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
            ? open_disk_destination(options_.destination, options_.disk, memory_, *source_, fits)
            : open_file_destination(options_.destination, destination_name_,
                                    {fits, source_->permissions(), options_.in_place});
    FARBLOCK_TRY(assign(destination_, std::move(destination)));
    if (total_bytes_) FARBLOCK_TRY(destination_->check_end(*total_bytes_));
    capacity_bytes_ = destination_->size_bytes();
    if (capacity_bytes_) source_->end_after(*capacity_bytes_ + 1);
    return {};
  }

  Result<> move_chunks() {
    const auto [read, written] = run_pipeline(
        *source_, *destination_, memory_, [&](const Chunk& chunk) { return check_chunk(chunk); },
        [&](const Chunk& chunk) {
          report(written_, chunk);
          return Result<>();
        });
    write_failed_ = !written;
    return written ? read : written;
  }

  void report(CopyProgress& progress, const Chunk& chunk) const {
    progress = {progress.done_bytes + chunk.size_bytes, progress.read_bytes + chunk.read_bytes,
                total_bytes_};
    if (options_.progress) options_.progress(progress);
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
    if (written_.done_bytes != 0 || !capacity_bytes_) return {};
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
    FARBLOCK_TRY(source_->rewind());
    ContentDigest again(seed_);
    CopyProgress progress;
    FARBLOCK_TRY(read_all(*source_, memory_, [&](const Chunk& chunk) {
      again.add(chunk);
      report(progress, chunk);
      return Result<>();
    }));
    return again == digest_ ? Result<>() : source_was_written();
  }

  [[nodiscard]] Result<> source_was_written() const {
    // One volume can have many addresses, and a file's name besides.
    const bool may_be_itself = total_bytes_ && total_bytes_ == capacity_bytes_;
    const std::string why = source_->why_no_snapshot();
    return fail(
        Errc::kBusy,
        "{} was written during the copy, which would mix old and new data{}; {}stop or pause "
        "its writer, or add --allow-inconsistent",
        source_name_, why.empty() ? "" : fmt::format(", and has no snapshot ({})", why),
        may_be_itself ? "make sure that the destination is not the same volume, then " : "");
  }

  [[nodiscard]] std::string describe_destination() const {
    if (destination_->is_atomic()) return fmt::format("{} is left as it was", destination_name_);
    if (written_.done_bytes == 0 && !write_failed_) return "nothing was written";
    return fmt::format("the first {} bytes were written{}", written_.done_bytes,
                       write_failed_ ? ", and perhaps some more" : "");
  }

  const CopyOptions& options_;
  const std::string source_name_ = options_.source == "-" ? "standard input" : options_.source;
  const std::string destination_name_ =
      options_.destination == "-" ? "standard output" : options_.destination;
  ChunkMemory memory_;  // Outlives both ends.
  std::unique_ptr<CopySource> source_;
  std::unique_ptr<CopyDestination> destination_;
  std::optional<std::uint64_t> total_bytes_;
  std::optional<std::uint64_t> capacity_bytes_;
  CopyProgress written_;
  bool write_failed_ = false;
  std::string last_bytes_;  // Of what has been read; enough to hold a footer.
  const std::uint64_t seed_ = os::random_id();
  ContentDigest digest_{seed_};
  TimePoint last_write_check_ = os::coarse_now();
};

}  // namespace

Result<> copy(const CopyOptions& options) { return Copy(options).run(); }

}  // namespace farblock::tools
