#include "export/snapshot/source.h"

#include "os/error.h"
#include "os/file.h"
#include "volume/file/file.h"

namespace farblock::exports::snapshots {
namespace {

constexpr std::size_t kExtentsAtOnce = 256;

os::Fd reopen_if_local(int fd) {
  if (fd < 0 || !volume::is_on_local_filesystem(fd)) return {};
  os::Fd file(open(os::path_of_descriptor(fd).c_str(), O_RDONLY | O_CLOEXEC));
  if (file) posix_fadvise(file.get(), 0, 0, POSIX_FADV_RANDOM);
  return file;
}

}  // namespace

Result<SourceReader> SourceReader::create(volume::Volume& source) {
  auto buffer = os::Mapping::anonymous(kStepBytes);
  FARBLOCK_TRY(buffer);
  auto channel = volume::IoChannel::create();
  FARBLOCK_TRY(channel);
  return SourceReader(source, std::move(*buffer), std::move(*channel));
}

Result<Bytes> SourceReader::read(std::span<const Range> ranges) {
  reads_.assign(ranges.size(), {});
  std::size_t used_bytes = 0;
  for (std::size_t i = 0; i < ranges.size(); ++i) {
    Read& read = reads_[i];
    read.offset_bytes = ranges[i].begin;
    read.length_bytes = ranges[i].size();
    read.segment = {buffer_.data() + used_bytes, read.length_bytes};
    read.segments = {&read.segment, 1};
    used_bytes += read.length_bytes;
    FARBLOCK_ASSERT(used_bytes <= buffer_.size());
    channel_->start(*source_, read);
  }
  await_all();
  for (const Read& read : reads_) {
    if (read.result == Errc::kOk) continue;
    if (const auto damage = source_->damage()) return fail(Errc::kIo, "{}", damage->cause);
    return fail(read.result == Errc::kNoSpace ? Errc::kNoSpace : Errc::kIo,
                "cannot read {} at offset {}: {}", source_->storage_name(), read.offset_bytes,
                describe(read.result));
  }
  return Bytes(buffer_.data(), used_bytes);
}

Result<> SourceReader::flush() {
  volume::Request flush{.operation = block::Op::kFlush};
  channel_->start(*source_, flush);
  await_all();
  if (flush.result == Errc::kOk) return {};
  return fail(flush.result, "cannot sync {}: {}", source_->storage_name(), describe(flush.result));
}

void SourceReader::await_all() {
  while (channel_->in_flight() != 0) {
    if (channel_->poll() || !channel_->arm()) continue;
    os::wait_readable(channel_->fd(), std::chrono::seconds(1));
  }
}

Result<Range> DataFinder::first_data(Range range) {
  if (range.begin < map_begin_bytes_ || range.begin >= map_.end_bytes) {
    FARBLOCK_TRY(assign(map_, source_.extents({range.begin, range.size()}, kExtentsAtOnce)));
    map_begin_bytes_ = range.begin;
  }
  const auto next = std::ranges::partition_point(map_.data, [&](const block::Extent& extent) {
    return extent.offset_bytes + extent.length_bytes <= range.begin;
  });
  // If the map ends inside a unit, the rest of that unit is not known.
  Range data{map_.end_bytes, map_.end_bytes};
  if (next != map_.data.end()) data = {next->offset_bytes, next->offset_bytes + next->length_bytes};
  if (data.begin >= range.end) return Range{range.end, range.end};
  return range.within({round_down(data.begin, unit_bytes_), round_up(data.end, unit_bytes_)});
}

SourceCheck::SourceCheck(volume::Volume& source)
    : source_(source),
      failed_syncs_(source.failed_syncs()),
      outside_changes_(source.outside_changes()),
      file_(reopen_if_local(source.regular_file())),
      first_state_(file_state()) {}

// Linux does not report an error that we have seen to a process that opens the file later. So the
// volume has to count it now, in case this target ends before the next flush.
SourceCheck::~SourceCheck() {
  if (!write_back_failed() || source_.failed_syncs() != failed_syncs_) return;
  if (auto reader = SourceReader::create(source_)) static_cast<void>(reader->flush());
}

Result<> SourceCheck::check() const {
  if (const auto damage = source_.damage(); damage && !damage->holds_data) {
    return fail(Errc::kIo, "{}", damage->cause);
  }
  if (source_.failed_syncs() != failed_syncs_ || write_back_failed()) {
    return fail(Errc::kIo, "{} may have lost cached writes meanwhile; check its storage",
                source_.storage_name());
  }
  if (source_.outside_changes() != outside_changes_) {
    return fail(Errc::kIo, "another process has written {} meanwhile", source_.storage_name());
  }
  return {};
}

Result<> SourceCheck::check_file(const std::function<bool()>& was_written) const {
  const FileState state = file_state();
  // What was cut off looks like a hole.
  if (state.length_bytes < first_state_.length_bytes) {
    return fail(Errc::kIo, "another process has shortened {} meanwhile", source_.storage_name());
  }
  if (!was_written() && state.length_bytes == first_state_.length_bytes &&
      state.modified != first_state_.modified) {
    return fail(Errc::kIo, "another process has written {} meanwhile", source_.storage_name());
  }
  return check();
}

SourceCheck::FileState SourceCheck::file_state() const {
  struct stat status {};
  if (!file_ || fstat(file_.get(), &status) != 0) return {};
  return {static_cast<std::uint64_t>(status.st_size),
          std::chrono::seconds(status.st_mtim.tv_sec) + Duration(status.st_mtim.tv_nsec)};
}

// The volume learns of a failed write-back only at its next sync.
bool SourceCheck::write_back_failed() const {
  if (file_ && has_failed_write_back(file_.get())) write_back_failed_ = true;
  return write_back_failed_;
}

// Waiting for a range that holds no page returns at once, with the errors of the whole file.
bool has_failed_write_back(int fd) {
  constexpr off_t kPastAnyEnd = off_t{1} << 62;
  return sync_file_range(fd, kPastAnyEnd, 1, SYNC_FILE_RANGE_WAIT_BEFORE) != 0 &&
         (errno == EIO || errno == ENOSPC || errno == EDQUOT);
}

}  // namespace farblock::exports::snapshots
