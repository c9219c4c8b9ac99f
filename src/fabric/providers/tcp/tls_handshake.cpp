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

// Several times what a handshake takes, with a post-quantum key share too.
constexpr std::size_t kMaxHandshakeBytes = 8 * kKiB;
// A record's header, and that of its first message.
constexpr std::size_t kFirstHeadersBytes = SSL3_RT_HEADER_LENGTH + SSL3_HM_HEADER_LENGTH;
// Each costs an HMAC for every key. A client offers one, and again if it is asked to retry.
constexpr unsigned kMaxIdentities = 2;

std::string openssl_reason() {
  const char* reason = ERR_reason_error_string(ERR_peek_error());
  return reason != nullptr ? reason : "no reason given";
}

SSL_SESSION* session_with(SSL* ssl, const Key& key) {
  constexpr std::array<unsigned char, 2> kAes128GcmSha256{0x13, 0x01};  // Only its hash binds.
  const Digest& secret = KeyInternals::state(key).tls.bytes;
  const SSL_CIPHER* cipher = SSL_CIPHER_find(ssl, kAes128GcmSha256.data());
  SSL_SESSION* session = SSL_SESSION_new();
  if (session != nullptr && cipher != nullptr &&
      SSL_SESSION_set1_master_key(session, reinterpret_cast<const unsigned char*>(secret.data()),
                                  secret.size()) == 1 &&
      SSL_SESSION_set_cipher(session, cipher) == 1 &&
      SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION) == 1) {
    return session;
  }
  SSL_SESSION_free(session);
  return nullptr;
}

constexpr std::size_t kNonceDigits = 2 * sizeof(Digest);

std::string identity_of(const Key& key, std::string_view nonce) {
  return std::string(nonce) +
         to_hex(keyed_digest(KeyInternals::state(key).identity, bytes_of_text(nonce)));
}

// What openssl.cnf may have loosened is set here again.
SSL_CTX* make_context() {
  SSL_CTX* context = SSL_CTX_new(TLS_method());
  if (context == nullptr || SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) != 1 ||
      SSL_CTX_set_max_proto_version(context, TLS1_3_VERSION) != 1 ||
      SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256:TLS_CHACHA20_POLY1305_SHA256") !=
          1) {
    SSL_CTX_free(context);
    return nullptr;
  }
  SSL_CTX_clear_options(context, SSL_OP_ALLOW_NO_DHE_KEX);
  SSL_CTX_set_options(context, SSL_OP_NO_TICKET | SSL_OP_CIPHER_SERVER_PREFERENCE);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_num_tickets(context, 0);
  SSL_CTX_set_block_padding(context, 0);
  SSL_CTX_set_max_cert_list(context, kMaxHandshakeBytes);
  return context;
}

}  // namespace

int TlsHandshake::offer_key(SSL* ssl, const EVP_MD* /*hash*/, const unsigned char** identity,
                            std::size_t* identity_bytes, SSL_SESSION** session) {
  const auto& self = *static_cast<TlsHandshake*>(SSL_get_app_data(ssl));
  *identity = reinterpret_cast<const unsigned char*>(self.identity_.data());
  *identity_bytes = self.identity_.size();
  *session = session_with(ssl, *self.key_);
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
  if (self.key_) *session = session_with(ssl, *self.key_);
  return 1;
}

Result<> TlsHandshake::start(net::TlsBio& buffers, net::SslPtr& created) {
  // Never freed: workers on other threads may outlive main().
  static SSL_CTX* const context = make_context();
  created.reset(context != nullptr ? SSL_new(context) : nullptr);
  BIO* bio = created ? buffers.create_bio() : nullptr;
  if (bio == nullptr) {
    const std::string reason = openssl_reason();
    ERR_clear_error();
    return fail(Errc::kUnsupported, "OpenSSL cannot start TLS 1.3: {}; check its configuration",
                reason);
  }
  SSL* ssl = created.get();
  SSL_set_bio(ssl, bio, bio);
  SSL_set_app_data(ssl, this);
  if (!authenticator_.is_client()) {
    SSL_set_psk_find_session_callback(ssl, find_key);
    SSL_set_accept_state(ssl);
    return {};
  }
  key_ = authenticator_.key();
  identity_ = identity_of(*key_, to_hex(farblock::detail::random_digest()));
  SSL_set_psk_use_session_callback(ssl, offer_key);
  SSL_set_verify(ssl, SSL_VERIFY_PEER, nullptr);  // No certificate is trusted.
  SSL_set_connect_state(ssl);
  return {};
}

// Returns whether enough has come to tell that the peer speaks TLS.
Result<bool> TlsHandshake::check_first_bytes(net::TlsBio& bio) {
  if (bio.in.empty()) return false;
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
  if (text.size() < kFirstHeadersBytes) return false;
  // OpenSSL sets aside as much memory as the first message claims to need.
  const auto number_at = [&](std::size_t at) -> std::size_t {
    return static_cast<unsigned char>(text[at]) * 256U + static_cast<unsigned char>(text[at + 1]);
  };
  if (number_at(3) < SSL3_HM_HEADER_LENGTH || text[6] != 0 || number_at(7) > kMaxHandshakeBytes) {
    return fail(Errc::kProtocol, "the peer's first TLS message is malformed or too long");
  }
  return true;
}

Error TlsHandshake::handshake_error() const {
  const int reason = ERR_GET_REASON(ERR_peek_error());
  if (authenticator_.is_client()) {
    if (reason == SSL_R_SSLV3_ALERT_HANDSHAKE_FAILURE) return error_at_client(Mismatch::kWrongKey);
    if (reason == SSL_R_CERTIFICATE_VERIFY_FAILED) {
      return {
          Errc::kAccessDenied,
          "the server showed a certificate in place of the key; check the address and the port"};
    }
  } else if (!key_ && identities_tried_ != 0) {
    return error_at_listener(Mismatch::kWrongKey);
  }
  return make_error(Errc::kProtocol, "the TLS handshake failed: {}", openssl_reason());
}

Result<bool> TlsHandshake::advance(net::TlsBio& bio, net::SslPtr& ssl) {
  if (handshake_bytes_ == kMaxHandshakeBytes) {
    return fail(Errc::kProtocol, "the peer's TLS handshake is too long");
  }
  bio.flush();
  handshake_bytes_ += bio.fetch(kMaxHandshakeBytes - handshake_bytes_);
  const bool first = authenticator_.is_client() && !ssl;
  if (!speaks_tls_) FARBLOCK_TRY(assign(speaks_tls_, check_first_bytes(bio)));
  // OpenSSL gets no bytes that check_first_bytes() has not accepted yet.
  if (speaks_tls_ || (first && bio.in.empty())) {
    if (!ssl) FARBLOCK_TRY(start(bio, ssl));
    ERR_clear_error();
    bio.wants_input = false;
    const bool ended = SSL_do_handshake(ssl.get()) == 1;
    bio.flush();
    if (ended && key_ && SSL_session_reused(ssl.get()) == 1) {
      authenticator_.mark_authenticated(*key_);
      return true;
    }
    if (ended || !bio.wants_input) {
      const Error error = handshake_error();
      ERR_clear_error();
      return fail(error);
    }
  }
  if (bio.receive_error != 0 || bio.send_error != 0) {
    return fail(net::stream_error(bio.receive_error != 0 ? bio.receive_error : bio.send_error));
  }
  return false;
}

}  // namespace farblock::fabric::tcp
