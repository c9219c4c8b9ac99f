// The steps of the handshake. The PSK's identity is 64 random hexadecimal digits and 64 of their
// HMAC, so it names nobody and differs each time. The listener finds the key by trying its own.
#include "fabric/providers/tcp/tls_handshake.h"

#include <openssl/err.h>

#include "fabric/providers/tcp/wire.h"
#include "net/stream.h"
#include "os/error.h"
#include "os/text/lists.h"

namespace farblock::fabric::tcp {

using farblock::detail::Digest;
using farblock::detail::KeyInternals;

namespace {

// Each costs an HMAC for every key. A client offers one, and again if it is asked to retry.
constexpr unsigned kMaxIdentities = 2;

Bytes psk_of(const Key& key) { return KeyInternals::state(key).tls.bytes; }

constexpr std::size_t kNonceDigits = 2 * sizeof(Digest);

std::string identity_of(const Key& key, std::string_view nonce) {
  return std::string(nonce) +
         to_hex(keyed_digest(KeyInternals::state(key).identity, bytes_of_text(nonce)));
}

}  // namespace

int TlsHandshake::offer_key(SSL* ssl, const EVP_MD* /*hash*/, const unsigned char** identity,
                            std::size_t* identity_bytes, SSL_SESSION** session) {
  const auto& self = *static_cast<TlsHandshake*>(SSL_get_app_data(ssl));
  *identity = reinterpret_cast<const unsigned char*>(self.identity_.data());
  *identity_bytes = self.identity_.size();
  *session = new_session(ssl, psk_of(*self.key_));
  return *session != nullptr ? 1 : 0;
}

// With no session the handshake fails, because there is no certificate to fall back on.
int TlsHandshake::find_key(SSL* ssl, const unsigned char* identity, std::size_t identity_bytes,
                           SSL_SESSION** session) {
  auto& self = *static_cast<TlsHandshake*>(SSL_get_app_data(ssl));
  const Bytes offered(reinterpret_cast<const std::byte*>(identity), identity_bytes);
  *session = nullptr;
  self.key_.reset();
  if (++self.identities_tried_ > kMaxIdentities) return 0;
  if (offered.size() != 2 * kNonceDigits) return 1;
  const std::string_view nonce = text_of(offered.first(kNonceDigits));
  const farblock::detail::KeySet keys = self.authenticator_.accepted_keys();
  for (const NamedKey& named : *keys) {
    if (farblock::detail::same_bytes(offered, bytes_of_text(identity_of(named.key, nonce)))) {
      self.key_ = named.key;
    }
  }
  if (self.key_) *session = new_session(ssl, psk_of(*self.key_));
  return 1;
}

SSL_CTX* TlsHandshake::context() {
  // Never freed: workers on other threads may outlive main().
  static SSL_CTX* const shared = new_context("TLS_AES_128_GCM_SHA256:TLS_CHACHA20_POLY1305_SHA256");
  return shared;
}

void TlsHandshake::set_up(SSL* ssl) {
  SSL_set_app_data(ssl, this);
  if (!authenticator_.is_client()) {
    SSL_set_psk_find_session_callback(ssl, find_key);
    SSL_set_accept_state(ssl);
    return;
  }
  key_ = authenticator_.key();
  identity_ = identity_of(*key_, to_hex(farblock::detail::random_digest()));
  SSL_set_psk_use_session_callback(ssl, offer_key);
  SSL_set_verify(ssl, SSL_VERIFY_PEER, nullptr);  // No certificate is trusted.
  SSL_set_connect_state(ssl);
}

Result<bool> TlsHandshake::check_first_bytes(net::TlsBio& bio) {
  const std::string_view text = text_of(bio.in.bytes());
  if (text.starts_with(kGreeting)) {
    if (authenticator_.is_client()) return fail(error_at_client(Mismatch::kKeyUnwanted));
    iovec line{const_cast<char*>(kKeyNeededLine.data()), kKeyNeededLine.size()};
    net::send_plain(bio.socket, {&line, 1});
    return fail(error_at_listener(Mismatch::kKeyNeeded));
  }
  if (kGreeting.starts_with(text)) return false;
  if (text.front() == SSL3_RT_ALERT && authenticator_.is_client()) return true;
  if (text.front() != SSL3_RT_HANDSHAKE) return fail(foreign_greeting(text));
  return check_first_message(bio.in.bytes());
}

bool TlsHandshake::accept_peer(SSL* /*ssl*/) {
  if (key_) authenticator_.mark_authenticated(*key_);
  return key_.has_value();
}

std::optional<Error> TlsHandshake::explain_failure() const {
  const int reason = ERR_GET_REASON(ERR_peek_error());
  if (authenticator_.is_client()) {
    if (reason == SSL_R_SSLV3_ALERT_HANDSHAKE_FAILURE) return error_at_client(Mismatch::kWrongKey);
    if (reason == SSL_AD_REASON_OFFSET + SSL_AD_UNKNOWN_PSK_IDENTITY) {
      return Error{Errc::kProtocol,
                   "the port is for another protocol, such as NVMe/TCP; use the address of a "
                   "tcp:// listener"};
    }
    if (reason == SSL_R_CERTIFICATE_VERIFY_FAILED) {
      return Error{
          Errc::kAccessDenied,
          "the server showed a certificate in place of the key; check the address and the port"};
    }
  } else if (!key_ && identities_tried_ != 0) {
    return error_at_listener(Mismatch::kWrongKey);
  }
  return std::nullopt;
}

}  // namespace farblock::fabric::tcp
