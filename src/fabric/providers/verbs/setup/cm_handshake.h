// The exchange through the RDMA connection manager that connects a link's queue pair.
//
// A peer that is not yet authenticated must reach no memory, even with an rkey that it has guessed.
// If the device obeys a queue pair's access flags, those keep the peer out. On any other device,
// authentication runs on an *isolated* queue pair, whose protection domain holds no region. The
// listener's accept carries a Cookie, which becomes valid with the authentication. The client then
// makes a second connection with it, and the link continues there. If the peer does not support
// cookies, the link stays isolated, and the core moves all data in frames.
#pragma once

#include "fabric/providers/verbs/link_resources.h"
#include "fabric/providers/verbs/setup/negotiated_params.h"

namespace farblock::fabric::verbs {

/// One object serves all of a link's connections. Thread: its worker's. No call blocks.
class CmHandshake {
 public:
  /// Borrows its arguments. It creates `resources` as soon as the device is known.
  CmHandshake(CmId& id, LinkResources& resources, const DomainOptions& options, LinkEvents& events)
      : id_(id), resources_(resources), options_(options), events_(events) {}

  Result<> connect(const os::IpAddress& peer, const std::optional<os::IpAddress>& source);
  Result<> accept(const Hello& theirs);
  /// Returns whether the event established the connection. One that ends it gives an error.
  Result<bool> on_event(const CmEvent& event, bool connecting);
  void mark_authenticated() { authenticated_ = true; }

  [[nodiscard]] const NegotiatedParams& params() const { return params_; }
  /// Returns the number that a second connection must present, or 0 if none is to follow.
  [[nodiscard]] std::uint64_t request_cookie() const { return cookie_.request; }
  [[nodiscard]] bool is_last_connection() const { return authenticated_ || cookie_.request == 0; }

 private:
  Result<> send_request();
  Result<> connect_pair();
  Result<> handle_reply(const CmEvent& event);
  Result<> negotiate_with(const Hello& theirs);
  [[nodiscard]] Hello offer() const;
  [[nodiscard]] bool needs_authentication() const {
    return events_.authenticator() != nullptr && !authenticated_;
  }

  CmId& id_;
  LinkResources& resources_;
  const DomainOptions& options_;
  LinkEvents& events_;
  NegotiatedParams params_;
  Cookie cookie_;
  bool authenticated_ = false;
};

}  // namespace farblock::fabric::verbs
