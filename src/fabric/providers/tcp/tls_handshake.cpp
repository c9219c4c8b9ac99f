// The TLS handshake: OpenSSL's settings, finding the key, and saying why it failed.
//
// The PSK's identity is 64 random hexadecimal digits, and 64 more of their HMAC. So it names nobody
// and differs each time, and the listener finds the key by trying its own.
#include <openssl/err.h>
#include <openssl/ssl.h>

#include "fabric/providers/tcp/tls.h"
#include "fabric/providers/tcp/wire.h"
#include "os/error.h"

namespace farblock::fabric::tcp {

using farblock::detail::Digest;
using farblock::detail::KeyInternals;

namespace {

// Several times what a handshake takes, with a post-quantum key share too.
constexpr std::size_t kMaxHandshakeBytes = 8 * kKiB;
// A record's header, and that of its first message.
constexpr std::size_t kOpeningBytes = SSL3_RT_HEADER_LENGTH + SSL3_HM_HEADER_LENGTH;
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

std::string digits_of(const Digest& digest) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (const std::byte byte : digest) {
    text += kDigits[std::to_integer<unsigned>(byte) / 16];
    text += kDigits[std::to_integer<unsigned>(byte) % 16];
  }
  return text;
}

std::string identity_of(const Key& key, std::string_view nonce) {
  return std::string(nonce) +
         digits_of(keyed_digest(KeyInternals::state(key).identity, bytes_of_text(nonce)));
}

}  // namespace

struct TlsCallbacks {
  static int offer_key(SSL* ssl, const EVP_MD* /*hash*/, const unsigned char** identity,
                       std::size_t* identity_bytes, SSL_SESSION** session) {
    const Tls& tls = *static_cast<Tls*>(SSL_get_app_data(ssl));
    *identity = reinterpret_cast<const unsigned char*>(tls.identity_.data());
    *identity_bytes = tls.identity_.size();
    *session = session_with(ssl, *tls.chosen_);
    return *session != nullptr ? 1 : 0;
  }

  // With no session the handshake fails, because there is no certificate to fall back on.
  static int find_key(SSL* ssl, const unsigned char* identity, std::size_t identity_bytes,
                      SSL_SESSION** session) {
    Tls& tls = *static_cast<Tls*>(SSL_get_app_data(ssl));
    const Bytes offered(reinterpret_cast<const std::byte*>(identity), identity_bytes);
    *session = nullptr;
    tls.chosen_.reset();
    if (++tls.identities_tried_ > kMaxIdentities) return 0;
    if (offered.size() != 2 * kNonceDigits) return 1;
    const std::string_view nonce = text_of(offered.first(kNonceDigits));
    const farblock::detail::KeySet keys = tls.authenticator_.accepted_keys();
    for (const NamedKey& named : *keys) {
      if (farblock::detail::same_bytes(offered, bytes_of_text(identity_of(named.key, nonce)))) {
        tls.chosen_ = named.key;
      }
    }
    if (tls.chosen_) *session = session_with(ssl, *tls.chosen_);
    return 1;
  }

  // What openssl.cnf may have loosened is set here again.
  static SSL_CTX* make_context() {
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
};

Result<> Tls::start() {
  // Never freed: workers on other threads may outlive main().
  static SSL_CTX* const context = TlsCallbacks::make_context();
  ssl_.reset(context != nullptr ? SSL_new(context) : nullptr);
  BIO* bio = ssl_ ? make_bio(*this) : nullptr;
  if (bio == nullptr) {
    const std::string reason = openssl_reason();
    ERR_clear_error();
    return fail(Errc::kUnsupported, "OpenSSL cannot start TLS 1.3: {}; check its configuration",
                reason);
  }
  SSL* ssl = ssl_.get();
  SSL_set_bio(ssl, bio, bio);
  SSL_set_app_data(ssl, this);
  if (!authenticator_.is_client()) {
    SSL_set_psk_find_session_callback(ssl, TlsCallbacks::find_key);
    SSL_set_accept_state(ssl);
    return {};
  }
  chosen_ = authenticator_.key();
  identity_ = identity_of(*chosen_, digits_of(farblock::detail::random_digest()));
  SSL_set_psk_use_session_callback(ssl, TlsCallbacks::offer_key);
  SSL_set_verify(ssl, SSL_VERIFY_PEER, nullptr);  // No certificate is trusted.
  SSL_set_connect_state(ssl);
  return {};
}

// Whether enough has come to tell that the peer speaks TLS.
Result<bool> Tls::check_opening() {
  if (in_.empty()) return false;
  const std::string_view text = text_of(in_.bytes());
  if (text.starts_with(kGreeting)) {
    if (authenticator_.is_client()) return fail(error_at_client(Mismatch::kKeyUnwanted));
    iovec line{const_cast<char*>(kKeyNeededLine.data()), kKeyNeededLine.size()};
    send_plain(socket_, {&line, 1});
    return fail(error_at_listener(Mismatch::kKeyNeeded));
  }
  if (kGreeting.starts_with(text)) return false;
  if (text.front() == SSL3_RT_ALERT && authenticator_.is_client()) return true;
  if (text.front() != SSL3_RT_HANDSHAKE) return fail(foreign_greeting(text));
  if (text.size() < kOpeningBytes) return false;
  // OpenSSL sets aside as much memory as the first message claims to need.
  const auto number_at = [&](std::size_t at) -> std::size_t {
    return static_cast<unsigned char>(text[at]) * 256U + static_cast<unsigned char>(text[at + 1]);
  };
  if (number_at(3) < SSL3_HM_HEADER_LENGTH || text[6] != 0 || number_at(7) > kMaxHandshakeBytes) {
    return fail(Errc::kProtocol, "the peer's first TLS message is malformed or too long");
  }
  return true;
}

Error Tls::handshake_error() const {
  const int reason = ERR_GET_REASON(ERR_peek_error());
  if (authenticator_.is_client()) {
    if (reason == SSL_R_SSLV3_ALERT_HANDSHAKE_FAILURE) return error_at_client(Mismatch::kWrongKey);
    if (reason == SSL_R_CERTIFICATE_VERIFY_FAILED) {
      return {
          Errc::kAccessDenied,
          "the server showed a certificate in place of the key; check the address and the port"};
    }
  } else if (!chosen_ && identities_tried_ != 0) {
    return error_at_listener(Mismatch::kWrongKey);
  }
  return make_error(Errc::kProtocol, "the TLS handshake failed: {}", openssl_reason());
}

Result<bool> Tls::shake_hands() {
  if (handshake_bytes_ == kMaxHandshakeBytes) {
    return fail(Errc::kProtocol, "the peer's TLS handshake is too long");
  }
  flush();
  handshake_bytes_ += fetch(kMaxHandshakeBytes - handshake_bytes_);
  const bool first = authenticator_.is_client() && !ssl_;
  if (!opened_) {
    const Result<bool> opening = check_opening();
    FARBLOCK_TRY(opening);
    opened_ = *opening;
  }
  // Bytes that check_opening() has not judged yet are kept from OpenSSL.
  if (opened_ || (first && in_.empty())) {
    if (!ssl_) FARBLOCK_TRY(start());
    ERR_clear_error();
    starved_ = false;
    const bool ended = SSL_do_handshake(ssl_.get()) == 1;
    flush();
    if (ended && chosen_ && SSL_session_reused(ssl_.get()) == 1) {
      authenticator_.mark_authenticated(*chosen_);
      return true;
    }
    if (ended || !starved_) {
      const Error error = handshake_error();
      ERR_clear_error();
      return fail(error);
    }
  }
  if (receive_error_ != 0 || send_error_ != 0)
    return fail(stream_error(receive_error_ != 0 ? receive_error_ : send_error_));
  return false;
}

}  // namespace farblock::fabric::tcp
