#include "export/snapshot/view.h"

#include "block/extent_builder.h"
#include "os/error.h"
#include "volume/file/mapped_file.h"

namespace farblock::exports::snapshots {
namespace {

constexpr std::size_t kRestoringThreads = 4;

volume::Info view_info(volume::Info info, std::uint64_t size_bytes) {
  info.size_bytes = size_bytes;
  info.read_only = true;
  return info;
}

// `present` must be older than the answers of `saver`: it is then true for the unsaved units.
block::ExtentMap map_of_moment(block::ExtentBuilder map, const block::ExtentMap& present,
                               const BlockSaver& saver) {
  auto extent = present.data.begin();
  while (!map.done()) {
    const Range saved = saver.first_saved({map.position(), present.end_bytes});
    for (; extent != present.data.end() && extent->offset_bytes < saved.begin; ++extent) {
      const std::uint64_t end_bytes = extent->offset_bytes + extent->length_bytes;
      map.add_data(extent->offset_bytes, std::min(end_bytes, saved.begin));
      if (end_bytes > saved.begin) break;
    }
    for (Range data = saver.first_saved_data(saved); !data.empty() && !map.done();
         data = saver.first_saved_data({data.end, saved.end})) {
      map.add_data(data.begin, data.end);
    }
    map.add_zeros_until(saved.end);
  }
  return map.take();
}

}  // namespace

Result<std::shared_ptr<View>> View::open(ExportedVolume& source, std::uint64_t size_bytes,
                                         bool for_reader, const LogCallback& log,
                                         const std::stop_token& stop) {
  auto pool = volume::BlockingExecutor::shared_pool();
  FARBLOCK_TRY(pool);
  auto view = std::make_shared<View>(source, size_bytes, std::move(*pool));
  FARBLOCK_TRY(view->check());
  if (source.volume->info().read_only) return view;
  FARBLOCK_TRY(assign(view->kept_,
                      KeptBlocks::start(source, size_bytes, view->check_, for_reader, log, stop)));
  return view;
}

View::View(ExportedVolume& source, std::uint64_t size_bytes,
           std::shared_ptr<volume::BlockingExecutor::Pool> pool)
    : source_(*source.volume),
      info_(view_info(source_.info(), size_bytes)),
      mapped_file_(source_.direct_access().mapped_file),
      check_(source_),
      restorer_(std::move(pool), kRestoringThreads,
                [this](volume::RequestList one) { restore(one.pop()); }) {}

Result<> View::check() const {
  if (kept_) FARBLOCK_TRY(kept_->saver().outcome());
  Result<> sound = check_.check();
  if (!sound && kept_) kept_->saver().abandon(sound.error());
  return sound;
}

std::optional<volume::Volume::Damage> View::damage() const {
  const Result<> whole = check();
  if (whole) return std::nullopt;
  return Damage{whole.error().message};
}

void View::forget(Range range) {
  if (kept_) kept_->saver().skip(range);
}

Result<block::ExtentMap> View::extents(block::Extent range, std::size_t max_extents) {
  auto map = source_.extents(range, max_extents);
  FARBLOCK_TRY(map);
  if (kept_) {
    range.length_bytes = map->end_bytes - range.offset_bytes;
    map = map_of_moment({range, info_.block_size_bytes, max_extents}, *map, kept_->saver());
  }
  FARBLOCK_TRY(check());
  FARBLOCK_TRY(check_.check_file([this] { return kept_ != nullptr; }));
  return map;
}

void View::execute(volume::Request& request) {
  if (request.operation == block::Op::kFlush) return request.channel->complete(request, Errc::kOk);
  if (mapped_file_ != nullptr &&
      mapped_file_->read(request.offset_bytes, request.length_bytes, request.segments)) {
    return on_source_read(request, Errc::kOk);
  }
  SourceReads& reads = reads_.of(*request.channel);
  if (reads.free.empty()) reads.free.push_back(&reads.all.emplace_back());
  SourceRead& read = *reads.free.back();
  reads.free.pop_back();
  read.view = this;
  read.parent = &request;
  read.offset_bytes = request.offset_bytes;
  read.length_bytes = request.length_bytes;
  read.segments = request.segments;
  read.on_complete = [](volume::Request& completed) {
    auto& done = static_cast<SourceRead&>(completed);
    done.view->reads_.of(*done.channel).free.push_back(&done);
    done.view->on_source_read(*done.parent, done.result);
  };
  request.channel->start(source_, read);
}

void View::on_source_read(volume::Request& request, Errc result) {
  if (result != Errc::kOk) return request.channel->complete(request, result);
  const Range range{request.offset_bytes, request.offset_bytes + request.length_bytes};
  if (kept_ && !kept_->saver().first_saved(range).empty()) return restorer_.add(request);
  request.channel->complete(request, result_of_read());
}

void View::restore(volume::Request& request) {
  if (const Result<> done = kept_->restore(request); !done) kept_->saver().abandon(done.error());
  request.channel->post_completion(request, result_of_read());
}

// A view that has failed admits every change, so ask this last.
Errc View::result_of_read() const {
  const Result<> whole = check();
  if (whole) return Errc::kOk;
  return whole.error().code == Errc::kNoSpace ? Errc::kNoSpace : Errc::kIo;
}

}  // namespace farblock::exports::snapshots
