#include "fabric/auth/psk_authenticator.h"

#include "os/error.h"

namespace farblock::fabric {
namespace {

using farblock::detail::KeyInternals;

ProofMessage fresh_challenge() {
  return {.step = ProofMessage::Step::kChallenge, .digest = farblock::detail::random_digest()};
}

}  // namespace

Error error_at_listener(Mismatch mismatch) {
  switch (mismatch) {
    case Mismatch::kKeyNeeded: return {Errc::kAccessDenied, "the client has no key"};
    case Mismatch::kKeyUnwanted:
      return {Errc::kAccessDenied, "the client wants a key proved, and this server has none"};
    case Mismatch::kWrongKey: break;
  }
  return {Errc::kAccessDenied, "the client's key is not one of this server's"};
}

Error error_at_client(Mismatch mismatch) {
  switch (mismatch) {
    case Mismatch::kKeyNeeded:
      return {Errc::kAccessDenied, "the server needs a key; give one with --key-file"};
    case Mismatch::kKeyUnwanted:
      return {Errc::kAccessDenied,
              "the server has no key, so it cannot prove itself; give it this key, or connect "
              "without one"};
    case Mismatch::kWrongKey: break;
  }
  return {Errc::kAccessDenied,
          "the server does not accept this key; check that both sides have the same key file"};
}

ProofOutcome refusal_for(Mismatch mismatch) {
  return {ProofMessage{.step = ProofMessage::Step::kRefusal, .mismatch = mismatch},
          error_at_listener(mismatch)};
}

void PskAuthenticator::mark_authenticated(const Key& proven) {
  key_ = proven;
  stage_ = Stage::kPassed;
}

ProofMessage PskAuthenticator::challenge() {
  clients_challenge_ = fresh_challenge();
  return clients_challenge_;
}

ProofOutcome PskAuthenticator::on_message(PskAuthenticator* authenticator, Bytes message) {
  using Step = ProofMessage::Step;
  const auto theirs = farblock::take<ProofMessage>(message);
  const Step step = theirs && theirs->magic == ProofMessage::kMagic ? theirs->step : Step{};
  ProofOutcome outcome{
      .error =
          Error{Errc::kProtocol, "the peer's message about its key is malformed or out of place"}};
  if (step == Step::kRefusal) {
    if (authenticator == nullptr || authenticator->is_client())
      outcome.error = error_at_client(theirs->mismatch);
  } else if (authenticator == nullptr) {
    if (step == Step::kChallenge) outcome = refusal_for(Mismatch::kKeyUnwanted);
  } else if (step == Step::kChallenge && authenticator->stage_ == Stage::kAwaitsChallenge) {
    outcome = authenticator->take_challenge(*theirs);
  } else if (step == Step::kProof && authenticator->stage_ == Stage::kAwaitsProof) {
    outcome = authenticator->take_proof(*theirs);
  }
  if (authenticator != nullptr && outcome.error)
    authenticator->stage_ = Stage::kFailed;  // There is no second try.
  return outcome;
}

ProofOutcome PskAuthenticator::take_challenge(const ProofMessage& theirs) {
  constexpr std::uint16_t kOurs = ProofMessage::kVersion;
  if (is_client() ? theirs.version != kOurs : theirs.version < kOurs) {
    return {.error = make_error(Errc::kProtocol,
                                "key proof versions {} and {} do not match; upgrade the older side",
                                theirs.version.get(), kOurs)};
  }
  stage_ = Stage::kAwaitsProof;
  if (is_client()) {
    listeners_challenge_ = theirs;
    return {proof(*key_, true)};
  }
  clients_challenge_ = theirs;
  listeners_challenge_ = fresh_challenge();
  return {listeners_challenge_};
}

ProofOutcome PskAuthenticator::take_proof(const ProofMessage& theirs) {
  const auto proves = [&](const Key& key) {
    return farblock::detail::same_bytes(theirs.digest, proof(key, !is_client()).digest);
  };
  if (is_client()) {
    if (!proves(*key_)) {
      return {.error =
                  Error{Errc::kAccessDenied,
                        "the server failed to prove that it holds the key; check the address"}};
    }
    stage_ = Stage::kPassed;
    return {};
  }
  const farblock::detail::KeySet keys = accepted_keys();
  for (const NamedKey& named : *keys) {
    if (proves(named.key)) mark_authenticated(named.key);
  }
  if (!authenticated()) return refusal_for(Mismatch::kWrongKey);
  return {proof(*key_, false)};
}

ProofMessage PskAuthenticator::proof(const Key& key, bool by_client) const {
  std::string transcript = fmt::format("{} {} ", by_client ? "client" : "listener", scheme_);
  transcript += text_of(bytes_of(clients_challenge_));
  transcript += text_of(bytes_of(listeners_challenge_));
  return {.step = ProofMessage::Step::kProof,
          .digest = keyed_digest(KeyInternals::state(key).proof, bytes_of_text(transcript))};
}

}  // namespace farblock::fabric
