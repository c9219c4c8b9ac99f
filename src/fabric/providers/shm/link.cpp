#include "fabric/providers/shm/link.h"

#include <sys/stat.h>

#include <algorithm>

#include "fabric/memory/atomic_word.h"
#include "fabric/providers/shm/batch_copy.h"
#include "os/error.h"
#include "os/memory/bus_guard.h"

namespace farblock::fabric::shm {
namespace {

constexpr int kFramesPerPoll = 64;
constexpr int kMessagesPerPoll = 64;
// More than a socket holds. The descriptor that an rkey names was sent before the rkey.
constexpr int kMessagesPerImport = 4096;
constexpr ControlMessage kDoorbell{ControlMessage::kDoorbell, 0};

bool is_regular_file(const os::Fd& fd) {
  struct stat status {};
  return fstat(fd.get(), &status) == 0 && S_ISREG(status.st_mode);
}

}  // namespace

ShmLink::ShmLink(PollGroup& group, std::shared_ptr<Channel> channel, LinkEvents& events)
    : group_(group), events_(events), channel_(std::move(channel)) {
  ++group_.link_count;
  group_.check_sockets_soon = true;
  if (channel_->has_memory()) open();
}

Result<std::unique_ptr<Link>> ShmLink::start(PollGroup& group, std::shared_ptr<Channel> channel,
                                             LinkEvents& events) {
  std::unique_ptr<ShmLink> link(new ShmLink(group, std::move(channel), events));
  FARBLOCK_TRY(group.sockets.watch(*link, link->channel_->socket(), EPOLLIN));
  return std::unique_ptr<Link>(std::move(link));
}

ShmLink::~ShmLink() {
  if (state_ < State::kClosing) channel_->hang_up();
  group_.sockets.forget(*this, channel_->socket());
  stop_polling();
  --group_.link_count;
}

void ShmLink::open() {
  reader_.emplace(channel_->peer().outgoing);
  writer_.emplace(channel_->own().outgoing);
  state_ = State::kOpen;
  owes_writable_ = true;
  start_polling();
}

Posted ShmLink::busy() {
  owes_writable_ = true;
  start_polling();
  return Posted::kBusy;
}

Posted ShmLink::send(WorkId /*id*/, const Frame& frame) {
  FARBLOCK_ASSERT(frame.head.size() + frame.body.size() <= kMaxFrameHeadBytes &&
                  frame.payload_bytes <= kFramePayloadBytes);
  if (state_ != State::kOpen || !writer_->write(frame)) return busy();
  ++group_.counters.work_requests;
  group_.counters.copied_bytes += frame.payload_bytes;
  owed_wakes_ |= kWakeForFrames;
  group_.unsubmitted.add(unsubmitted_);
  start_polling();  // An answer is likely.
  return Posted::kDone;
}

inline std::byte* ShmLink::begin_access(Import& region) {
  if (state_ != State::kOpen || hung_up_) return nullptr;
  std::byte* start = static_cast<ShmImport&>(region).hold_for(batch_);
  if (start == nullptr) return nullptr;
  owed_wakes_ |= kWakeForHazards;
  group_.unsubmitted.add(unsubmitted_);
  return start;
}

// Returns the outcome of a post for which begin_access() has returned null.
[[gnu::noinline]] Posted ShmLink::refuse_access(const Import& region) {
  if (state_ != State::kOpen || hung_up_) return busy();
  if (static_cast<const ShmImport&>(region).damaged()) {
    fail_for_missing_page(region);
  } else if (!channel_->peer_closed()) {  // If it has, poll() delivers its last frames first.
    return Posted::kWithdrawn;
  }
  return busy();
}

Posted ShmLink::end_access(Import& region, std::size_t size_bytes, std::uint64_t& counter) {
  if (static_cast<ShmImport&>(region).damaged()) return fail_for_missing_page(region);
  ++counter;
  ++group_.counters.work_requests;
  group_.counters.copied_bytes += size_bytes;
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
  return end_access(*transfer.region, transfer.size_bytes, group_.counters.writes);
}

Posted ShmLink::read(WorkId /*id*/, const Transfer& transfer) {
  const std::byte* remote = begin_access(*transfer.region);
  if (remote == nullptr) return refuse_access(*transfer.region);
  remote += transfer.offset_bytes;
  for (const Slice& slice : transfer.local) {
    // The destination may be a volume, which must never get zeros in place of a missing page.
    if (!os::copy_if_present(slice.data, {remote, slice.size_bytes})) {
      return fail_for_missing_page(*transfer.region);
    }
    remote += slice.size_bytes;
  }
  // Whatever the caller does on seeing these bytes, such as another read, comes after.
  std::atomic_thread_fence(std::memory_order_acquire);
  return end_access(*transfer.region, transfer.size_bytes, group_.counters.reads);
}

Posted ShmLink::write_batch(Import& region, std::span<const BatchRange> ranges) {
  std::byte* const remote = begin_access(region);
  if (remote == nullptr) return refuse_access(region);
  const std::size_t size_bytes = copy_ranges(remote, ranges, Direction::kToPeer);
  return end_access(region, size_bytes, group_.counters.writes);
}

// Unlike read(), it may store zeros for a missing page before it fails.
Posted ShmLink::read_batch(Import& region, std::span<const BatchRange> ranges) {
  std::byte* const remote = begin_access(region);
  if (remote == nullptr) return refuse_access(region);
  const std::size_t size_bytes = copy_ranges(remote, ranges, Direction::kFromPeer);
  std::atomic_thread_fence(std::memory_order_acquire);  // As in read().
  return end_access(region, size_bytes, group_.counters.reads);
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
  return end_access(region, sizeof(word), group_.counters.writes);
}

[[gnu::flatten]] Posted ShmLink::atomic(WorkId /*id*/, Import& region, std::uint64_t offset_bytes,
                                        const Atomic& change, std::uint64_t& old_value) {
  std::byte* remote = begin_access(region);
  if (remote == nullptr) return refuse_access(region);
  if (!is_word_aligned(remote + offset_bytes)) {
    fail(misaligned_atomic());
    return Posted::kBusy;
  }
  old_value = apply_with_cpu(remote + offset_bytes, change);
  return end_access(region, sizeof(old_value), group_.counters.writes);
}

std::unique_ptr<Export> ShmLink::export_region(Registration& region) {
  if (state_ != State::kOpen) return nullptr;
  if (++last_grant_id_ == 0) ++last_grant_id_;  // Zero means revoked.
  return static_cast<ShmRegistration&>(region).grant(channel_, last_grant_id_);
}

Result<std::unique_ptr<Import>> ShmLink::import_region(Bytes rkey, std::uint64_t size_bytes,
                                                       Access access) {
  const auto parsed = take<PackedRkey>(rkey);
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
  ++group_.counters.doorbells;
  channel_->wake_peer(std::exchange(owed_wakes_, 0));
}

bool ShmLink::poll() {
  if (armed_) {
    armed_ = false;
    channel_->own().wake_for.store(0, std::memory_order_relaxed);
  }
  if (state_ == State::kOpen) return poll_open();
  if (state_ != State::kClosing || !is_drained()) return false;
  state_ = State::kDrained;
  group_.sockets.forget(*this, channel_->socket());
  stop_polling();
  events_.on_drained();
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
  if (owes_writable_ && writer_->has_room()) {
    owes_writable_ = false;
    events_.on_writable();
    worked = true;
  }
  worked_ |= worked;
  return worked;
}

bool ShmLink::receive() {
  int frames = 0;
  bool made_room = false;
  for (; frames < kFramesPerPoll && state_ == State::kOpen; ++frames) {
    const RingReader::Outcome outcome = reader_->read(events_);
    if (outcome == RingReader::Outcome::kCorrupt) {
      fail({Errc::kProtocol, "the peer wrote a malformed frame into shared memory"});
    }
    if (outcome != RingReader::Outcome::kFrame) break;
    made_room |= reader_->publish();
  }
  if (made_room) channel_->wake_peer(kWakeForRoom);
  return frames != 0;
}

bool ShmLink::arm() {
  if (state_ == State::kOpen) {
    armed_ = true;
    channel_->arm(kWakeForFrames | (owes_writable_ ? kWakeForRoom : 0));
    return reader_->empty() && !peer_ended() && !(owes_writable_ && writer_->has_room());
  }
  if (state_ != State::kClosing) return true;
  if (is_drained()) return false;
  armed_ = true;
  channel_->arm(kWakeForHazards);
  return !is_drained();
}

void ShmLink::start_polling() {
  worked_ = true;
  if (polled_.linked()) return;
  group_.polled.add(polled_);
  ++group_.polled_count;
}

void ShmLink::stop_polling() {
  if (polled_.linked()) --group_.polled_count;
  polled_.unlink();
}

void ShmLink::stop_polling_if_idle() {
  if (!std::exchange(worked_, false) && arm()) stop_polling();
}

void ShmLink::fail(Error error) {
  if (state_ > State::kOpen) return;
  state_ = State::kFailed;
  events_.on_failed(std::move(error));
}

[[gnu::noinline]] Posted ShmLink::fail_for_missing_page(const Import& region) {
  fail(make_error(Errc::kIo, "a page of the peer's memory is missing: {}",
                  static_cast<const ShmImport&>(region).why_missing()));
  return Posted::kBusy;
}

void ShmLink::close() {
  if (unsubmitted_.linked()) submit();
  unsubmitted_.unlink();
  state_ = State::kClosing;
  received_fds_.clear();
  channel_->hang_up();
  start_polling();
}

// A doorbell is nearly always alone, so no system call is spent on reading past it. If there is
// more, the socket stays ready.
void ShmLink::on_ready(std::uint32_t /*events*/) {
  for (int messages = 0; messages < kMessagesPerPoll && read_message() == Read::kOther;
       ++messages) {
  }
}

ShmLink::Read ShmLink::read_message() {
  std::array<std::byte, 2 * (sizeof(ControlMessage) + sizeof(ProofMessage))> buffer;
  std::vector<os::Fd> fds;
  const auto got = os::receive_with_fds(channel_->socket(), buffer, fds);
  if (got && *got == 0) return Read::kNothing;
  start_polling();
  if (got) {
    if (state_ > State::kOpen) return Read::kOther;
    if (state_ == State::kOpen &&
        std::ranges::equal(std::span(buffer).first(*got), bytes_of(kDoorbell))) {
      return Read::kDoorbell;
    }
    if (auto handled = handle_message({buffer.data(), *got}, fds); !handled) fail(handled.error());
    return Read::kOther;
  }
  if (got.error().code != Errc::kDisconnected) {
    fail(got.error());
    return Read::kNothing;
  }
  hung_up_ = true;
  group_.sockets.forget(*this, channel_->socket());
  if (state_ == State::kHandshaking) fail({Errc::kDisconnected, "the peer closed the connection"});
  return Read::kNothing;
}

Result<> ShmLink::handle_message(Bytes bytes, std::vector<os::Fd>& fds) {
  const auto message = take<ControlMessage>(bytes);
  if (message && message->kind == ControlMessage::kHello) return handle_hello(message->value, fds);
  if (message && message->kind == ControlMessage::kProof && fds.empty()) return handle_proof(bytes);
  if (message && bytes.empty() && state_ == State::kOpen) {
    if (message->kind == ControlMessage::kDoorbell) return {};
    if (message->kind == ControlMessage::kRegion && fds.size() == 1 &&
        received_fds_.size() < kMaxGrants) {
      received_fds_.push_back({message->value, std::move(fds.front())});
      return {};
    }
  }
  return farblock::fail(Errc::kProtocol,
                        "the peer speaks another protocol; check the socket's path");
}

Result<> ShmLink::send_answer(const ProofOutcome& outcome) {
  Result<> sent = outcome.answer ? channel_->send_proof(*outcome.answer) : Result<>();
  if (outcome.error) return farblock::fail(*outcome.error);
  return sent;
}

Result<> ShmLink::handle_proof(Bytes message) {
  PskAuthenticator* authenticator = events_.authenticator();
  FARBLOCK_TRY(send_answer(PskAuthenticator::on_message(authenticator, message)));
  if (authenticator->authenticated() && authenticator->is_client()) {
    FARBLOCK_TRY(channel_->send_memory());
    open();
  }
  return {};
}

Result<> ShmLink::handle_hello(std::uint32_t version, const std::vector<os::Fd>& fds) {
  if (version != kVersion) {
    if (state_ == State::kHandshaking) {
      FARBLOCK_TRY(channel_->send({ControlMessage::kHello, kVersion}));
    }
    return farblock::fail(Errc::kProtocol,
                          "the peer speaks protocol version {}, not {}; upgrade the older side",
                          version, kVersion);
  }
  if (state_ != State::kHandshaking || fds.size() != 1) {
    return farblock::fail(Errc::kProtocol, "the peer sent a malformed greeting");
  }
  if (const PskAuthenticator* authenticator = events_.authenticator();
      authenticator != nullptr && !authenticator->authenticated()) {
    if (authenticator->is_client()) return farblock::fail(error_at_client(Mismatch::kKeyUnwanted));
    return send_answer(refusal_for(Mismatch::kKeyNeeded));
  }
  FARBLOCK_TRY(channel_->map_peer_memory(fds.front()));
  open();
  return {};
}

// The Fd is empty if it did not come. Rkeys come in their descriptors' order, so older ones can go.
os::Fd ShmLink::take_fd(std::uint32_t id) {
  for (int messages = 0; messages < kMessagesPerImport && state_ == State::kOpen; ++messages) {
    const auto found = std::ranges::find(received_fds_, id, &ReceivedFd::id);
    if (found != received_fds_.end()) {
      os::Fd fd = std::move(found->fd);
      received_fds_.erase(received_fds_.begin(), found + 1);
      return fd;
    }
    if (read_message() == Read::kNothing) break;
  }
  return {};
}

}  // namespace farblock::fabric::shm
