// The cache of a peer's regions: each key is asked for once, and dropped when the peer revokes it.
#pragma once

#include <memory>
#include <unordered_map>

#include "fabric/core/wire.h"
#include "fabric/provider.h"

namespace farblock::fabric::detail {

struct CachedKey {
  enum class State : std::uint8_t {
    kAsked,
    kGranted,
    kDenied,     ///< The owner never made it.
    kWithdrawn,  ///< Before it could be granted.
    kRevoked,    ///< Afterwards, so the owner waits to hear that we have dropped it.
  };

  RemoteRegion::Key key;
  State state = State::kAsked;
  // As the owner says, whatever a descriptor claimed.
  Access access = Access::kLocal;
  std::uint64_t size_bytes = 0;
  std::unique_ptr<Import> direct;  ///< Null: the owner carries the operations out.
  std::uint32_t users = 0;
  std::uint32_t borrows = 0;

  [[nodiscard]] Errc check(std::uint64_t offset_bytes, std::uint64_t length_bytes,
                           Access wanted) const {
    if (state != State::kGranted || !allows(access, wanted)) return Errc::kAccessDenied;
    return within(offset_bytes, length_bytes, size_bytes) ? Errc::kOk : Errc::kOutOfRange;
  }
};

inline constexpr std::size_t kMaxKeysForOffers = 4096;

class Keys {
 public:
  explicit Keys(Connection& connection) : connection_(connection) {}

  /// The key's entry, which lasts until release(). Asks the owner if need be.
  CachedKey& acquire(const RemoteRegion::Key& key) {
    CachedKey& entry = last_used(key) != nullptr ? *last_ : find_or_ask(key);
    ++entry.users;
    return entry;
  }

  /// Null unless `key` is the one that was looked up last.
  [[nodiscard]] CachedKey* last_used(const RemoteRegion::Key& key) const {
    return last_ != nullptr && last_->key == key ? last_ : nullptr;
  }

  void release(CachedKey& entry) {
    if (--entry.users == 0 && entry.state > CachedKey::State::kGranted) drop(entry);
  }

  /// Whether to acquire a key that the peer chose. Its offers must not fill our memory.
  [[nodiscard]] bool has_room_for(std::uint64_t id) {
    return entries_.size() < kMaxKeysForOffers || find(id) != nullptr;
  }

  std::byte* borrow(const RemoteRegion::Key& key, std::uint64_t offset_bytes,
                    std::size_t size_bytes, Access access);
  Errc give_back(const RemoteRegion::Key& key);
  [[nodiscard]] bool lent() const { return borrows_ != 0; }

  /// Asks for the keys that were wanted before the connection was made.
  void start();
  /// False if the frame is malformed.
  bool on_frame(const wire::Prefix& prefix, Bytes fields, Bytes payload);

 private:
  CachedKey* find(std::uint64_t id);
  CachedKey& find_or_ask(const RemoteRegion::Key& key);
  void ask(const CachedKey& entry);
  bool on_grant(const wire::Prefix& prefix, Bytes fields, Bytes key);
  void drop(CachedKey& entry);

  Connection& connection_;
  std::unordered_map<std::uint64_t, CachedKey> entries_;
  CachedKey* last_ = nullptr;
  /// Stands for a key whose id is cached with another secret.
  CachedKey forged_{.state = CachedKey::State::kDenied};
  std::size_t borrows_ = 0;
  bool started_ = false;
};

}  // namespace farblock::fabric::detail
