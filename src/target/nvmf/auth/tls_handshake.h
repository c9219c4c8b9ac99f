// The controller's side of NVMe/TCP's TLS 1.3 handshake, with which a host proves a key.
#pragma once

#include <functional>
#include <memory>

#include "net/tls/tls.h"
#include "target/nvmf/control.h"

namespace farblock::target::nvmf {

/// It accepts the keys that `keys` holds when the host's first message comes, and calls
/// `on_secured` just before advance() returns true. It bounds the bytes that a host can send, and
/// the caller must bound the time. Its errors speak of the host as "it".
std::unique_ptr<net::TlsHandshake> make_tls_handshake(const KeyRing& keys,
                                                      std::function<void(TlsPeer)> on_secured);

}  // namespace farblock::target::nvmf
