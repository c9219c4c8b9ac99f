#include "target/native/control_handler.h"

#include <cstring>

#include "os/error.h"
#include "protocol/native/extents.h"
#include "protocol/native/history.h"
#include "protocol/native/io.h"
#include "protocol/native/pool.h"
#include "protocol/native/view.h"

namespace farblock::target::native {
namespace {

using protocol::Control;
using protocol::Step;

bool is_for_pool_steps(Step step) { return step == Step::kList || protocol::is_pool_command(step); }

bool may_follow(Step step, Step expected) {
  return step == expected || is_for_pool_steps(step) ||
         (step == Step::kQuery && expected == Step::kAttach) ||
         (step == Step::kResize && expected != Step::kQuery);
}

Result<exports::ControlRequest> decode_attach(const Control& request) {
  using protocol::Attach;
  const auto attach = request.body_as<Attach>();
  if (!attach) return fail(Errc::kProtocol, "the attach is malformed");
  if (!protocol::is_initiator_name(request.text)) {
    return fail(Errc::kInvalidArgument,
                "an initiator's name has 1 to {} bytes, and no control character",
                protocol::kMaxNameBytes);
  }
  if ((attach->flags & ~(Attach::kWrite | Attach::kForce | Attach::kAgain | Attach::kSnapshot)) !=
      0) {
    return fail(Errc::kUnsupported, "the attach has flags that this target does not know");
  }
  const auto has = [&](std::uint32_t flag) { return (attach->flags & flag) != 0; };
  exports::AttachRequest decoded{request.text,        attach->instance,    attach->generation,
                                 has(Attach::kWrite), has(Attach::kForce), has(Attach::kAgain)};
  decoded.snapshot = has(Attach::kSnapshot);
  if (decoded.snapshot && decoded.write) {
    return fail(Errc::kInvalidArgument, "a snapshot cannot be written; open it for reading only");
  }
  if (const auto conditions = request.appended_to<Attach, protocol::AttachConditions>()) {
    decoded.conditions = exports::AttachConditions{
        conditions->note, conditions->started_at, conditions->read_since,
        (conditions->flags & protocol::AttachConditions::kMigrated) != 0,
        std::string(conditions->host.data(),
                    strnlen(conditions->host.data(), conditions->host.size()))};
  }
  return exports::ControlRequest(std::move(decoded));
}

// For the steps that may have to wait.
Result<exports::ControlRequest> decode_step(const Control& request) {
  if (request.step == Step::kAttach) return decode_attach(request);
  if (request.step == Step::kDrain) return exports::ControlRequest(exports::DrainRequest{});
  if (request.step == Step::kResize) {
    const auto resize = request.body_as<protocol::Resize>();
    if (!resize) return fail(Errc::kProtocol, "the resize is malformed");
    return exports::ControlRequest(exports::ResizeRequest{resize->size_bytes});
  }
  const auto detach = request.body_as<protocol::Detach>();
  if (!detach) return exports::ControlRequest(exports::DetachRequest{});
  const bool keep_claim = (detach->flags & protocol::Detach::kKeepClaim) != 0;
  return exports::ControlRequest(exports::DetachRequest{detach->note, keep_claim});
}

Control encode_volume(const exports::VolumeView& view) {
  volume::Info info = view.volume->volume->info();
  info.size_bytes = view.size_bytes;
  info.read_only = view.read_only;
  Control message{.text = view.volume->name};
  message.set_body(descriptor_of(info));
  return message;
}

}  // namespace

void ControlHandler::set_keys(std::vector<NamedKey> keys) {
  access_.keys = std::move(keys);
  for (auto next = states_.begin(); next != states_.end();) {
    const auto& [id, state] = *next++;  // An eviction erases it.
    check_key(id, state);
  }
}

std::set<exports::ConnectionId> ControlHandler::users_of(const Key& key) const {
  std::set<exports::ConnectionId> users;
  for (const auto& [id, state] : states_) {
    if (state.key == key) users.insert(id);
  }
  return users;
}

void ControlHandler::check_key(exports::ConnectionId id, const ControlState& state) {
  if (access_.admits(state.key, state.peer.key_name)) return;
  sessions_.evict(id, "its key is no longer valid");
}

void ControlHandler::on_connected(exports::ConnectionId id, const exports::Peer& peer,
                                  const std::optional<Key>& key) {
  sessions_.connect(id, peer, *this);
  check_key(id, states_[id] = {peer, key});  // The keys may have changed since its handshake.
}

void ControlHandler::on_disconnected(exports::ConnectionId id, std::string cause) {
  states_.erase(id);
  sessions_.disconnect(id, std::move(cause));
}

void ControlHandler::on_evicted(exports::ConnectionId id) {
  states_.erase(id);
  effects_.hang_up(id);
}

void ControlHandler::on_queue_request(exports::ConnectionId id, std::uint64_t session,
                                      const std::optional<Key>& key) {
  const auto connection = sessions_.connection_of(session);
  const auto owner = connection ? states_.find(*connection) : states_.end();
  // Another key is not told that it has guessed right: it is answered as for session 0.
  const bool is_own = owner != states_.end() && owner->second.key == key;
  effects_.admit(id, sessions_.open_queue(is_own ? session : 0, protocol::kMaxQueues));
}

void ControlHandler::on_request(exports::ConnectionId id, const Control& request) {
  const auto found = states_.find(id);
  if (found == states_.end()) return;
  const Result<> started = start(id, found->second, request);
  if (!started) refuse(id, request, started.error());
}

Result<> ControlHandler::start(exports::ConnectionId id, ControlState& state,
                               const Control& request) {
  if (request.step == Step::kExtents) return start_extents(id, state, request);
  if (request.step == Step::kMark) {
    if (state.mark) return fail(Errc::kProtocol, "a mark is still in progress");
    state.mark = request;
    const auto flags = request.body_as<protocol::MarkRequest>().value_or(protocol::MarkRequest{});
    sessions_.request_mark(id, (flags.flags & protocol::MarkRequest::kLasting) != 0);
  } else if (state.pending) {
    return fail(Errc::kProtocol, "received {} while {} is still in progress",
                protocol::name_of(request.step), protocol::name_of(state.pending->step));
  } else if (!may_follow(request.step, state.expected)) {
    const bool known = request.step >= Step::kQuery && request.step <= Step::kResize;
    return fail(known ? Errc::kProtocol : Errc::kUnsupported, "received {}, but expected {}",
                protocol::name_of(request.step), protocol::name_of(state.expected));
  } else if (request.step == Step::kQuery) {
    if (request.text.size() > protocol::kMaxNameBytes) {
      return fail(Errc::kInvalidArgument, "a volume's name has at most {} bytes, not {}",
                  protocol::kMaxNameBytes, request.text.size());
    }
    state.pending = request;
    sessions_.submit(id, exports::QueryRequest{request.text});
  } else if (is_for_pool_steps(request.step)) {
    state.pending = request;
    sessions_.set_busy(id, true);
    pool_steps_.start(id, request);
  } else {
    auto decoded = decode_step(request);
    FARBLOCK_TRY(decoded);
    state.pending = request;
    sessions_.submit(id, std::move(*decoded));
  }
  return {};
}

Result<> ControlHandler::start_extents(exports::ConnectionId id, ControlState& state,
                                       const Control& request) {
  const auto asked = request.body_as<protocol::ExtentsRequest>();
  if (!asked) return fail(Errc::kProtocol, "the request for extents is malformed");
  if (state.awaits_extents) return fail(Errc::kProtocol, "extents are still being sought");
  const auto done = [this, id, request](const Result<block::ExtentMap>& map) {
    states_.at(id).awaits_extents = false;
    map ? answer(id, request, protocol::encode_extents(*map)) : refuse(id, request, map.error());
  };
  FARBLOCK_TRY(
      sessions_.request_extents(id, {{asked->offset_bytes, asked->length_bytes},
                                     std::min(asked->max_extents.get(), protocol::kMaxExtents),
                                     done}));
  state.awaits_extents = true;
  return {};
}

const exports::Peer* ControlHandler::peer_of(exports::ConnectionId id) const {
  const auto found = states_.find(id);
  return found == states_.end() ? nullptr : &found->second.peer;
}

void ControlHandler::notify(exports::ConnectionId id, Control notice) {
  effects_.reply(id, std::move(notice));
}

void ControlHandler::finish(exports::ConnectionId id, Result<Control> reply) {
  const Control request = *std::exchange(states_.at(id).pending, std::nullopt);
  sessions_.set_busy(id, false);
  reply ? answer(id, request, std::move(*reply)) : refuse(id, request, reply.error());
}

void ControlHandler::on_reply(exports::ConnectionId id,
                              const Result<exports::ControlReply>& reply) {
  ControlState& state = states_.at(id);
  const Control request = *std::exchange(state.pending, std::nullopt);
  if (!reply) return refuse(id, request, reply.error());
  Control message;
  if (const auto* view = std::get_if<exports::VolumeView>(&*reply)) {
    message = encode_volume(*view);
    if (request.step == Step::kQuery) state.expected = Step::kAttach;
  } else if (const auto* attached = std::get_if<exports::Attached>(&*reply)) {
    message.set_body(protocol::Attached{attached->session, attached->generation,
                                        attached->epoch.boot, attached->epoch.failed_syncs});
    message.append_to_body(protocol::InheritedState{attached->record, attached->inherited});
    if (const auto& moment = attached->moment) {
      message.append_to_body(protocol::ViewState{moment->id, moment->size_bytes,
                                                 moment->is_live ? protocol::ViewState::kLive : 0});
    }
    state.expected = Step::kDrain;
  } else {
    state.expected = request.step == Step::kDrain ? Step::kDetach : Step::kQuery;
  }
  answer(id, request, std::move(message));
}

void ControlHandler::on_mark(exports::ConnectionId id, const Result<block::WriteMark>& mark) {
  const Control request = *std::exchange(states_.at(id).mark, std::nullopt);
  if (!mark) return refuse(id, request, mark.error());
  Control message;
  message.set_body(*mark);
  answer(id, request, std::move(message));
}

void ControlHandler::on_grown(exports::ConnectionId id, const exports::VolumeView& volume) {
  answer(id, {.step = Step::kGrown}, encode_volume(volume));
}

void ControlHandler::answer(exports::ConnectionId id, const Control& request, Control reply) {
  reply.step = request.step;
  reply.sequence = request.sequence;
  effects_.reply(id, std::move(reply));
}

void ControlHandler::refuse(exports::ConnectionId id, const Control& request, const Error& cause) {
  effects_.count_refusal(cause.code);
  // Only the operator is told that the volume exists.
  const bool hidden = request.step == Step::kQuery && cause.code == Errc::kNotFound &&
                      volumes_.contains(request.text);
  // The source of a migration finds out in this way that its guest has left.
  const auto conditions = request.appended_to<protocol::Attach, protocol::AttachConditions>();
  const bool has_moved_on =
      cause.code == Errc::kFenced && conditions && conditions->note.position != 0;
  // Its destination asks until all rings have started, and itself reports a refusal that lasts.
  const bool asks_again = conditions &&
                          (conditions->flags & protocol::AttachConditions::kMigrated) != 0 &&
                          (cause.code == Errc::kBusy || cause.code == Errc::kDataLost);
  refusals_.report(
      states_.at(id).peer, protocol::name_of(request.step),
      hidden ? fmt::format("volume {} does not list that key", request.text) : cause.message,
      has_moved_on || asks_again);
  answer(id, request, {.status = cause.code, .text = cause.message});
}

}  // namespace farblock::target::native
