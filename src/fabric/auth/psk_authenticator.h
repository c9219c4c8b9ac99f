// One end's side of the proof that both ends hold a key. No I/O here.
//
//   client                                      listener
//   kChallenge: 32 random bytes            ->
//                                          <-   kChallenge: 32 random bytes
//   kProof: HMAC("client", transcript)     ->   tries each of its keys
//                                          <-   kProof: HMAC("listener", transcript)
//
// The transcript is the provider's scheme and both challenges. The listener proves itself last, so
// a stranger gets nothing from it that depends on a key. On tcp, TLS stands in for all of this.
#pragma once

#include <optional>
#include <string>

#include "fabric/auth/secret.h"

namespace farblock::fabric {

enum class Mismatch : std::uint8_t { kKeyNeeded = 1, kKeyUnwanted = 2, kWrongKey = 3 };

/// What a listener logs, and what it has its client report.
Error error_at_listener(Mismatch mismatch);
Error error_at_client(Mismatch mismatch);

struct ProofMessage {
  enum class Step : std::uint8_t { kChallenge = 1, kProof = 2, kRefusal = 3 };
  static constexpr std::uint32_t kMagic = 0x796b6266;  // "fbky"
  static constexpr std::uint16_t kVersion = 1;

  Le32 magic = kMagic;
  Le16 version = kVersion;  ///< A later client offers its highest, and goes by the answer.
  Step step{};
  Mismatch mismatch{};  ///< Of kRefusal.
  farblock::detail::Digest digest{};
};
static_assert(sizeof(ProofMessage) == 40 && WireStruct<ProofMessage>);

/// Send `answer` first. With `error` the connection is over.
struct ProofOutcome {
  std::optional<ProofMessage> answer;
  std::optional<Error> error;
};

/// A listener's way to say no.
ProofOutcome refusal_for(Mismatch mismatch);

/// For one link of an end that has a key.
class PskAuthenticator {
 public:
  PskAuthenticator(std::string_view scheme, const Key& own) : scheme_(scheme), key_(own) {}
  PskAuthenticator(std::string_view scheme, const KeyRing& admitted)
      : scheme_(scheme), ring_(admitted) {}

  /// Of a client, for another link.
  void reset() { stage_ = Stage::kAwaitsChallenge; }
  /// A client's first message.
  ProofMessage challenge();
  /// Takes whatever the peer sent. `authenticator` is null at an end that has no key.
  static ProofOutcome on_message(PskAuthenticator* authenticator, Bytes message);

  [[nodiscard]] bool is_client() const { return !ring_; }
  /// Whether the peer has proved that it holds key().
  [[nodiscard]] bool authenticated() const { return stage_ == Stage::kPassed; }
  /// A client's own, or the one that passed.
  [[nodiscard]] const Key& key() const { return *key_; }

  // For a link that has its own way of proof.
  /// Of a listener: its keys at this moment.
  [[nodiscard]] farblock::detail::KeySet accepted_keys() const;
  void mark_authenticated(const Key& proven);

 private:
  enum class Stage : std::uint8_t { kAwaitsChallenge, kAwaitsProof, kPassed, kFailed };

  ProofOutcome take_challenge(const ProofMessage& theirs);
  ProofOutcome take_proof(const ProofMessage& theirs);
  [[nodiscard]] ProofMessage proof(const Key& key, bool by_client) const;

  std::string scheme_;
  std::optional<Key> key_;
  std::optional<KeyRing> ring_;
  Stage stage_ = Stage::kAwaitsChallenge;
  ProofMessage clients_challenge_;
  ProofMessage listeners_challenge_;
};

}  // namespace farblock::fabric
