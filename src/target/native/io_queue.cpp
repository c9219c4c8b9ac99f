// Checking what arrives on a queue, and the queue's beginning and end.
#include "target/native/io_queue.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "fabric/setup/providers.h"
#include "os/error.h"
#include "os/memory/cache.h"
#include "target/volume_regions.h"
#include "volume/file/mapped_file.h"

namespace farblock::target {
namespace {

// Operations on the endpoint. Requests wait their turn when it is full.
constexpr std::uint32_t kEndpointDepth = 256;
// There a transfer ends as it is posted, so more slots would only cost each session memory.
constexpr std::uint32_t kEndpointDepthOnShm = 128;
// After these, a queue's failures are logged ever more rarely.
constexpr std::uint64_t kFailuresLogged = 16;

fabric::Capabilities provider_of(const Port& port) {
  return fabric::capabilities_of(port.fabric->domain().scheme());
}

}  // namespace

QueueLink::QueueLink(Worker& worker, Port& port, ConnectionId id, exports::QueueGrant admission,
                     std::uint32_t depth, std::shared_ptr<Share> share, Gate::Pass pass)
    : worker_(worker),
      port_(port),
      id_(id),
      admission_(std::move(admission)),
      bounds_{0, admission_.volume->volume->info().block_size_bytes, admission_.writable},
      mapped_file_(admission_.volume->volume->direct_access().mapped_file),
      share_(std::move(share)),
      tally_(admission_.volume->tally(id.worker)),
      pass_(std::move(pass)),
      ops_(depth) {
  for (auto op = ops_.rbegin(); op != ops_.rend(); ++op) {
    op->link = this;
    op->on_complete = on_volume_done;
    free_.push_back(&*op);
  }
  take_extent();
}

void QueueLink::take_extent() {
  const exports::ExportedVolume::SizeSnapshot& extent = admission_.volume->size();
  bounds_.size_bytes = extent.size_bytes;
  ram_ = VolumeRegions::find(extent, port_.domain_index);
  if (mapped_file_ != nullptr) {
    copied_from_ = mapped_file_->bytes();
  } else if (ram_ != nullptr && !provider_of(port_).uses_device) {
    copied_from_ = {ram_->data(), extent.size_bytes};
  }
}

void QueueLink::accept(fabric::Request& request) {
  protocol::Hello hello;
  hello.role = static_cast<std::uint16_t>(protocol::Role::kQueue);
  const auto depth = std::min<std::uint32_t>(
      4 * ops_.size() + 16,
      provider_of(port_).completes_at_post ? kEndpointDepthOnShm : kEndpointDepth);
  const auto endpoint = request.accept(*this, {.private_data = bytes_of(hello),
                                               .depth = depth,
                                               .timeout = worker_.settings().silence_timeout,
                                               // A response follows its data unchecked.
                                               .end_on_any_failure = true});
  if (!endpoint) return retire_if_quiet();
  endpoint_ = *endpoint;
  open_ = true;
  one_sided_ = endpoint_->limits().one_sided;
  may_borrow_ = one_sided_ && !admission_.volume->volume->info().io_outlives_process;
}

void QueueLink::on_message(fabric::Endpoint& /*endpoint*/, fabric::Message& message) {
  if (!open_ || draining_) return;
  Bytes header = message.header();
  const auto request = take<protocol::Request>(header);
  if (!request) return expel("a message is too short to be a request");
  if (request->opcode == protocol::kRegionOpcode) return name_region(message.header());
  if (free_.empty()) return expel("it has more requests in flight than its depth");

  Op& op = *free_.back();
  free_.pop_back();
  op.wire = *request;
  if (may_change_volume(op)) tally_.begin_change();
  Bytes payload = message.payload();
  op.arrived = sampler_.start();
  op.result = protocol::check(op.wire, bounds_);
  if (op.result == Errc::kOutOfRange) [[unlikely]] {
    take_extent();  // The volume may have grown.
    op.result = protocol::check(op.wire, bounds_);
  }
  if (op.result == Errc::kOk && block::moves_data(op.wire.opcode)) {
    op.result = take_segments(op, header, payload);
  }
  if (op.result != Errc::kOk) return make_ready(op, Stage::kRespond);
  if (op.wire.opcode == block::Op::kWrite && !payload.empty()) return take_inline_data(op, payload);
  const bool first = ready_.empty();
  make_ready(op, Stage::kNew);
  if (first) prefetch_next(kPrefetchBytes);
}

void QueueLink::name_region(Bytes header) {
  const auto name = take<protocol::RegionName>(header);
  if (!name) return expel("a region's name is malformed");
  if (name->index >= protocol::kMaxRegions) {
    return expel(fmt::format("a queue has at most {} regions", protocol::kMaxRegions));
  }
  const auto region = fabric::RemoteRegion::parse(name->descriptor);
  if (!region) return expel(region.error().message);
  if (name->index >= regions_.size()) regions_.resize(name->index + 1);
  NamedRegion& named = regions_[name->index];
  if (named.users != 0) return expel("it replaced a region that a request is using");
  named.region = *region;
}

Errc QueueLink::take_segments(Op& op, Bytes& header, Bytes& payload) {
  const std::size_t count = op.wire.segment_count;
  Bytes& list = count <= protocol::kHeaderSegments ? header : payload;
  if (count > 1) op.list = share_->lists.take(count);
  protocol::Segment* const segments = count > 1 ? op.list.segments : &op.only_segment;
  if (segments == nullptr) {
    report_failure(op, "its session has too many segments in flight; use fewer or shorter queues");
    op.cause_logged = true;
    return Errc::kNoResources;
  }
  const auto needed =
      op.wire.opcode == block::Op::kRead ? fabric::Access::kWrite : fabric::Access::kRead;
  std::size_t kept = 0;
  std::uint64_t total_bytes = 0;
  for (std::size_t i = 0; i < count; ++i) {
    const auto segment = take<protocol::Segment>(list);
    if (!segment || segment->region >= regions_.size()) return Errc::kInvalidArgument;
    const fabric::RemoteRegion& region = regions_[segment->region].region;
    if (!within(segment->offset_bytes, segment->length_bytes, region.size_bytes)) {
      return Errc::kInvalidArgument;
    }
    if (!allows(region.access, needed)) return Errc::kAccessDenied;
    total_bytes += segment->length_bytes;
    if (segment->length_bytes != 0) segments[kept++] = *segment;
  }
  if (total_bytes != op.wire.length_bytes) return Errc::kInvalidArgument;
  op.remote = {segments, kept};
  for (const protocol::Segment& segment : op.remote) ++regions_[segment.region].users;
  return Errc::kOk;
}

void QueueLink::take_inline_data(Op& op, Bytes data) {
  if (data.size() != op.wire.length_bytes) {
    op.result = Errc::kInvalidArgument;
    make_ready(op, Stage::kRespond);
  } else if (ram_ != nullptr) {
    os::copy_to_cold(ram_->data() + op.wire.offset_bytes, data);
    make_ready(op, Stage::kRespond);
  } else if (starved_.empty() && take_staging(op)) {
    std::memcpy(op.only_piece.iov_base, data.data(), data.size());
    start_on_volume(op);
  } else {
    make_ready(op, Stage::kNew);  // The data is read again when there is room for it.
  }
}

void QueueLink::report_failure(const Op& op, std::string_view why) {
  if (++failures_ > kFailuresLogged && !std::has_single_bit(failures_)) return;
  log(worker_.settings().log, op.cause_logged ? LogLevel::kDebug : LogLevel::kWarning,
      "a {} of {} bytes at offset {} by {} on volume {} failed: {} (failure {} on its queue)",
      block::name_of(op.wire.opcode), op.wire.length_bytes.get(), op.wire.offset_bytes.get(),
      admission_.initiator, admission_.volume->name, why, failures_);
}

void QueueLink::expel(std::string_view why) {
  log(worker_.settings().log, LogLevel::kWarning, "closed a queue of {} on volume {}: {}",
      admission_.initiator, admission_.volume->name, why);
  close();
}

void QueueLink::drain() {
  if (!open_) return;
  draining_ = true;
  activate();
  worker_.wake(port_);
}

void QueueLink::close() {
  if (!std::exchange(open_, false)) return;
  draining_ = false;
  ready_ = starved_ = {};
  endpoint_->abort();
  worker_.wake(port_);
}

void QueueLink::on_error(fabric::Endpoint& /*endpoint*/, const Error& error) {
  // Disconnecting is how an initiator closes a queue.
  if (error.code == Errc::kDisconnected) return close();
  expel(error.message);
}

void QueueLink::on_closed(fabric::Endpoint& /*endpoint*/) {
  open_ = draining_ = false;
  ready_ = starved_ = {};
  endpoint_ = nullptr;
  for (Op& op : ops_) {
    if (op.stage != Stage::kFree && op.stage != Stage::kInVolume) free(op);
  }
  retire_if_quiet();
}

void QueueLink::retire_if_quiet() {
  if (endpoint_ == nullptr && free_.size() == ops_.size()) worker_.retire(id_);
}

}  // namespace farblock::target
