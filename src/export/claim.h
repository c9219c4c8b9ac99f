// Who may write to a volume.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "os/clock.h"

namespace farblock::exports {

/// No key's name contains this, so no initiator can choose a name that passes for another key's.
inline constexpr std::string_view kKeyMark = "(key ";

/// Identifies the owner of a session or a claim by the names of its initiator and its key.
inline std::string holder_of(const std::string& key_name, const std::string& initiator) {
  return key_name.empty() ? initiator : initiator + ' ' + std::string(kKeyMark) + key_name + ')';
}

/// The right to write to one volume. The caller detects a lost holder, and calls lose().
class Claim {
 public:
  /// How long a lost holder, or that of a previous process, has to reconnect. Others wait.
  static constexpr Duration kKeptFor = std::chrono::seconds(1);
  /// How long others are refused after a start, if a stateless client had the claim. Linux's NVMe
  /// host tries to reconnect only every 10 s.
  static constexpr Duration kKeptForStateless = std::chrono::seconds(20);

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
  /// The holder's session; 0 if it has none.
  [[nodiscard]] std::uint64_t session() const { return session_; }
  [[nodiscard]] bool claimed() const { return claimed_; }
  /// The last holder; empty if none is known.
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
