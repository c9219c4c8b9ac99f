#include "bridge/vhost/ring_poller.h"

#include <algorithm>

#include "bridge/names.h"
#include "fabric/core/worker_report.h"
#include "os/error.h"
#include "os/text/units.h"

namespace farblock::bridge::vhost {
namespace {

using virtio::blk::Type;

static_assert(kMaxSerialBytes == virtio::blk::kSerialBytes);

// A local disk's worker moves the data itself. It publishes the results in parts of this size, so
// that the guest works on one part while the worker is at the next.
constexpr std::size_t kLocalBatch = 16;

// The default is the same on every bridge that reaches the volume by the same address.
std::string serial_number(const DiskAttachment& attachment) {
  const DiskConfig& config = attachment.config();
  if (!config.client_settings.serial.empty()) return config.client_settings.serial;
  return fmt::format("{}{:012x}",
                     attachment.info().in_ram ? virtio::blk::kRamSerialPrefix : "fb-vol-",
                     stable_hash(config.first_address) >> 16);
}

}  // namespace

RingPoller::RingPoller(Worker& worker, const DiskAttachment& attachment, Queue queue,
                       std::uint32_t queue_depth)
    : attachment_(attachment),
      serial_(serial_number(attachment)),
      stats_(attachment.tracker().stats(worker.number)),
      forwarder_(*this, worker, attachment, std::move(queue), queue_depth) {}

void RingPoller::leave(std::uint64_t& operations, fabric::Counters& counters) {
  initiator::leave_loop(forwarder_.queue(), loop());
  loop().forget(*this);
  operations += operations_;
  counters += initiator::counters_of(forwarder_.queue());
  forwarder_.worker().operations += operations_;
  forwarder_.worker().counters += initiator::counters_of(forwarder_.queue());
}

std::vector<std::unique_ptr<RingPoller::ServedRing>>::iterator RingPoller::find(
    std::uint32_t index) {
  const auto found = std::ranges::find(rings_, index, &ServedRing::index);
  FARBLOCK_ASSERT(found != rings_.end());
  return found;
}

Result<> RingPoller::add_ring(virtio::RingSetup setup) {
  FARBLOCK_TRY(loop().watch_edges(*this, setup.resources.kick->get()));
  const std::uint32_t index = setup.index;
  std::vector<GuestRequest> requests(setup.ring.size);
  os::Signaller& signaller = *forwarder_.worker().signaller;
  rings_.emplace_back(new ServedRing{index, {std::move(setup), signaller}, std::move(requests)});
  return {};
}

Result<> RingPoller::update_ring(std::uint32_t index, virtio::RingResources resources) {
  virtio::DeviceRing& ring = (*find(index))->ring;
  if (resources.kick != ring.resources().kick) {
    FARBLOCK_TRY(loop().watch_edges(*this, resources.kick->get()));
    loop().unwatch(ring.resources().kick->get());
  }
  ring.update(std::move(resources));
  loop().wake(*this);
  return {};
}

std::optional<std::uint16_t> RingPoller::halt_ring(std::uint32_t index) {
  const auto served = find(index);
  virtio::DeviceRing& ring = (*served)->ring;
  ring.stop_taking();
  halting_ = !memory_damaged() && !ring.drained();
  if (halting_) return std::nullopt;
  const std::uint16_t position = ring.close();
  loop().unwatch(ring.resources().kick->get());
  rings_.erase(served);
  next_ring_ = 0;
  return position;
}

bool RingPoller::look_for_damage() {
  damaged_ = std::ranges::any_of(rings_, [](const auto& served) { return served->ring.damaged(); });
  if (damaged_) attachment_.event_fd().signal();
  return damaged_;
}

bool RingPoller::poll() {
  if (memory_damaged()) return false;
  const auto publish = [this] {
    if (memory_damaged()) return;  // A read's data or a status may not have reached the guest.
    for (const auto& served : rings_) served->ring.publish();
  };
  const bool completed = forwarder_.poll(*this);
  if (completed) publish();
  const bool taken = !forwarder_.paused() && take_requests();
  if (taken) {
    forwarder_.queue().submit();
    if (forwarder_.completes_at_submit()) forwarder_.poll(*this);
    publish();
  }
  if ((completed || taken) && (halting_ || forwarder_.paused())) attachment_.event_fd().signal();
  return completed || taken;
}

bool RingPoller::arm() {
  if (memory_damaged()) return true;
  if (!forwarder_.paused() && !forwarder_.blocked()) {
    for (const auto& served : rings_) {
      if (!served->ring.arm()) return false;
    }
  }
  return forwarder_.arm();
}

// With a long backlog the volume has work while this thread wakes up, so no answer is urgent.
bool RingPoller::awaits_answer() const {
  constexpr std::uint64_t kLongBacklogBytes = 2 * kMiB;
  return forwarder_.busy() && unfinished_bytes_ < kLongBacklogBytes;
}

bool RingPoller::take_requests() {
  bool worked = forwarder_.blocked() && forwarder_.resume();
  // The rings take turns, so that a full queue starves none.
  for (std::size_t left = rings_.size(); left != 0 && !forwarder_.blocked(); --left) {
    next_ring_ = next_ring_ + 1 < rings_.size() ? next_ring_ + 1 : 0;
    if (take_from(*rings_[next_ring_])) worked = true;
  }
  return worked;
}

bool RingPoller::take_from(ServedRing& served) {
  std::size_t count = 0;
  const std::size_t batch = forwarder_.completes_at_submit() ? kLocalBatch : IoForwarder::kBatch;
  for (; count < batch && !forwarder_.blocked(); ++count) {
    const auto head = served.ring.take(chain_);
    if (!head) break;
    auto parsed = virtio::blk::Request::parse(chain_);
    if (memory_damaged()) break;  // The header may have been read as zeros.
    GuestRequest& request = served.requests[*head];
    request = {{parsed.offset_bytes, parsed.size_bytes, parsed.op, parsed.unmap},
               &served,
               chain_.last_writable(),
               sampler_.start(),
               0,
               parsed.type};
    unfinished_bytes_ += request.size_bytes;
    if (parsed.fault != nullptr) {
      forwarder_.reject(request, parsed.fault_code, parsed.fault);
    } else if (parsed.type == Type::kGetSerial) {
      std::array<char, virtio::blk::kSerialBytes> padded{};
      serial_.copy(padded.data(), padded.size());
      request.written_bytes = parsed.data.write(bytes_of(padded));
      complete(request);
    } else {
      if (parsed.type == Type::kRead) request.written_bytes = parsed.size_bytes;
      forwarder_.forward(request, parsed.data);
    }
  }
  if (const char* fault = served.ring.take_fault()) {
    log(attachment_.log_sink(), LogLevel::kError,
        "ring {} is broken, and is not served until the device is reset: {}", served.index, fault);
  }
  return count != 0;
}

void RingPoller::complete(IoForwarder::Request& request) {
  const auto& done = static_cast<const GuestRequest&>(request);
  ++operations_;
  unfinished_bytes_ -= done.size_bytes;
  block::LatencySampler::finish(done.started, stats_);
  if (done.result != Errc::kOk) {
    stats_.failed(done.result);
  } else if (done.type != Type::kGetSerial) {
    stats_.succeeded(done.op, done.size_bytes);
  }
  std::uint32_t written_bytes = 0;
  if (done.status_byte != nullptr) {
    *done.status_byte = static_cast<std::byte>(virtio::blk::to_status(done.result));
    written_bytes = 1 + (done.result == Errc::kOk ? done.written_bytes : 0);
  }
  done.ring->ring.complete(&done - done.ring->requests.data(), written_bytes);
}

void RingPoller::log_failure(const IoForwarder::Request& request, std::string_view why) {
  if (!log_limiter_.admit(os::coarse_now())) return;
  const auto& failed = static_cast<const GuestRequest&>(request);
  log(attachment_.log_sink(), LogLevel::kWarning, "a {} at offset {} on ring {} failed: {}{}",
      name_of(failed.type), failed.offset_bytes, failed.ring->index, why,
      log_limiter_.exhausted() ? "; more failures are not logged for some seconds" : "");
}

}  // namespace farblock::bridge::vhost
