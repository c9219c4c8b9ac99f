#include "target/nvmf/control/host_queue.h"

#include "os/error.h"

namespace farblock::target::nvmf {

HostQueue::Next HostQueue::on_command(const nvme::Command& command, Bytes data) {
  if (stage_ == Stage::kClosed) return Next::kNothing;
  const bool is_connect = nvme::Connect::is(command);
  if (is_connect && stage_ == Stage::kNew) return on_connect(command, data);
  if (ChapExchange::handles(command)) {
    const bool may_prove = stage_ == Stage::kProving || stage_ == Stage::kOpen;
    if (may_prove && context_.admission.has_keys()) return on_authentication(command, data);
    // Linux repeats such a command after a status that allows it, and acts on the last status.
    if (stage_ == Stage::kRefused) {
      answer(command, held_reply_.status);
      return Next::kNothing;
    }
  }
  if (stage_ == Stage::kOpen && !is_connect) {
    if (is_admin()) return Next::kExecute;
    answer(command, nvme::error(NVME_SC_INVALID_OPCODE));
  } else if (stage_ == Stage::kProving && !is_connect) {
    answer(command, nvme::error(NVME_SC_AUTH_REQUIRED, NVME_SCT_CMD_SPECIFIC));
  } else {
    answer(command, nvme::error(NVME_SC_CMD_SEQ_ERROR));
  }
  return Next::kNothing;
}

HostQueue::Next HostQueue::on_connect(const nvme::Command& command, Bytes data) {
  auto parsed = nvme::parse_connect(command, data);
  if (!parsed) {
    report({Errc::kProtocol, parsed.error().why});
    context_.effects.complete(id_, command, parsed.error().reply);
    return Next::kNothing;
  }
  host_.names = std::move(*parsed);
  connect_ = nvme::Connect(command);
  held_command_ = command;
  stage_ = Stage::kWaiting;

  Result<> admitted = take_tls_key();
  if (admitted) admitted = context_.admission.check(host_, context_.subsystems.port_of(host_));
  if (!admitted) {
    refuse({nvme::error(NVME_SC_CONNECT_INVALID_HOST, NVME_SCT_CMD_SPECIFIC), 0, {}},
           admitted.error());
    return Next::kNothing;
  }
  if (host_.key) context_.effects.count_under_key(id_, host_.key->name);
  if (is_admin()) {
    const auto taken = context_.controller_ids.take(id_, context_.randomness.random_id());
    if (!taken) {
      refuse(busy_reply(), make_error(Errc::kNoResources,
                                      "a target has at most {} controllers; use another target",
                                      ControllerIds::kMost));
      return Next::kNothing;
    }
    host_.names.controller_id = *taken;
    owns_controller_id_ = true;
  }
  held_reply_.result = controller_id();
  if (!context_.subsystems.asks_for_key(host_)) return Next::kDecide;
  stage_ = Stage::kProving;
  held_reply_.result |= ChapExchange::kRequired;
  context_.effects.complete(id_, command, held_reply_);
  return Next::kNothing;
}

Result<> HostQueue::take_tls_key() {
  if (!tls_) return {};
  if (tls_->host_nqn != host_.names.host_nqn || tls_->subsystem_nqn != host_.names.subsystem_nqn) {
    return fail(Errc::kAccessDenied,
                "its TLS key is that of host {} for subsystem {}, but it asks for {}; give it the "
                "key for these names",
                printable(tls_->host_nqn), printable(tls_->subsystem_nqn),
                printable(host_.names.subsystem_nqn));
  }
  host_.key = tls_->key;
  host_.uses_tls = true;
  return {};
}

HostQueue::Next HostQueue::on_authentication(const nvme::Command& command, Bytes data) {
  has_begun_proof_ = true;
  if (!exchange_) exchange_.emplace(host_.names.host_nqn, host_.names.subsystem_nqn);
  ChapExchange::Step step = exchange_->on_command(command, data, context_.admission.access().keys);
  if (step.proved && stage_ == Stage::kProving) {
    host_.key = std::move(step.proved);
    context_.effects.count_under_key(id_, host_.key->name);
    held_command_ = command;
    held_reply_ = std::move(step.reply);
    stage_ = Stage::kWaiting;
    return Next::kDecide;
  }
  // A host moves to a rotated key in this way. One that came in by TLS, or by being listed, stays
  // as what it was let in as.
  if (step.proved && !host_.uses_tls && step.proved->name == host_.key_name()) {
    host_.key = std::move(step.proved);
  }
  context_.effects.complete(id_, command, std::move(step.reply));
  if (step.failure) drop(*step.failure);
  return Next::kNothing;
}

void HostQueue::accept() {
  if (stage_ != Stage::kWaiting) return;
  stage_ = Stage::kOpen;
  context_.effects.complete(id_, held_command_, std::exchange(held_reply_, {}));
}

void HostQueue::accept(IoGrant grant) {
  session_ = grant.queue.session;
  context_.effects.start_io(id_, std::move(grant));
  accept();
}

void HostQueue::refuse(const nvme::Reply& reply, const Error& why) {
  if (stage_ != Stage::kWaiting) return;
  stage_ = Stage::kRefused;
  held_reply_ = reply;
  report(why);
  context_.effects.complete(id_, held_command_, reply);
  context_.pending.add(id_, host_.link.port_id);
}

void HostQueue::drop(const Error& why) {
  if (stage_ != Stage::kRefused && stage_ != Stage::kClosed) report(why);
  close();
}

void HostQueue::close() {
  if (std::exchange(stage_, Stage::kClosed) == Stage::kClosed) return;
  context_.pending.remove(id_);
  context_.effects.close(id_);
}

void HostQueue::on_closed() {
  // Linux leaves without a word if it has no secret.
  if (std::exchange(stage_, Stage::kClosed) == Stage::kProving && !has_begun_proof_) {
    report(
        {Errc::kAccessDenied,
         host_.wants_discovery()
             ? "it was asked for a key, and left; `nvme discover` can prove one only with the TLS "
               "key from `farblock nvme-secrets`, and `farblock list` shows the NQNs too"
             : "it was asked for a key, and left; give it the secrets from `farblock "
               "nvme-secrets`, or if it has them, a kernel with CONFIG_NVME_HOST_AUTH"});
  }
  context_.pending.remove(id_);
  if (owns_controller_id_) context_.controller_ids.give_back(controller_id());
  if (session_ != 0) context_.sessions.on_queue_closed(session_);
}

void HostQueue::answer(const nvme::Command& command, nvme::Status status) {
  context_.effects.complete(id_, command, {status, 0, {}});
}

void HostQueue::report(const Error& why) {
  context_.effects.count_refusal(why.code);
  const std::string& name = host_.names.host_nqn;
  context_.refusals.report(
      host_.peer(), "NVMe connection",
      name.empty() ? why.message : fmt::format("host {}: {}", printable(name), why.message), false);
}

}  // namespace farblock::target::nvmf
