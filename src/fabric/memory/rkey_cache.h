// Caches a peer's remote keys. Each is requested once, and dropped when the peer revokes it.
#pragma once

#include <memory>
#include <unordered_map>

#include "fabric/core/control_frame_queue.h"

namespace farblock::fabric::detail {

struct CachedRkey {
  enum class State : std::uint8_t {
    kAsked,
    kGranted,
    kDenied,     ///< The owner never issued it.
    kWithdrawn,  ///< Withdrawn before it was granted.
    kRevoked,    ///< Withdrawn after it was granted. The owner waits for kDropped.
  };

  RemoteRegion::Key region;
  State state = State::kAsked;
  // These two come from the owner, whatever a descriptor claimed.
  Access access = Access::kLocal;
  std::uint64_t size_bytes = 0;
  std::unique_ptr<Import> direct;  ///< If null, operations go to the owner as frames.
  std::uint32_t users = 0;
  std::uint32_t borrows = 0;

  [[nodiscard]] Errc check(std::uint64_t offset_bytes, std::uint64_t length_bytes,
                           Access wanted) const {
    if (state != State::kGranted || !allows(access, wanted)) return Errc::kAccessDenied;
    return within(offset_bytes, length_bytes, size_bytes) ? Errc::kOk : Errc::kOutOfRange;
  }
};

inline constexpr std::size_t kMaxRkeysForOffers = 4096;

class RkeyCache {
 public:
  RkeyCache(ConnectionState& connection, ControlFrameQueue& control_frames)
      : connection_(connection), control_frames_(control_frames) {}

  /// Returns the entry, which lasts until release(). Asks the owner if it is not cached.
  CachedRkey& acquire(const RemoteRegion::Key& rkey) {
    CachedRkey& entry = last_used(rkey) != nullptr ? *last_ : find_or_ask(rkey);
    ++entry.users;
    return entry;
  }

  /// Null unless `rkey` is the one that was looked up last.
  [[nodiscard]] CachedRkey* last_used(const RemoteRegion::Key& rkey) const {
    return last_ != nullptr && last_->region == rkey ? last_ : nullptr;
  }

  /// Null unless `rkey` is cached. It asks nobody.
  [[nodiscard]] CachedRkey* cached(const RemoteRegion::Key& rkey) {
    if (last_used(rkey) == nullptr) find(rkey.id);
    return last_used(rkey);
  }

  void release(CachedRkey& entry) {
    if (--entry.users == 0 && entry.state > CachedRkey::State::kGranted) drop(entry);
  }

  /// Whether to acquire an rkey from the peer's offer. Offers must not be able to fill our memory.
  [[nodiscard]] bool has_room_for(std::uint64_t id) {
    return entries_.size() < kMaxRkeysForOffers || find(id) != nullptr;
  }

  std::byte* borrow(const RemoteRegion::Key& rkey, std::uint64_t offset_bytes,
                    std::size_t size_bytes, Access access);
  Errc give_back(const RemoteRegion::Key& rkey);
  [[nodiscard]] bool has_borrows() const { return borrows_ != 0; }

  /// Requests the rkeys that were acquired before the connection was open.
  void start();
  /// Returns false if the frame is malformed.
  bool on_frame(const wire::Prefix& prefix, Bytes fields, Bytes payload);

 private:
  CachedRkey* find(std::uint64_t id);
  CachedRkey& find_or_ask(const RemoteRegion::Key& rkey);
  void ask(const CachedRkey& entry);
  bool on_grant(const wire::Prefix& prefix, Bytes fields, Bytes rkey);
  void drop(CachedRkey& entry);

  ConnectionState& connection_;
  ControlFrameQueue& control_frames_;
  std::unordered_map<std::uint64_t, CachedRkey> entries_;
  CachedRkey* last_ = nullptr;
  /// Stands for an rkey whose id is cached with another secret.
  CachedRkey forged_{.state = CachedRkey::State::kDenied};
  std::size_t borrows_ = 0;
  bool started_ = false;
};

}  // namespace farblock::fabric::detail
