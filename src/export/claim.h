// Who may write to a volume.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "os/clock.h"

namespace farblock::exports {

/// No key's name holds this, so no initiator can name itself into another key's place.
inline constexpr std::string_view kKeyMark = "(key ";

/// Who a session is, and who holds a claim: an initiator's name counts only with its key's.
inline std::string holder_of(const std::string& key_name, const std::string& initiator) {
  return key_name.empty() ? initiator : initiator + ' ' + std::string(kKeyMark) + key_name + ')';
}

/// A plain state machine. That the holder is still there is known from its session, which the
/// caller ends after a silence.
class Claim {
 public:
  /// How long the claim of a holder that was lost, or that a previous process knew, is kept for it
  /// to reconnect. Others wait this out; they are not refused.
  static constexpr Duration kKeptFor = std::chrono::seconds(1);

  struct Request {
    const std::string& name;
    std::uint64_t generation;  ///< 0 asks for a new one.
    bool force;
  };

  enum class Decision : std::uint8_t {
    kGranted,
    kWait,        ///< Ask again at kept_until().
    kHeld,        ///< By holder().
    kSuperseded,  ///< Another writer has had the volume since that generation.
    kUnrecorded,  ///< The record of that generation is lost, so another writer may have had it.
  };

  Claim(std::uint64_t generation, bool claimed, TimePoint now, std::string holder = {})
      : generation_(generation),
        claimed_(claimed),
        holder_(std::move(holder)),
        kept_until_(now + kKeptFor) {}

  [[nodiscard]] Decision evaluate(const Request& request, TimePoint now) const {
    const bool another = request.name != holder_ && !is_holder_with_a_key(request.name);
    if (request.generation > generation_) return Decision::kUnrecorded;
    if (request.generation != 0) {
      const bool current = request.generation == generation_ && (!another || holder_.empty());
      return current ? Decision::kGranted : Decision::kSuperseded;
    }
    if (!claimed_ || !another || request.force) return Decision::kGranted;
    if (session_ != 0) return Decision::kHeld;
    return now < kept_until_ ? Decision::kWait : Decision::kGranted;
  }

  void grant(const Request& request, std::uint64_t session) {
    generation_ = request.generation != 0 ? request.generation : generation_ + 1;
    claimed_ = true;
    holder_ = request.name;
    session_ = session;
  }

  /// Both do nothing unless `session` holds the claim.
  void release(std::uint64_t session) {
    if (session != session_) return;
    session_ = 0;
    claimed_ = false;
  }
  void lose(std::uint64_t session, TimePoint now) {
    if (session != session_) return;
    session_ = 0;
    kept_until_ = now + kKeptFor;
  }

  [[nodiscard]] std::uint64_t generation() const { return generation_; }
  /// The holder's; 0 if it has none.
  [[nodiscard]] std::uint64_t session() const { return session_; }
  [[nodiscard]] bool claimed() const { return claimed_; }
  /// The last one; empty if none is known.
  [[nodiscard]] const std::string& holder() const { return holder_; }
  [[nodiscard]] TimePoint kept_until() const { return kept_until_; }

 private:
  // A claim from before the target had keys goes on under the key that its holder is given.
  [[nodiscard]] bool is_holder_with_a_key(const std::string& name) const {
    return !holder_.empty() && holder_.find(kKeyMark) == std::string::npos &&
           name.starts_with(holder_) && name.rfind(kKeyMark) == holder_.size() + 1 &&
           name[holder_.size()] == ' ';
  }

  std::uint64_t generation_;
  bool claimed_;
  std::string holder_;
  std::uint64_t session_ = 0;
  TimePoint kept_until_;
};

}  // namespace farblock::exports
