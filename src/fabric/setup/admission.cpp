// Who gets as far as a greeting: the proof of a key, and the end of those that do not.
#include "fabric/core/connection.h"

namespace farblock::fabric::detail {

void Connection::introduce() {
  if (authenticator_ && !link_->authenticates()) {
    outbox.send({wire::Type::kProof}, bytes_of(authenticator_->challenge()));
  } else {
    greet(wire::Type::kHello);
  }
}

bool Connection::on_proof(Bytes message) {
  if (state_ == State::kRequested) return false;
  const ProofOutcome outcome = PskAuthenticator::on_message(authenticator_.get(), message);
  follow(outcome);
  if (outcome.error || !authenticator_->authenticated()) return true;
  if (const Result<> opened = link_->on_authenticated(); !opened) {
    fail(opened.error().code, opened.error().message);
  } else if (state_ == State::kConnecting) {
    greet(wire::Type::kHello);
  }
  return true;
}

void Connection::follow(const ProofOutcome& outcome) {
  if (outcome.answer) outbox.send({wire::Type::kProof}, bytes_of(*outcome.answer));
  if (!outcome.error) return;
  if (outcome.answer) return linger(*outcome.error);
  fail(outcome.error->code, outcome.error->message);
}

bool Connection::admits_peer() {
  const bool proven = authenticator_ && authenticator_->authenticated();
  if (state_ == State::kConnecting) {
    if (!authenticator_ || proven) return true;
    follow({.error = error_at_client(Mismatch::kKeyUnwanted)});
    return false;
  }
  // By the keys of this moment, which may have been replaced since the peer came.
  const KeyRing& ring = listener_->options.keys;
  if (!farblock::detail::KeyInternals::present(ring)) return true;
  std::optional<std::string> name = proven ? ring.name_of(authenticator_->key()) : std::nullopt;
  if (!name) {
    follow(refusal_for(proven ? Mismatch::kWrongKey : Mismatch::kKeyNeeded));
    return false;
  }
  key_name_ = std::move(*name);
  return true;
}

void Connection::evict(const std::string& why) {
  if (ticket_ == 0) return;  // It has got in meanwhile.
  refuse({Errc::kNoResources, why});
  end(Errc::kNoResources);
}

void Connection::leave_lobby() {
  if (ticket_ != 0) listener_->lobby.leave(std::exchange(ticket_, 0));
}

void Connection::report_turned_away() {
  if (ticket_ == 0 || !listener_->options.on_turned_away) return;
  const std::lock_guard lock(listener_->mutex);
  if (!listener_->closed) worker_.call_user([&] { listener_->options.on_turned_away(status_); });
}

}  // namespace farblock::fabric::detail
