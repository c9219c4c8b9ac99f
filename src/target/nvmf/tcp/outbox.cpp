#include "target/nvmf/tcp/outbox.h"

namespace farblock::target::nvmf::tcp {

bool Outboxes::start_timer() {
  if (timer_) return true;
  auto timer = os::TimerFd::create();
  if (!timer || !sockets_.watch(*this, timer->fd(), EPOLLIN)) return false;
  timer_.emplace(std::move(*timer)).start_periodic(std::chrono::seconds(1));
  return true;
}

void Outboxes::stop_timer() {
  if (timer_) sockets_.forget(*this, timer_->fd());
  timer_.reset();
}

void Outboxes::on_ready(std::uint32_t /*events*/) {
  if (timer_) timer_->clear();
  close_idle();
}

void Outboxes::close_idle() {
  open_.for_each([](Outbox& outbox) {
    if (!std::exchange(outbox.used_, false) && outbox.sends_.unsent_bytes() == 0) outbox.close();
  });
  if (open_count_ == 0) stop_timer();
}

bool Outbox::open() {
  if (entry_.linked()) return true;
  if (all_.open_count_ == Outboxes::kMaxOpen || !all_.start_timer()) return false;
  auto ring = os::Mapping::anonymous(kBytes);
  if (!ring) return false;
  ring_ = std::move(*ring);
  all_.open_.add(entry_);
  ++all_.open_count_;
  return true;
}

void Outbox::close() {
  if (!entry_.linked()) return;
  entry_.unlink();
  --all_.open_count_;
  ring_ = {};
  first_ = end_;
  freed_bytes_ = taken_bytes_;
}

bool Outbox::has_room(std::size_t size_bytes) {
  return open() && end_ - first_ < kMaxPdus && taken_bytes_ - freed_bytes_ + size_bytes <= kBytes;
}

std::byte* Outbox::take(Le16 command_id, std::size_t size_bytes) {
  if (!open()) return nullptr;
  if (first_ == end_) freed_bytes_ = taken_bytes_ = 0;  // The start is likely to be in the cache.
  const std::size_t room_bytes = round_up(SendBuffer::kStartBytes + size_bytes, 4 * kKiB);
  const bool wraps = taken_bytes_ % kBytes + room_bytes > kBytes;
  const std::uint64_t start_bytes = wraps ? round_up(taken_bytes_, kBytes) : taken_bytes_;
  if (end_ - first_ == kMaxPdus || start_bytes + room_bytes - freed_bytes_ > kBytes) return nullptr;
  taken_bytes_ = start_bytes + room_bytes;
  pdus_[end_++ % kMaxPdus] = {taken_bytes_, command_id};
  used_ = true;
  return ring_.data() + start_bytes % kBytes + SendBuffer::kStartBytes;
}

void Outbox::free_through(Le16 command_id) {
  for (std::uint64_t end = end_; end != first_; --end) {
    const Pdu& pdu = pdus_[(end - 1) % kMaxPdus];
    if (pdu.command_id.get() != command_id.get()) continue;
    first_ = end;
    freed_bytes_ = pdu.end_bytes;
    return;
  }
}

}  // namespace farblock::target::nvmf::tcp
