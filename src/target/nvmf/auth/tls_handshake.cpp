#include "target/nvmf/auth/tls_handshake.h"

#include "fabric/auth/secret.h"
#include "net/tls/psk_handshake.h"
#include "os/error.h"
#include "target/nvmf/auth/tls_psk.h"

namespace farblock::target::nvmf {
namespace {

class HostTlsHandshake final : public net::PskHandshake {
 public:
  HostTlsHandshake(const KeyRing& keys, std::function<void(TlsPeer)> on_secured)
      : keys_(keys), on_secured_(std::move(on_secured)) {}

  // Linux does the records in the kernel, and its NVMe host drops the connection at a key update.
  [[nodiscard]] bool allows_key_updates() const override { return false; }

 private:
  static HostTlsHandshake& of(SSL* ssl) {
    return *static_cast<HostTlsHandshake*>(SSL_get_app_data(ssl));
  }

  // OpenSSL calls these three in this order.

  static void keep_hello(int sending, int /*version*/, int type, const void* message,
                         std::size_t size_bytes, SSL* ssl, void* /*argument*/) {
    if (sending == 0 && type == SSL3_RT_HANDSHAKE && !of(ssl).match_) {
      of(ssl).hello_.assign(static_cast<const char*>(message), size_bytes);
    }
  }

  static int check_hello(SSL* ssl, int* alert, void* /*argument*/) {
    HostTlsHandshake& self = of(ssl);
    // A host that is asked for another key share sends a second hello, with the same identity.
    if (self.match_) return SSL_CLIENT_HELLO_SUCCESS;
    const unsigned char* extension = nullptr;
    std::size_t size_bytes = 0;
    SSL_client_hello_get0_ext(ssl, TLSEXT_TYPE_psk, &extension, &size_bytes);
    const auto offer = PskOffer::parse(bytes_of_text(self.hello_),
                                       std::as_bytes(std::span(extension, size_bytes)));
    const auto chosen = self.choose_key(offer);
    if (chosen) return SSL_CLIENT_HELLO_SUCCESS;
    self.refusal_ = chosen.error();
    // The second tells a farblock client that the port is wrong, and not its key.
    *alert = offer ? SSL_AD_HANDSHAKE_FAILURE : SSL_AD_UNKNOWN_PSK_IDENTITY;
    return SSL_CLIENT_HELLO_ERROR;
  }

  static int give_psk(SSL* ssl, const unsigned char* identity, std::size_t identity_bytes,
                      SSL_SESSION** session) {
    const HostTlsHandshake& self = of(ssl);
    const std::string_view text(reinterpret_cast<const char*>(identity), identity_bytes);
    *session =
        self.match_ && text == self.identity_.text ? new_session(ssl, self.match_->psk) : nullptr;
    return 1;
  }

  Result<> choose_key(const std::optional<PskOffer>& offer) {
    if (!offer) {
      return fail(Errc::kAccessDenied,
                  "it offers no TLS key of the kind NVMeTLSkey-1:01; an NVMe host gets one from "
                  "`farblock nvme-secrets`, and a farblock client needs a tcp:// listener");
    }
    const farblock::detail::KeySet keys = farblock::detail::KeyInternals::present(keys_);
    if (!keys) {
      return fail(Errc::kAccessDenied,
                  "it wants TLS, but the target has no key; connect without --tls, or give the "
                  "target --key-file");
    }
    identity_ = offer->identity;
    match_ = find_psk(*offer, *keys);
    if (match_) return {};
    return fail(Errc::kAccessDenied,
                "the TLS key of host {} belongs to none of the target's keys, or to another host "
                "NQN; get the right one with `farblock nvme-secrets`",
                printable(identity_.host_nqn));
  }

  SSL_CTX* context() override {
    // Never freed: workers on other threads may outlive main().
    static SSL_CTX* const shared = [] {
      SSL_CTX* made = new_context("TLS_AES_128_GCM_SHA256");
      if (made != nullptr) SSL_CTX_set_client_hello_cb(made, check_hello, nullptr);
      return made;
    }();
    return shared;
  }

  void set_up(SSL* ssl) override {
    SSL_set_app_data(ssl, this);
    SSL_set_msg_callback(ssl, keep_hello);
    SSL_set_psk_find_session_callback(ssl, give_psk);
    SSL_set_accept_state(ssl);
  }

  Result<bool> check_first_bytes(net::TlsBio& bio) override {
    return check_first_message(bio.in.bytes());
  }

  bool accept_peer(SSL* ssl) override {
    if (!match_) return false;
    SSL_set_msg_callback(ssl, nullptr);  // It would be called for every record.
    on_secured_({match_->key, identity_.host_nqn, identity_.subsystem_nqn});
    match_.reset();
    hello_ = std::string();
    return true;
  }

  [[nodiscard]] std::optional<Error> explain_failure() const override { return refusal_; }

  const KeyRing keys_;
  std::function<void(TlsPeer)> on_secured_;
  std::string hello_;  // The host's first message.
  PskIdentity identity_;
  std::optional<PskMatch> match_;
  std::optional<Error> refusal_;
};

}  // namespace

std::unique_ptr<net::TlsHandshake> make_tls_handshake(const KeyRing& keys,
                                                      std::function<void(TlsPeer)> on_secured) {
  return std::make_unique<HostTlsHandshake>(keys, std::move(on_secured));
}

}  // namespace farblock::target::nvmf
