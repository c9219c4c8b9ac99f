#include "net/tls/psk_handshake.h"

#include <openssl/err.h>

#include <array>

#include "os/error.h"

namespace farblock::net {
namespace {

// Several times what a handshake takes, with a post-quantum key share too.
constexpr std::size_t kMaxHandshakeBytes = 8 * kKiB;

// Empties OpenSSL's error queue.
std::string take_openssl_reason() {
  const char* reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();
  return reason != nullptr ? reason : "no reason given";
}

}  // namespace

// What openssl.cnf may have loosened is set here again.
SSL_CTX* PskHandshake::new_context(const char* ciphers) {
  SSL_CTX* context = SSL_CTX_new(TLS_method());
  if (context == nullptr || SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) != 1 ||
      SSL_CTX_set_max_proto_version(context, TLS1_3_VERSION) != 1 ||
      SSL_CTX_set_ciphersuites(context, ciphers) != 1) {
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

SSL_SESSION* PskHandshake::new_session(SSL* ssl, Bytes psk) {
  constexpr std::array<unsigned char, 2> kAes128GcmSha256{0x13, 0x01};  // Only its hash binds.
  const SSL_CIPHER* cipher = SSL_CIPHER_find(ssl, kAes128GcmSha256.data());
  SSL_SESSION* session = SSL_SESSION_new();
  if (session != nullptr && cipher != nullptr &&
      SSL_SESSION_set1_master_key(session, reinterpret_cast<const unsigned char*>(psk.data()),
                                  psk.size()) == 1 &&
      SSL_SESSION_set_cipher(session, cipher) == 1 &&
      SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION) == 1) {
    return session;
  }
  SSL_SESSION_free(session);
  return nullptr;
}

Result<bool> PskHandshake::check_first_message(Bytes bytes) {
  if (bytes.size() < SSL3_RT_HEADER_LENGTH + SSL3_HM_HEADER_LENGTH) return false;
  const auto number_at = [&](std::size_t at) {
    return std::to_integer<std::size_t>(bytes[at]) << 8 |
           std::to_integer<std::size_t>(bytes[at + 1]);
  };
  // OpenSSL sets aside as much memory as the first message claims to need.
  if (number_at(3) < SSL3_HM_HEADER_LENGTH || bytes[6] != std::byte{0} ||
      number_at(7) > kMaxHandshakeBytes) {
    return fail(Errc::kProtocol, "the peer's first TLS message is malformed or too long");
  }
  return true;
}

Result<> PskHandshake::start(TlsBio& buffers, SslPtr& ssl) {
  SSL_CTX* shared = context();
  ssl.reset(shared != nullptr ? SSL_new(shared) : nullptr);
  BIO* bio = ssl ? buffers.create_bio() : nullptr;
  if (bio == nullptr) {
    return fail(Errc::kUnsupported, "OpenSSL cannot start TLS 1.3: {}; check its configuration",
                take_openssl_reason());
  }
  SSL_set_bio(ssl.get(), bio, bio);
  set_up(ssl.get());
  return {};
}

Result<bool> PskHandshake::advance(TlsBio& bio, SslPtr& ssl) {
  if (received_bytes_ == kMaxHandshakeBytes) {
    return fail(Errc::kProtocol, "the peer's TLS handshake is too long");
  }
  bio.flush();
  received_bytes_ += bio.fetch(kMaxHandshakeBytes - received_bytes_);
  if (!speaks_tls_ && !bio.in.empty()) FARBLOCK_TRY(assign(speaks_tls_, check_first_bytes(bio)));
  if (speaks_tls_ || (speaks_first() && !ssl && bio.in.empty())) {
    if (!ssl) FARBLOCK_TRY(start(bio, ssl));
    ERR_clear_error();
    bio.wants_input = false;
    const bool ended = SSL_do_handshake(ssl.get()) == 1;
    bio.flush();
    if (ended && SSL_session_reused(ssl.get()) == 1 && accept_peer(ssl.get())) return true;
    if (ended || !bio.wants_input) {
      const std::optional<Error> explained = explain_failure();
      const std::string reason = take_openssl_reason();
      if (explained) return fail(*explained);
      return fail(Errc::kProtocol, "the TLS handshake failed: {}", reason);
    }
  }
  if (bio.receive_error != 0 || bio.send_error != 0) {
    return fail(stream_error(bio.receive_error != 0 ? bio.receive_error : bio.send_error));
  }
  return false;
}

}  // namespace farblock::net
