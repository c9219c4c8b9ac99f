#include "export/snapshot/kept_blocks.h"

#include <cstdlib>
#include <filesystem>

#include "os/error.h"
#include "os/file.h"
#include "volume/segment_cursor.h"

namespace farblock::exports::snapshots {
namespace {

std::atomic<unsigned> readers_views{0};

// In order of preference. Beside the volume, reflinks may work, and the space is meant for its
// data.
std::vector<std::string> scratch_folders(const ExportedVolume& source) {
  std::vector<std::string> folders;
  if (const int fd = source.volume->regular_file(); fd >= 0) {
    std::error_code ignored;
    folders.push_back(
        std::filesystem::read_symlink(os::path_of_descriptor(fd), ignored).parent_path());
  }
  folders.push_back(source.state_folder);
  const char* const temporary = std::getenv("TMPDIR");
  folders.emplace_back(temporary != nullptr && *temporary != '\0' ? temporary : "/var/tmp");
  std::erase(folders, "");
  return folders;
}

int open_unnamed(const std::string& folder) {
  // O_EXCL: it can never get a name.
  return open(folder.c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, S_IRUSR | S_IWUSR);
}

// For a target that has only filesystems with no unnamed files, such as NFS, or a container's
// overlayfs on an older kernel.
int open_and_unlink(const std::string& folder) {
  std::string path = folder + "/.farblock-view-XXXXXX";
  const int fd = mkostemp(path.data(), O_CLOEXEC);
  if (fd >= 0) unlink(path.c_str());
  return fd;
}

}  // namespace

Result<std::unique_ptr<KeptBlocks>> KeptBlocks::start(ExportedVolume& source,
                                                      std::uint64_t size_bytes,
                                                      const SourceCheck& check, bool for_reader,
                                                      const LogCallback& sink,
                                                      const std::stop_token& stop) {
  std::unique_ptr<KeptBlocks> kept(new KeptBlocks);
  BlockSaver::Setup setup{.size_bytes = size_bytes,
                          .local_file = check.local_file(),
                          .buffers = 8,
                          .patience = std::chrono::seconds(3),
                          .may_reflink = true};
  if (for_reader) {
    kept->is_counted_ = true;
    if (++readers_views > kMaxForReaders) {
      return fail(Errc::kNoResources,
                  "the target keeps snapshots for {} readers already; try again when one has "
                  "finished",
                  kMaxForReaders);
    }
    setup.on_failure = [sink, name = source.name](const Error& why) {
      if (why.code == Errc::kCancelled) return;
      log(sink, LogLevel::kWarning, "a reader's snapshot of volume {} has failed: {}", name,
          why.message);
    };
  }
  FARBLOCK_TRY(kept->open_file(source, size_bytes));
  kept->saver_ = std::make_shared<BlockSaver>(source, *kept->file_, std::move(setup));
  FARBLOCK_TRY(kept->saver_->start(stop));
  return kept;
}

// Until the file is empty, a writer that runs out of space must be able to wait for that.
KeptBlocks::~KeptBlocks() {
  if (saver_) {
    saver_->abandon(cancelled());
    static_cast<void>(saver_->stop());
  }
  if (is_counted_) --readers_views;
}

Result<> KeptBlocks::open_file(const ExportedVolume& source, std::uint64_t size_bytes) {
  Result<> first_failure;
  for (const auto make : {open_unnamed, open_and_unlink}) {
    for (const std::string& folder : scratch_folders(source)) {
      fd_.reset(make(folder));
      Result<> usable;
      if (!fd_ || ftruncate(fd_.get(), static_cast<off_t>(size_bytes)) != 0) {
        const Error cause = errno_error(errno);
        usable =
            fail(cause.code == Errc::kNoSpace ? Errc::kNoSpace : Errc::kUnsupported,
                 "cannot make a file for the snapshot's old blocks in {}: {}; give the target a "
                 "TMPDIR that it can write",
                 folder, cause.message);
      } else {
        usable = file_.emplace(fd_.get(), folder).check_room(kStepBytes);
      }
      if (usable) return {};
      if (first_failure) first_failure = usable;
    }
  }
  return first_failure;
}

Result<> KeptBlocks::restore(const volume::Request& read) const {
  const Range range{read.offset_bytes, read.offset_bytes + read.length_bytes};
  std::vector<Range> runs;
  for (Range run = saver_->first_saved(range); !run.empty();
       run = saver_->first_saved({run.end, range.end})) {
    runs.push_back(run);
  }
  FARBLOCK_TRY(saver_->await_stored(range));
  volume::SegmentCursor cursor(read.segments);
  std::vector<std::byte> buffer(std::min(range.size(), 128 * kKiB));
  std::uint64_t position = range.begin;
  for (const Range run : runs) {
    cursor.skip(run.begin - position);
    for (position = run.begin; position < run.end;) {
      const std::size_t wanted = std::min<std::uint64_t>(buffer.size(), run.end - position);
      const ssize_t got = TEMP_FAILURE_RETRY(pread(fd_.get(), buffer.data(), wanted, position));
      if (got <= 0) {
        return fail(Errc::kIo, "cannot read its old blocks: {}",
                    errno_error(got < 0 ? errno : ENODATA).message);
      }
      cursor.fill_from(std::span(buffer).first(got));
      position += got;
    }
  }
  // After a failed write-back, the file gives zeros where its cached pages are gone.
  if (has_failed_write_back(fd_.get())) return fail_errno("cannot store its old blocks");
  return {};
}

}  // namespace farblock::exports::snapshots
