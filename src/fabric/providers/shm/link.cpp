// An shm link's frames and direct copies, and how it dozes, fails and closes.
#include "fabric/providers/shm/link.h"

#include <sys/stat.h>

#include "os/error.h"
#include "os/memory/bus_guard.h"

namespace farblock::fabric::shm {
namespace {

constexpr int kFramesPerPoll = 64;

bool is_regular_file(const os::Fd& fd) {
  struct stat status {};
  return fstat(fd.get(), &status) == 0 && S_ISREG(status.st_mode);
}

}  // namespace

ShmLink::ShmLink(Links& links, std::shared_ptr<Channel> channel, LinkEvents& sink)
    : links_(links), sink_(sink), channel_(std::move(channel)) {
  ++links_.count;
  links_.look_soon = true;
  if (channel_->has_memory()) open();
}

Result<std::unique_ptr<Link>> ShmLink::start(Links& links, std::shared_ptr<Channel> channel,
                                             LinkEvents& sink) {
  std::unique_ptr<ShmLink> link(new ShmLink(links, std::move(channel), sink));
  FARBLOCK_TRY(links.sockets.watch(*link, link->channel_->socket(), EPOLLIN));
  return std::unique_ptr<Link>(std::move(link));
}

ShmLink::~ShmLink() {
  if (state_ < State::kClosing) channel_->hang_up();
  links_.sockets.forget(*this, channel_->socket());
  cool();
  --links_.count;
}

void ShmLink::open() {
  reader_.emplace(channel_->peer().outgoing);
  writer_.emplace(channel_->own().outgoing);
  state_ = State::kOpen;
  refused_ = true;
  heat();
}

LinkLimits ShmLink::limits() const {
  return {.frame_payload_bytes = kFramePayloadBytes, .one_sided = true, .ordered_writes = true};
}

std::string ShmLink::peer_name() const {
  const pid_t process = credentials_of(channel_->socket()).pid;
  return process == 0 ? "a process in another namespace" : fmt::format("process {}", process);
}

Posted ShmLink::refuse() {
  refused_ = true;
  heat();
  return Posted::kBusy;
}

Posted ShmLink::send(WorkId /*id*/, const Frame& frame) {
  FARBLOCK_ASSERT(frame.head.size() + frame.body.size() <= kMaxFrameHeadBytes &&
                  frame.payload_bytes <= kFramePayloadBytes);
  if (state_ != State::kOpen || !writer_->write(frame)) return refuse();
  ++links_.counters.work_requests;
  links_.counters.copied_bytes += frame.payload_bytes;
  owed_wakes_ |= kWakeForFrames;
  links_.unsubmitted.add(unsubmitted_);
  heat();  // An answer is likely.
  return Posted::kDone;
}

std::byte* ShmLink::begin_access(Import& region) {
  if (state_ != State::kOpen || hung_up_) return nullptr;
  auto& import = static_cast<ShmImport&>(region);
  std::byte* start = import.hold_for(batch_);
  if (start != nullptr) {
    owed_wakes_ |= kWakeForMarks;
    links_.unsubmitted.add(unsubmitted_);
  }
  return start;
}

// Why begin_access() gave nothing.
Posted ShmLink::refuse_access(const Import& region) {
  if (state_ != State::kOpen || hung_up_) return refuse();
  if (static_cast<const ShmImport&>(region).damaged()) {
    fail_for_missing_page(region);
  } else if (!channel_->peer_closed()) {  // If it has, poll() delivers its last frames first.
    return Posted::kWithdrawn;
  }
  return refuse();
}

Posted ShmLink::end_access(Import& region, std::size_t size_bytes, std::uint64_t& counter) {
  if (static_cast<ShmImport&>(region).damaged()) {
    fail_for_missing_page(region);
    return Posted::kBusy;
  }
  ++counter;
  ++links_.counters.work_requests;
  links_.counters.copied_bytes += size_bytes;
  return Posted::kDone;
}

Posted ShmLink::write(WorkId /*id*/, const Transfer& transfer) {
  std::byte* remote = begin_access(*transfer.region);
  if (remote == nullptr) return refuse_access(*transfer.region);
  remote += transfer.offset_bytes;
  for (const Slice& slice : transfer.local) {
    std::memcpy(remote, slice.data, slice.size_bytes);
    remote += slice.size_bytes;
  }
  return end_access(*transfer.region, transfer.size_bytes, links_.counters.writes);
}

Posted ShmLink::read(WorkId /*id*/, const Transfer& transfer) {
  const std::byte* remote = begin_access(*transfer.region);
  if (remote == nullptr) return refuse_access(*transfer.region);
  remote += transfer.offset_bytes;
  for (const Slice& slice : transfer.local) {
    // The destination may be a volume, which must never get a substitute's zeros.
    if (!os::copy_if_present(slice.data, {remote, slice.size_bytes})) {
      fail_for_missing_page(*transfer.region);
      return Posted::kBusy;
    }
    remote += slice.size_bytes;
  }
  // Whatever the caller does on seeing these bytes, such as another read, comes after.
  std::atomic_thread_fence(std::memory_order_acquire);
  return end_access(*transfer.region, transfer.size_bytes, links_.counters.reads);
}

Posted ShmLink::write_word(WorkId /*id*/, Import& region, std::uint64_t offset_bytes,
                           std::uint64_t word) {
  std::byte* remote = begin_access(region);
  if (remote == nullptr) return refuse_access(region);
  auto* target = reinterpret_cast<std::uint64_t*>(remote + offset_bytes);
  // The peer chose the offset into its file, and some processors trap on a misaligned store.
  if (reinterpret_cast<std::uintptr_t>(target) % sizeof(word) != 0) {
    fail({Errc::kInvalidArgument, "an atomic write needs an address that is a multiple of 8"});
    return Posted::kBusy;
  }
  __atomic_store_n(target, word, __ATOMIC_RELEASE);
  return end_access(region, sizeof(word), links_.counters.writes);
}

std::unique_ptr<Export> ShmLink::export_region(Registration& region) {
  if (state_ != State::kOpen) return nullptr;
  if (++last_grant_id_ == 0) ++last_grant_id_;  // Zero means revoked.
  return static_cast<ShmRegistration&>(region).grant(channel_, last_grant_id_);
}

Result<std::unique_ptr<Import>> ShmLink::import_region(Bytes key, std::uint64_t size_bytes,
                                                       Access access) {
  const auto parsed = take<RegionKey>(key);
  if (!parsed || parsed->id == 0 || parsed->grant_index >= kMaxGrants) {
    return farblock::fail(Errc::kProtocol, "the peer sent a malformed key for a region");
  }
  const os::Fd fd = take_fd(parsed->id);
  if (!is_regular_file(fd)) return std::unique_ptr<Import>();
  auto mapping = os::Mapping::of_peer(
      fd.get(), parsed->fd_offset_bytes, size_bytes,
      allows(access, Access::kWrite) ? os::Protection::kReadWrite : os::Protection::kRead);
  if (!mapping) return std::unique_ptr<Import>();
  return std::unique_ptr<Import>(new ShmImport(*channel_, *parsed, std::move(*mapping)));
}

void ShmLink::submit() {
  batch_.drain([](ShmImport& import) { import.end_batch(); });
  ++links_.counters.doorbells;
  channel_->wake_peer(std::exchange(owed_wakes_, 0));
}

bool ShmLink::poll() {
  if (dozing_) {
    dozing_ = false;
    channel_->own().wake_for.store(0, std::memory_order_relaxed);
  }
  if (state_ == State::kOpen) return poll_open();
  if (state_ != State::kClosing || !is_drained()) return false;
  state_ = State::kDrained;
  links_.sockets.forget(*this, channel_->socket());
  cool();
  sink_.on_drained();
  return true;
}

bool ShmLink::poll_open() {
  const bool ended = peer_ended();  // Before the ring is read, so that no frame is missed.
  bool worked = receive();
  if (state_ != State::kOpen) return true;
  if (ended) {
    if (!worked) fail({Errc::kDisconnected, "the peer closed the connection"});
    return true;
  }
  if (refused_ && writer_->has_room()) {
    refused_ = false;
    sink_.on_writable();
    worked = true;
  }
  worked_ |= worked;
  return worked;
}

bool ShmLink::receive() {
  int frames = 0;
  bool made_room = false;
  for (; frames < kFramesPerPoll && state_ == State::kOpen; ++frames) {
    const RingReader::Outcome outcome = reader_->read(sink_);
    if (outcome == RingReader::Outcome::kCorrupt) {
      fail({Errc::kProtocol, "the peer wrote a malformed frame into shared memory"});
    }
    if (outcome != RingReader::Outcome::kFrame) break;
    made_room |= reader_->publish();
  }
  if (made_room) channel_->wake_peer(kWakeForRoom);
  return frames != 0;
}

bool ShmLink::doze() {
  if (state_ == State::kOpen) {
    dozing_ = true;
    channel_->doze(kWakeForFrames | (refused_ ? kWakeForRoom : 0));
    return reader_->empty() && !peer_ended() && !(refused_ && writer_->has_room());
  }
  if (state_ != State::kClosing) return true;
  if (is_drained()) return false;
  dozing_ = true;
  channel_->doze(kWakeForMarks);
  return !is_drained();
}

void ShmLink::heat() {
  worked_ = true;
  if (hot_.linked()) return;
  links_.hot.add(hot_);
  ++links_.hot_count;
}

void ShmLink::cool() {
  if (hot_.linked()) --links_.hot_count;
  hot_.unlink();
}

void ShmLink::cool_if_idle() {
  if (!std::exchange(worked_, false) && doze()) cool();
}

void ShmLink::fail(Error error) {
  if (state_ > State::kOpen) return;
  state_ = State::kFailed;
  sink_.on_failed(std::move(error));
}

void ShmLink::fail_for_missing_page(const Import& region) {
  fail(make_error(Errc::kIo, "a page of the peer's memory is missing: {}",
                  static_cast<const ShmImport&>(region).why_missing()));
}

void ShmLink::close() {
  if (unsubmitted_.linked()) submit();
  unsubmitted_.unlink();
  state_ = State::kClosing;
  received_fds_.clear();
  channel_->hang_up();
  heat();
}

}  // namespace farblock::fabric::shm
