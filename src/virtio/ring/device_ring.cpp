#include "virtio/ring/device_ring.h"

#include <algorithm>
#include <atomic>

#include "os/memory/cache.h"

namespace farblock::virtio {
namespace {

constexpr std::uint16_t kMaxPrefetchedChains = 64;

}  // namespace

DeviceRing::DeviceRing(RingSetup setup, os::Signaller& signaller)
    : ring_(setup.ring),
      journal_(setup.journal),
      signaller_(signaller),
      next_available_(setup.next_available),
      used_(ring_.used_index().load()),
      in_use_(ring_.size) {
  batch_.reserve(ring_.size);
  if (journal_.interrupted()) {
    // The front end could not ask how far the ring had got: all that was taken is used or marked.
    recovered_ = journal_.recover(ring_);
    std::reverse(recovered_.begin(), recovered_.end());
    for (const std::uint16_t head : recovered_) in_use_[head] = 1;
    unfinished_ = recovered_.size();
    next_available_ = used_ + unfinished_;
  } else {
    // cloud-hypervisor gives the available index, and counts on the journal for all before it.
    const std::uint16_t skipped = next_available_ - used_;
    const std::uint16_t offered = ring_.available_index().load() - used_;
    if (journal_.records() && skipped <= offered && offered <= ring_.size) next_available_ = used_;
    journal_.open(ring_);
  }
  available_ = next_available_;
  update(std::move(setup.resources));
}

void DeviceRing::update(RingResources resources) {
  const bool new_call = resources.call != resources_.call;
  resources_ = std::move(resources);
  awaits_memory_ = false;
  if (resources_.log && !logged_chain_) logged_chain_ = std::make_unique<Chain>();
  // The last notification may have gone to the old descriptor, or died with our predecessor.
  if (new_call) signal(resources_.call);
}

std::optional<std::uint16_t> DeviceRing::take(Chain& chain) {
  if (!recovered_.empty()) {
    const std::uint16_t head = recovered_.back();
    recovered_.pop_back();
    chain.load(ring_, head, resources_.memory);
    return head;
  }
  const auto head = next_head();
  if (!head) return std::nullopt;
  chain.load(ring_, *head, resources_.memory);
  if (damaged()) return std::nullopt;
  if (resources_.await_memory && chain.lacks_memory()) {
    awaits_memory_ = true;
    return std::nullopt;
  }
  in_use_[*head] = 1;
  journal_.taken(*head);
  ++next_available_;
  ++unfinished_;
  return head;
}

std::optional<std::uint16_t> DeviceRing::next_head() {
  if (!taking_ || awaits_memory_) return std::nullopt;
  if (armed_) want_kicks(false);
  if (next_available_ == available_) {
    available_ = ring_.available_index().load();
    if (next_available_ == available_) return std::nullopt;
    if (static_cast<std::uint16_t>(available_ - next_available_) > ring_.size) {
      return mark_broken("the available index moved by more than the ring's size");
    }
    prefetch_chains();
  }
  const std::uint16_t head = ring_.available_head(next_available_).load();
  if (head >= ring_.size)
    return mark_broken("a chain's head is past the end of the descriptor table");
  if (in_use_[head] != 0) return mark_broken("a chain was offered again while it was in use");
  return head;
}

// The driver has just written these chains on another core. Following one takes several cache
// misses in a row, and here those of different chains overlap. What is read is only a hint.
void DeviceRing::prefetch_chains() const {
  const auto count = std::min<std::uint16_t>(available_ - next_available_, kMaxPrefetchedChains);
  for (std::uint16_t ahead = 1; ahead < count; ++ahead) {
    const std::size_t head =
        ring_.available_head(next_available_ + ahead).load() & (ring_.size - 1);
    Bytes entry(ring_.table + sizeof(Descriptor) * head, sizeof(Descriptor));
    const std::uint64_t address = farblock::take<Descriptor>(entry)->address;
    const GuestRegion* region = resources_.memory.find(address);
    if (region == nullptr) continue;
    // It is a header or an indirect table, which for one segment has three descriptors.
    const Bytes start = region->bytes.subspan(address - region->guest_address);
    os::prefetch_line(start.data());
    os::prefetch_line(&start[std::min(start.size(), 3 * sizeof(Descriptor)) - 1]);
  }
}

std::nullopt_t DeviceRing::mark_broken(const char* why) {
  if (damaged()) return std::nullopt;  // It is not the driver's fault.
  fault_ = why;
  taking_ = false;
  signal(resources_.error);
  return std::nullopt;
}

void DeviceRing::complete(std::uint16_t head, std::uint32_t written_bytes) {
  const std::uint16_t position = used_ + batch_.size();
  ring_.set_used_element(position, {head, written_bytes});
  batch_.push_back(head);
  if (!resources_.log) return;
  log_chain(head);
  log_used(ring_.used_offset(position), sizeof(UsedElement));
}

void DeviceRing::publish_batch() {
  const std::uint16_t before = used_;
  used_ += batch_.size();
  ring_.used_index().store(used_);
  for (const std::uint16_t head : batch_) {
    journal_.published(head);
    in_use_[head] = 0;
  }
  journal_.set_used_index(used_);
  unfinished_ -= batch_.size();
  batch_.clear();
  log_used(0, 4);

  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (resources_.event_index ? needs_event(ring_.used_event().load(), before, used_)
                             : (ring_.driver_flags().load() & Ring::kNoNotify) == 0) {
    signal(resources_.call);
  }
}

bool DeviceRing::arm() {
  if (!recovered_.empty()) return false;
  if (!taking_ || awaits_memory_) return true;
  want_kicks(true);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  return ring_.available_index().load() == next_available_;
}

void DeviceRing::want_kicks(bool wanted) {
  armed_ = wanted;
  if (resources_.event_index) {
    ring_.available_event().store(wanted ? next_available_ : next_available_ - 1);
    log_used(Ring::used_bytes(ring_.size) - 2, 2);
  } else {
    ring_.device_flags().store(wanted ? 0 : Ring::kNoNotify);
    log_used(0, 2);
  }
}

std::uint16_t DeviceRing::close() {
  want_kicks(true);
  if (unfinished_ == 0) journal_.close();
  return next_available_;
}

// The chain is followed again, because the log may have begun after it was taken.
void DeviceRing::log_chain(std::uint16_t head) {
  logged_chain_->load(ring_, head, resources_.memory);
  for (block::ScatterList written = logged_chain_->writable(); !written.empty();) {
    const block::ScatterEntry piece = written.take_piece();
    resources_.log->mark(piece.guest_address, piece.size_bytes);
  }
}

void DeviceRing::log_used(std::size_t offset_bytes, std::size_t size_bytes) const {
  if (!resources_.log || !resources_.used_log_address) return;
  resources_.log->mark(*resources_.used_log_address + offset_bytes, size_bytes);
}

void DeviceRing::signal(const std::shared_ptr<const os::Fd>& eventfd) {
  if (eventfd) signaller_.signal(eventfd->get());
}

}  // namespace farblock::virtio
