// Chooses how a snapshot is made, by its source and its destination.
#include "export/snapshot/snapshot.h"

#include <random>

#include "export/snapshot/block_saver.h"
#include "export/snapshot/pacer.h"
#include "export/snapshot/plain_copy.h"
#include "export/snapshot/reflink_copy.h"
#include "export/snapshot/view.h"
#include "export/snapshot/zeros.h"

namespace farblock::exports {
namespace snapshots {
namespace {

// What is kept for each unit grows with the volume beyond 64 TiB.
constexpr std::uint64_t kMaxSourceBytes = std::uint64_t{1} << 50;

// Returns null if the write gate has to be used.
Result<std::shared_ptr<volume::Volume>> snapshot_of_storage(ExportedVolume& source) {
  volume::Volume& volume = *source.volume;
  auto snapshot = volume.open_temporary_snapshot();
  if (!snapshot || *snapshot) return snapshot;
  if (volume.size_bytes() > kMaxSourceBytes) {
    return fail(Errc::kUnsupported, "a snapshot needs a volume of 1 PiB or less");
  }
  return nullptr;
}

// Space that the source takes may hold zeros, which a copy skips. So this looks at some blocks, and
// fails only if they leave no doubt.
Result<> check_fit(volume::Volume& source, std::uint64_t size_bytes, const CopyFile& file) {
  constexpr unsigned kSamples = 256;
  constexpr unsigned kMargin = 48;  // Six standard deviations.
  const auto room_bytes = file.room_bytes();
  if (!room_bytes || size_bytes <= *room_bytes) return {};
  const std::uint64_t used_bytes = std::min(source.used_bytes().value_or(size_bytes), size_bytes);
  if (used_bytes <= *room_bytes) return {};
  auto reader = SourceReader::create(source);
  FARBLOCK_TRY(reader);
  const std::uint64_t block_bytes = source.info().block_size_bytes;
  std::mt19937_64 random(size_bytes);
  unsigned with_data = 0;
  for (unsigned i = 0; i < kSamples; ++i) {
    const std::uint64_t offset_bytes = round_down(random() % size_bytes, block_bytes);
    const auto block = reader->read({offset_bytes, offset_bytes + block_bytes});
    FARBLOCK_TRY(block);
    if (!is_all_zeros(*block)) ++with_data;
  }
  const std::uint64_t bytes_per_sample = size_bytes / kSamples;
  if (with_data <= kMargin || (with_data - kMargin) * bytes_per_sample <= *room_bytes) return {};
  return fail(Errc::kNoSpace,
              "no space left in the pool: the copy needs about {}, and there is room for {}; free "
              "some space and try again",
              format_size(std::min(with_data * bytes_per_sample, used_bytes)),
              format_size(*room_bytes));
}

// Saves, from start to end, all that no change has had saved.
Result<> sweep(ExportedVolume& source, std::uint64_t size_bytes, BlockSaver& saver, CopyFile& file,
               CopyProgress& progress) {
  auto reader = SourceReader::create(*source.volume);
  FARBLOCK_TRY(reader);
  DataFinder finder(*source.volume, saver.unit_bytes());
  WriteBehind behind(file.fd());
  Pacer pacer = pacer_for_copying(source);
  for (Range rest{0, size_bytes}; !rest.empty(); pacer.pause_if_due(saver.storing_time())) {
    FARBLOCK_TRY(saver.outcome());
    const auto data = finder.first_data(rest);
    FARBLOCK_TRY(data);
    saver.skip({rest.begin, data->begin});
    const Range step = data->first(kStepBytes);
    FARBLOCK_TRY(saver.save(step, *reader));
    FARBLOCK_TRY(behind.pass(step));
    progress.done_bytes = rest.begin = step.end;
  }
  return saver.await_stored({0, size_bytes});
}

Result<> copy_before_write(ExportedVolume& source, std::uint64_t size_bytes, CopyFile& file,
                           const SourceCheck& check, CopyProgress& progress,
                           const std::stop_token& stop) {
  FARBLOCK_TRY(check_fit(*source.volume, size_bytes, file));
  const auto saver =
      std::make_shared<BlockSaver>(source, file,
                                   BlockSaver::Setup{.size_bytes = size_bytes,
                                                     .local_file = check.local_file(),
                                                     .buffers = 32,
                                                     .patience = std::chrono::seconds(10)});
  const std::stop_callback on_stop(stop, [&] { saver->abandon(cancelled()); });
  Result<> result = saver->start(stop);
  if (result) result = sweep(source, size_bytes, *saver, file, progress);
  if (!result) saver->abandon(result.error());
  return saver->stop();
}

// The destination is also where a change's old blocks are saved.
Result<> copy_to_file(ExportedVolume& source, std::uint64_t size_bytes, CopyFile& file,
                      const SourceCheck& check, CopyProgress& progress, const std::stop_token& stop,
                      const LogCallback& sink) {
  const auto reflinked = copy_by_reflinks(source, size_bytes, file, progress, stop);
  FARBLOCK_TRY(reflinked);
  if (*reflinked) return {};
  log(sink, LogLevel::kDebug, "no reflinks lead from volume {} to the pool, so it is copied",
      source.name);
  return copy_before_write(source, size_bytes, file, check, progress, stop);
}

// Scattered small writes would be too slow for such a destination, so they go to a view's file.
Result<> copy_through_view(ExportedVolume& source, std::uint64_t size_bytes,
                           volume::CopyDestination& destination, CopyFile& file,
                           CopyProgress& progress, const std::stop_token& stop) {
  const auto opened = View::open(source, size_bytes, false, {}, stop);
  FARBLOCK_TRY(opened);
  View& view = **opened;
  Result<> copied =
      run({view, source, size_bytes, destination, progress, [&](Range read) { view.forget(read); }},
          file, stop);
  // A read gives only a code.
  if (!copied) FARBLOCK_TRY(view.check());
  return copied;
}

Result<> copy_any(ExportedVolume& source, std::uint64_t size_bytes,
                  volume::CopyDestination& destination, CopyFile& file, CopyProgress& progress,
                  const std::stop_token& stop, const LogCallback& sink) {
  const auto snapshot = snapshot_of_storage(source);
  FARBLOCK_TRY(snapshot);
  if (*snapshot) {
    FARBLOCK_TRY(check_fit(**snapshot, size_bytes, file));
    return run({**snapshot, source, size_bytes, destination, progress}, file, stop);
  }
  const std::uint64_t changes = source.counts().changes_ended;
  const SourceCheck check(*source.volume);
  FARBLOCK_TRY(check.check());
  Result<> copied = file.fd() >= 0
                        ? copy_to_file(source, size_bytes, file, check, progress, stop, sink)
                        : copy_through_view(source, size_bytes, destination, file, progress, stop);
  // If both have failed, this says more.
  FARBLOCK_TRY(check.check_file([&] { return source.counts().changes_begun != changes; }));
  return copied;
}

}  // namespace
}  // namespace snapshots

Result<> copy_moment(const std::shared_ptr<ExportedVolume>& source, std::uint64_t size_bytes,
                     volume::CopyDestination& destination, CopyProgress& progress,
                     const std::stop_token& stop, const LogCallback& log) {
  progress.total_bytes = size_bytes;
  snapshots::CopyFile file(destination.fd(), "the pool");
  Result<> copied =
      snapshots::copy_any(*source, size_bytes, destination, file, progress, stop, log);
  if (copied) copied = file.keep();
  if (copied) {
    progress.done_bytes = size_bytes;
  } else if (file.fd() >= 0) {
    file.give_up();
  }
  return copied;
}

Result<std::shared_ptr<volume::Volume>> open_view(ExportedVolume& source, const LogCallback& log,
                                                  const std::stop_token& stop) {
  auto snapshot = snapshots::snapshot_of_storage(source);
  if (!snapshot || *snapshot) return snapshot;
  if (const volume::Info& info = source.volume->info(); info.is_ram && info.read_only) {
    return source.volume;
  }
  auto view = snapshots::View::open(source, source.size().size_bytes, true, log, stop);
  if (view) return std::move(*view);
  // To a client, a timeout would mean that the target does not answer.
  if (view.error().code == Errc::kTimedOut) view.error().code = Errc::kBusy;
  return fail(view.error());
}

}  // namespace farblock::exports
