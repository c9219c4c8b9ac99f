// Mutual authentication with a pre-shared key, by challenge and response. It does no I/O.
//
//   client                                      listener
//   kChallenge: 32 random bytes            ->
//                                          <-   kChallenge: 32 random bytes
//   kProof: HMAC("client", transcript)     ->   tries each of its keys
//                                          <-   kProof: HMAC("listener", transcript)
//
// The transcript is the provider's scheme and both challenges. The listener answers last, so an
// unauthenticated peer gets nothing that depends on a key. On tcp, TLS replaces this exchange.
#pragma once

#include <optional>
#include <string>

#include "fabric/auth/secret.h"

namespace farblock::fabric {

enum class Mismatch : std::uint8_t { kKeyNeeded = 1, kKeyUnwanted = 2, kWrongKey = 3 };

Error error_at_listener(Mismatch mismatch);
Error error_at_client(Mismatch mismatch);

struct ProofMessage {
  enum class Step : std::uint8_t { kChallenge = 1, kProof = 2, kRefusal = 3 };
  static constexpr std::uint32_t kMagic = 0x796b6266;  // "fbky"
  static constexpr std::uint16_t kVersion = 1;

  Le32 magic = kMagic;
  Le16 version = kVersion;  ///< A newer client offers its highest, and uses the answer's.
  Step step{};
  Mismatch mismatch{};  ///< Only in a kRefusal.
  farblock::detail::Digest digest{};
};
static_assert(sizeof(ProofMessage) == 40 && WireStruct<ProofMessage>);

/// The caller sends `answer`, if any, and then ends the connection if there is an `error`.
struct ProofOutcome {
  std::optional<ProofMessage> answer;
  std::optional<Error> error;
};

ProofOutcome refusal_for(Mismatch mismatch);

/// Authenticates the peer of one link. It exists only at an end that has a key.
class PskAuthenticator {
 public:
  PskAuthenticator(std::string_view scheme, const Key& own) : scheme_(scheme), key_(own) {}
  PskAuthenticator(std::string_view scheme, const KeyRing& admitted)
      : scheme_(scheme), ring_(admitted) {}

  void reset() { stage_ = Stage::kAwaitsChallenge; }
  /// A client's first message.
  ProofMessage challenge();
  /// Handles a message from the peer, unchecked. `authenticator` is null at an end with no key.
  static ProofOutcome on_message(PskAuthenticator* authenticator, Bytes message);

  [[nodiscard]] bool is_client() const { return !ring_; }
  [[nodiscard]] bool authenticated() const { return stage_ == Stage::kPassed; }
  /// On a client, its own key. On a listener, the key that the peer has proved.
  [[nodiscard]] const Key& key() const { return *key_; }

  // These two are for a link that authenticates in its own way, as TLS does.
  /// The keys that the listener accepts now.
  [[nodiscard]] auto accepted_keys() const {
    return farblock::detail::KeyInternals::present(*ring_);
  }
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
