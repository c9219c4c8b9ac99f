// Hashes a guest's rings. Every release must give the same, since guests migrate between them.
#include "bridge/vhost/guest_history.h"

#include <initializer_list>

#include "bridge/names.h"

namespace farblock::bridge {
namespace {

// Never 0.
std::uint64_t hash_of_words(std::initializer_list<std::uint64_t> words) {
  std::string bytes;
  for (const Le64 word : words) bytes += text_of(bytes_of(word));
  return stable_hash(bytes) | 1;
}

}  // namespace

void GuestHistory::keep_in(Kept& kept, bool fresh) {
  kept_ = &kept;
  if (fresh) rings_.clear();
}

void GuestHistory::note_start(std::uint32_t index, const virtio::Ring& ring,
                              std::uint64_t guest_address, bool foreign) {
  rings_[index] = {guest_address, ring.size, ring.used_index().load()};
  if (foreign) kept_->arrived_at = position();
}

void GuestHistory::note_stop(std::uint32_t index, std::uint16_t position) {
  rings_[index].position = position;
}

void GuestHistory::note_reading(const std::optional<block::WriteMark>& since) {
  if (since && kept_->read_since.identity == 0) {
    kept_->read_since = *since;
  }
}

void GuestHistory::note_no_reads() { kept_->read_since = {}; }

void GuestHistory::note_claim() {
  kept_->arrived_at = 0;
  kept_->read_since = {};
}

std::uint64_t GuestHistory::guest() const {
  if (rings_.empty()) return 0;
  const ProviderAddress& first = rings_.begin()->second;
  return hash_of_words({first.guest_address, first.size});
}

// A ring that has served nothing counts as none, so it does not matter whether it has started yet.
std::uint64_t GuestHistory::position() const {
  std::uint64_t hash = 0;
  for (const auto& [index, place] : rings_) {
    if (place.position != 0)
      hash = hash_of_words({hash, index, place.guest_address, place.position});
  }
  return hash == 0 ? guest() : hash;
}

initiator::AttachOptions GuestHistory::attach_options(
    initiator::AttachOptions::Access access) const {
  initiator::AttachOptions options{.access = access,
                                   .guest = guest(),
                                   .position = position(),
                                   .started_at = has_migrated() ? kept_->arrived_at : position()};
  if (kept_->read_since.identity == 0) return options;
  options.read_since = kept_->read_since;
  // A guest that has read here, and has run nowhere else, is not the target's paused writer. A
  // clone may have paused at its position, and the target would then not look at the mark.
  if (!has_migrated()) options.started_at = 0;
  return options;
}

}  // namespace farblock::bridge
