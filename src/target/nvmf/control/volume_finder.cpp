#include "target/nvmf/control/volume_finder.h"

#include "export/on_demand/on_demand.h"
#include "os/error.h"

namespace farblock::target::nvmf {
namespace {

// Discovery goes on with what is known, and a notice follows if the look-up changes that.
constexpr Duration kLookUpForDiscovery = std::chrono::seconds(1);
constexpr Duration kLookUpForConnect = std::chrono::seconds(4);

}  // namespace

VolumeFinder::Outcome VolumeFinder::advance(const Host& host) {
  if (evicted_) return fail(Errc::kRefused, "its volume or the target is going away");
  if (waiting_) return std::nullopt;
  const bool may_look_up = context_.volumes.on_demand().has_source() && !has_looked_up_;
  const auto look_up = [&](Duration timeout) {
    has_looked_up_ = true;
    return ask(host.peer(), exports::LookUpRequest{timeout});
  };
  if (host.wants_discovery()) return may_look_up ? look_up(kLookUpForDiscovery) : Outcome(nullptr);

  const Subsystems& subsystems = context_.subsystems;
  const std::string& nqn = host.names.subsystem_nqn;
  const Result<std::string> name = subsystems.find(host);
  if (!name) {
    // Another target or program may have added it to the pool.
    if (may_look_up && nvme::identity_in(nqn)) return look_up(kLookUpForConnect);
    return fail(error_.value_or(name.error()));
  }
  if (context_.volumes.offers().find(*name)) {
    if (std::exchange(queried_, *name) != *name) {
      exports::Peer peer = host.peer();
      if (context_.admission.is_listed(host, *name)) peer.writer_of = *name;
      return ask(std::move(peer), exports::QueryRequest{*name});
    }
    if (error_) return fail(Errc::kRefused, "{}", error_->message);
  }
  if (const exports::ExportedVolume* volume = subsystems.volume_of(nqn)) return volume;
  return fail(Errc::kRefused, "volume {} is not open yet", *name);
}

VolumeFinder::Outcome VolumeFinder::ask(exports::Peer peer, exports::ControlRequest request) {
  waiting_ = true;
  context_.sessions.connect(id_, std::move(peer), *this);
  context_.sessions.submit(id_, std::move(request));
  return std::nullopt;
}

void VolumeFinder::end() { context_.sessions.disconnect(id_, "it has no volume"); }

void VolumeFinder::on_reply(ConnectionId /*id*/, const Result<exports::ControlReply>& reply) {
  waiting_ = false;
  error_ = reply ? std::nullopt : std::optional(reply.error());
  context_.due.add(id_);
}

void VolumeFinder::on_evicted(ConnectionId /*id*/) {
  evicted_ = true;
  context_.due.add(id_);
}

}  // namespace farblock::target::nvmf
