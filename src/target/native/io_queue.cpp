#include "target/native/io_queue.h"

#include <algorithm>

#include "fabric/providers/shm/link_socket.h"
#include "fabric/setup/providers.h"
#include "os/error.h"
#include "target/domain_regions.h"

namespace farblock::target::native {
namespace {

static_assert(protocol::kMaxRequestBytes == exports::BuddyAllocator::kMaxBlockBytes);

// How many operations an endpoint holds. Requests wait when it is full.
constexpr std::uint32_t kEndpointDepth = 256;
// Where a transfer completes as it is posted, more would only cost each session memory.
constexpr std::uint32_t kEndpointDepthOnShm = 128;

// The right that a request needs to the client's memory.
fabric::Access access_for(const QueueRequest& request) {
  return request.operation == block::Op::kRead ? fabric::Access::kWrite : fabric::Access::kRead;
}

}  // namespace

IoQueue::IoQueue(PollGroup& group, ConnectionId id, const exports::QueueGrant& grant,
                 std::uint32_t depth, Server::Session& session, ConnectionLimiter::Slot slot)
    : IoExecutor(group.server.context, grant, depth, session.staging),
      group_(group),
      id_(id),
      session_id_(grant.session),
      segment_lists_(session.segment_lists),
      slot_(std::move(slot)) {}

void IoQueue::accept(fabric::Request& request) {
  protocol::Hello hello;
  hello.role = static_cast<std::uint16_t>(protocol::Role::kQueue);
  if (const auto offer = protocol::parse_hello(request.private_data())) {
    hello.features = offer->features & protocol::kFeatureWaitNotices;
  }
  sends_wait_notices_ = hello.features != 0;
  const fabric::Capabilities provider = fabric::capabilities_of(group_.fabric->domain().scheme());
  const auto endpoint_depth = std::min<std::uint32_t>(
      4 * depth() + 16, provider.completes_at_post ? kEndpointDepthOnShm : kEndpointDepth);
  const auto endpoint = request.accept(*this, {.private_data = bytes_of(hello),
                                               .depth = endpoint_depth,
                                               .timeout = group_.server.settings.silence_timeout,
                                               // A response is sent without waiting for its data.
                                               .end_on_any_failure = true});
  if (!endpoint) return on_transport_closed();
  endpoint_ = *endpoint;
  one_sided_ = endpoint_->limits().one_sided;
  open(one_sided_, !provider.uses_device, fabric::shm::socket_of(*endpoint_));
}

void IoQueue::on_message(fabric::Endpoint& /*endpoint*/, fabric::Message& message) {
  if (!takes_requests()) return;
  Bytes header = message.header();
  const auto wire = take<protocol::Request>(header);
  if (!wire) return close_for_violation("a message is too short to be a request");
  if (wire->opcode == protocol::kRegionOpcode) return bind_region(message.header());
  QueueRequest* const request = allocate();
  if (request == nullptr)
    return close_for_violation("it has more requests in flight than its depth");

  request->id = wire->id;
  request->operation = wire->opcode;
  request->force_unit_access = (wire->flags & protocol::Request::kForceUnitAccess) != 0;
  request->unmap = (wire->flags & protocol::Request::kUnmap) != 0;
  request->offset_bytes = wire->offset_bytes;
  request->length_bytes = wire->length_bytes;
  admit(*request, protocol::check(*wire));
  Bytes payload = message.payload();
  if (request->result == Errc::kOk && block::moves_data(wire->opcode)) {
    const std::size_t count = wire->segment_count;
    request->result =
        parse_segments(*request, count, count <= protocol::kHeaderSegments ? header : payload);
  }
  execute(*request, payload);
}

void IoQueue::bind_region(Bytes header) {
  const auto name = take<protocol::RegionBinding>(header);
  if (!name) return close_for_violation("a region's name is malformed");
  if (name->index >= protocol::kMaxRegions) {
    return close_for_violation(
        fmt::format("a queue has at most {} regions", protocol::kMaxRegions));
  }
  const auto region = fabric::RemoteRegion::parse(name->descriptor);
  if (!region) return close_for_violation(region.error().message);
  if (name->index >= regions_.size()) regions_.resize(name->index + 1);
  RegionBinding& binding = regions_[name->index];
  if (binding.users != 0)
    return close_for_violation("it replaced a region that a request is using");
  binding.region = *region;
}

inline Errc IoQueue::parse_segments(QueueRequest& request, std::size_t count, Bytes& list) {
  if (count > 1) request.list = segment_lists_.allocate(count);
  protocol::Segment* const segments = count > 1 ? request.list.remote : &request.only_remote;
  if (segments == nullptr) {
    log_cause(request, "its session has too many segments in flight; use fewer or shorter queues");
    return Errc::kNoResources;
  }
  const fabric::Access needed = access_for(request);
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
  if (total_bytes != request.length_bytes) return Errc::kInvalidArgument;
  request.remote = {segments, kept};
  for (const protocol::Segment& segment : request.remote) ++regions_[segment.region].users;
  return Errc::kOk;
}

void IoQueue::release(QueueRequest& request) {
  for (const protocol::Segment& segment : request.remote) --regions_[segment.region].users;
  request.remote = {};
  request.posted_segments = 0;
  if (request.list.remote != nullptr) segment_lists_.free(std::exchange(request.list, {}));
}

// A byte stream can break off anywhere, and a one-sided transport between two segments.
bool IoQueue::can_tear_sector(const QueueRequest& request) const {
  constexpr std::uint32_t kSectorBytes = 512;
  return !one_sided_ || std::ranges::any_of(request.remote, [](const protocol::Segment& segment) {
    return segment.length_bytes % kSectorBytes != 0;
  });
}

bool IoQueue::borrow(QueueRequest& request) {
  iovec* const local = request.remote.size() == 1 ? &request.only_segment : request.list.local;
  const fabric::Access access = access_for(request);
  for (std::size_t i = 0; i < request.remote.size(); ++i) {
    const protocol::Segment& segment = request.remote[i];
    std::byte* const memory = endpoint_->borrow(regions_[segment.region].region,
                                                segment.offset_bytes, segment.length_bytes, access);
    if (memory == nullptr) {
      static_cast<void>(give_back(request.remote.first(i)));
      return false;
    }
    local[i] = {memory, segment.length_bytes};
  }
  request.segments = {local, request.remote.size()};
  return true;
}

Errc IoQueue::give_back(std::span<const protocol::Segment> segments) {
  Errc result = Errc::kOk;
  for (const protocol::Segment& segment : segments) {
    if (endpoint_->give_back(regions_[segment.region].region) != Errc::kOk) result = Errc::kIo;
  }
  return result;
}

inline bool IoQueue::is_posted(Errc status) {
  if (status == Errc::kOk) return true;
  // After kDisconnected, the connection is ending already.
  if (status != Errc::kQueueFull && status != Errc::kDisconnected) {
    close_for_violation(describe(status));
  }
  return false;
}

template <typename PostOne>
bool IoQueue::post_transfers(QueueRequest& request, PostOne post_one) {
  const fabric::Region& local = DomainRegions::find(*request.local, group_.domain_index);
  for (; request.posted_segments < request.remote.size(); ++request.posted_segments) {
    const protocol::Segment& segment = request.remote[request.posted_segments];
    if (!is_posted(post_one(local.slice(request.local_offset_bytes, segment.length_bytes),
                            regions_[segment.region].region, segment.offset_bytes))) {
      return false;
    }
    request.local_offset_bytes += segment.length_bytes;
  }
  return true;
}

bool IoQueue::send_data(QueueRequest& request) {
  return post_transfers(request, [&](const auto& local, const auto& remote, std::uint64_t offset) {
    return endpoint_->write(local, remote, offset, {.silent = true});
  });
}

bool IoQueue::fetch_data(QueueRequest& request) {
  return post_transfers(request, [&](const auto& local, const auto& remote, std::uint64_t offset) {
    // Reads complete in order, so only the last one needs to report.
    const bool is_last = request.posted_segments + 1 == request.remote.size();
    return endpoint_->read(local, remote, offset,
                           {.context = index_of(request), .silent = !is_last});
  });
}

bool IoQueue::send_response(QueueRequest& request) {
  const protocol::Response response{request.id, static_cast<std::uint16_t>(request.result), 0,
                                    request.failed_syncs};
  // The staging buffer is free when this send completes. The request must be free sooner, because
  // the client may send another as soon as it has the response.
  const auto buffer = static_cast<std::uint64_t>(request.buffer);
  const Errc status =
      endpoint_->send_active(bytes_of(response), {}, {.context = buffer, .silent = buffer == 0});
  if (status == Errc::kOk) group_.loop.count_requests(1);
  return is_posted(status);
}

void IoQueue::say_waiting(Duration /*waited*/) {
  if (!sends_wait_notices_) return;
  const protocol::WaitNotice notice;
  // If the endpoint is full, the next notice will do.
  if (endpoint_->send_active(bytes_of(notice), {}, {.silent = true}) != Errc::kOk) return;
  submit();
  wake();
}

void IoQueue::on_completion(fabric::Endpoint& /*endpoint*/, const fabric::Completion& completion) {
  if (completion.operation == fabric::Operation::kSend && completion.context != 0) {
    free_buffer(exports::StagingQuota::Handle{completion.context});
  } else if (completion.operation == fabric::Operation::kRead && completion.status == Errc::kOk) {
    on_data_fetched(completion.context);
  }
}

void IoQueue::on_error(fabric::Endpoint& /*endpoint*/, const Error& error) {
  // Disconnecting is how a client closes a queue.
  if (error.code == Errc::kDisconnected) return close();
  close_for_violation(error.message);
}

void IoQueue::abort() {
  endpoint_->abort();
  wake();
}

}  // namespace farblock::target::native
