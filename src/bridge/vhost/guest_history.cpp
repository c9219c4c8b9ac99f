// Hashes a guest's rings. The hashes must never change, since guests migrate between releases.
#include "bridge/vhost/guest_history.h"

#include <initializer_list>

#include "bridge/names.h"

namespace farblock::bridge::vhost {
namespace {

// Never returns 0.
std::uint64_t hash_of_words(std::initializer_list<std::uint64_t> words) {
  std::string bytes;
  for (const Le64 word : words) bytes += text_of(bytes_of(word));
  return stable_hash(bytes) | 1;
}

}  // namespace

void GuestHistory::store_in(PersistentState& state, bool fresh) {
  state_ = &state;
  if (fresh) rings_.clear();
}

void GuestHistory::note_start(std::uint32_t index, const virtio::Ring& ring,
                              std::uint64_t guest_address, bool foreign) {
  rings_[index] = {guest_address, ring.size, ring.used_index().load()};
  if (foreign) state_->arrived_at = position();
}

void GuestHistory::note_reading(const std::optional<block::WriteMark>& since) {
  if (since && state_->read_since.identity == 0) state_->read_since = *since;
}

std::uint64_t GuestHistory::guest() const {
  if (rings_.empty()) return 0;
  const RingPosition& first = rings_.begin()->second;
  return hash_of_words({first.guest_address, first.size});
}

// A ring that has served nothing counts as none, so it does not matter whether it has started yet.
std::uint64_t GuestHistory::position() const {
  std::uint64_t hash = 0;
  for (const auto& [index, ring] : rings_) {
    if (ring.position != 0) hash = hash_of_words({hash, index, ring.guest_address, ring.position});
  }
  return hash == 0 ? guest() : hash;
}

initiator::AttachOptions GuestHistory::attach_options(
    initiator::AttachOptions::Access access) const {
  initiator::AttachOptions options{.access = access,
                                   .guest = guest(),
                                   .position = position(),
                                   .started_at = has_migrated() ? state_->arrived_at : position()};
  if (state_->read_since.identity == 0) return options;
  options.read_since = state_->read_since;
  // A guest that has read here, and has run nowhere else, is not the target's paused writer. A
  // clone may have paused at its position, and the target would then not look at the mark.
  if (!has_migrated()) options.started_at = 0;
  return options;
}

}  // namespace farblock::bridge::vhost
