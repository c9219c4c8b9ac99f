// The initiator's side of the control steps.
#include "initiator/native/control_client.h"

#include <algorithm>

#include "fabric/setup/dialling.h"
#include "os/error.h"

namespace farblock::initiator {
namespace {

using namespace std::chrono_literals;
using protocol::Control;
using protocol::Step;

// A session that ends sooner does not reset the back-off.
constexpr Duration kStableAfter = 1s;

Duration tick_period(Duration io_timeout) {
  return io_timeout == Duration::zero() ? 1s : std::clamp<Duration>(io_timeout / 32, 5ms, 1s);
}

// With another target to go to, requests must have time left to get there.
std::chrono::milliseconds longest_silence(const DiskOptions& options, std::size_t paths) {
  if (paths == 1) return options.control_timeout;
  auto silence = options.control_timeout / 2;
  if (options.io_timeout.count() != 0) silence = std::min(silence, options.io_timeout / 3);
  return std::max(silence, 1ms);
}

}  // namespace

Attachment::Attachment(const SessionConfig& config, fabric::Worker& worker, SessionState& state,
                       FlushTracker& flush_tracker)
    : config_(config),
      worker_(worker),
      state_(state),
      flush_tracker_(flush_tracker),
      paths_(config.addresses, config.session.last_path.address),
      key_(config.disk.key),
      expected_(config.session.last_path),
      wish_{.access = config.session.claim_at_once ? AttachOptions::Access::kWrite
                                                   : AttachOptions::Access::kRead,
            .marks_reads = config.disk.writable && !config.session.claim_at_once},
      force_(config.disk.force) {}

TimePoint Attachment::advance(TimePoint now) {
  if (closed()) return TimePoint::max();
  now_ = now;
  if (now >= next_tick_) {
    state_.tick(now);
    next_tick_ = now + tick_period(config_.disk.io_timeout);
  }
  if (const Standing standing = state_.standing(); standing.ended != Errc::kOk) {
    end(state_.cause());
  } else if (phase_ == Phase::kAttached && standing.session == 0) {
    give_up_attempt(state_.cause());
  }
  if (phase_ == Phase::kAttached && !open_mark_) serve_marks();
  for (;;) {
    if (limit_) deadline_ = after(now, *std::exchange(limit_, std::nullopt));
    if (now < deadline_) return std::min(deadline_, next_tick_);
    on_deadline();
  }
}

void Attachment::enter(Phase phase, Duration limit) {
  phase_ = phase;
  limit_ = limit;
}

void Attachment::on_deadline() {
  if (phase_ == Phase::kPausing) {
    connect();
  } else if (phase_ == Phase::kAttached) {
    pause_ = {};
    enter(Phase::kAttached, Duration::max());
  } else {
    give_up_attempt(make_error(Errc::kTimedOut, "the target did not answer the {} within {:g} s",
                               protocol::name_of(asked_),
                               in_seconds(config_.disk.control_timeout)));
  }
}

void Attachment::reattach(ClaimRequestId intent, AttachOptions wish) {
  intent_ = intent;
  wish_ = std::move(wish);
  if (!wish_.migrated) refused_since_.reset();
  status_.reading_since.reset();
  state_.set_status(status_);
  if (phase_ == Phase::kAttached) {
    leave();
  } else if (phase_ == Phase::kAsking && (asked_ == Step::kAttach || asked_ == Step::kMark)) {
    disconnect();  // Its answer would be to the former intent.
    enter(Phase::kPausing, {});
  } else if (phase_ == Phase::kPausing && refused_since_) {
    enter(Phase::kPausing, {});
  }
}

void Attachment::redirect(const std::vector<DiskAddress>& addresses,
                          const std::optional<Key>& key) {
  paths_ = PathSelector(addresses, address_.to_string());
  key_ = key;
  redirected_ = true;
  if (phase_ == Phase::kPausing) enter(Phase::kPausing, {});
}

void Attachment::close() {
  closing_ = true;
  if (phase_ == Phase::kAttached) {
    leave();
  } else if (phase_ != Phase::kAsking || (asked_ != Step::kDrain && asked_ != Step::kDetach)) {
    end({Errc::kCancelled, "the disk was closed"});
  }
}

void Attachment::connect() {
  protocol::Hello hello;
  hello.role = static_cast<std::uint16_t>(protocol::Role::kControl);
  hello.features = protocol::kFeatureHistory;
  fabric::ConnectOptions options;
  address_ = paths_.current();
  options.key = key_in_use_ = key_;
  redirected_ = false;
  options.timeout = std::chrono::ceil<std::chrono::milliseconds>(
      paths_.connect_timeout(config_.disk.control_timeout));
  options.endpoint.private_data = bytes_of(hello);
  options.endpoint.depth = 8;
  options.endpoint.timeout = config_.disk.control_timeout;
  options.endpoint.keep_alive = longest_silence(config_.disk, paths_.size());
  const auto endpoint = worker_.connect(address_.target, *this, options);
  if (!endpoint) return give_up_attempt(endpoint.error());
  endpoint_ = *endpoint;
  enter(Phase::kConnecting, Duration::max());  // The fabric keeps this deadline.
}

bool Attachment::send(Control request) {
  request.sequence = ++sequence_;
  const std::vector<std::byte>& payload = sending_[sequence_] = request.payload();
  const Errc sent = endpoint_->send_active(
      bytes_of(request.head()), fabric::Slice(payload.data(), payload.size()), {sequence_});
  if (sent == Errc::kOk) return true;
  sending_.erase(sequence_);
  give_up_attempt(
      make_error(sent, "cannot send the {}: {}", protocol::name_of(request.step), describe(sent)));
  return false;
}

void Attachment::ask(Control request) {
  asked_ = request.step;
  enter(Phase::kAsking, config_.disk.control_timeout);
  if (send(std::move(request))) asked_sequence_ = sequence_;
}

// An address with no volume stays on the one that it has found, also when the target has more.
void Attachment::query() {
  volume_ = address_.volume.empty() ? expected_.volume : address_.volume;
  ask({.step = Step::kQuery, .text = volume_});
}

Control Attachment::mark_request() {
  Control request{.step = Step::kMark};
  request.set_body(protocol::MarkRequest{protocol::MarkRequest::kLasting});
  return request;
}

void Attachment::serve_marks() {
  const auto wanted = state_.marks_wanted();
  if (!wanted) return;
  if (!has_history_) return state_.give_mark(*wanted, {});
  if (send(mark_request())) open_mark_ = OpenMark{sequence_, *wanted};
}

void Attachment::on_mark(const Control& reply) {
  const auto mark = reply.body_as<block::WriteMark>();
  if (reply.status != Errc::kOk) return give_up_attempt({reply.status, printable(reply.text)});
  if (!mark) return give_up_attempt({Errc::kProtocol, "the target's write mark is malformed"});
  if (open_mark_ && reply.sequence == open_mark_->sequence) {
    return state_.give_mark(std::exchange(open_mark_, std::nullopt)->wanted, *mark);
  }
  wish_.read_since = mark;
  attach();
}

void Attachment::leave() {
  state_.retract({Errc::kBusy, "the session is being renewed"});
  ask({.step = Step::kDrain});
}

void Attachment::on_connected(fabric::Endpoint& endpoint) {
  if (&endpoint != endpoint_) return;
  const auto hello = protocol::parse_hello(endpoint.peer_data());
  if (!hello) return give_up_attempt(hello.error());
  has_history_ = (hello->features & protocol::kFeatureHistory) != 0;
  query();
}

void Attachment::on_completion(fabric::Endpoint& /*endpoint*/,
                               const fabric::Completion& completion) {
  sending_.erase(completion.context);
}

void Attachment::on_message(fabric::Endpoint& endpoint, fabric::Message& message) {
  if (&endpoint != endpoint_) return;
  const auto reply = Control::parse(message.header(), message.payload());
  if (!reply) return give_up_attempt(reply.error());
  if (reply->step == Step::kGrown) return on_grown(*reply);
  if (open_mark_ && reply->sequence == open_mark_->sequence) return on_mark(*reply);
  if (phase_ != Phase::kAsking || reply->sequence != asked_sequence_ || reply->step != asked_) {
    return log(config_.disk.log, LogLevel::kDebug, "dropped a late reply to the {} from {}",
               protocol::name_of(reply->step), address_.target);
  }
  on_reply(*reply);
}

void Attachment::on_error(fabric::Endpoint& endpoint, const Error& error) {
  if (&endpoint == endpoint_) give_up_attempt(error);
}

void Attachment::on_closed(fabric::Endpoint& endpoint) {
  if (&endpoint != endpoint_) return;
  endpoint_ = nullptr;
  give_up_attempt({Errc::kDisconnected, "the target closed the connection"});
}

void Attachment::on_reply(const Control& reply) {
  if (reply.status != Errc::kOk) return on_refused({reply.status, printable(reply.text)});
  switch (reply.step) {
    case Step::kQuery: return on_facts(reply);
    case Step::kAttach: return on_attached(reply);
    case Step::kDrain: return detach();
    case Step::kMark: return on_mark(reply);
    case Step::kDetach: return closing_ ? end({Errc::kCancelled, "the disk was closed"}) : query();
    default: return;
  }
}

void Attachment::on_facts(const Control& reply) {
  facts_ = reply.body_as<protocol::VolumeDescriptor>().value_or(protocol::VolumeDescriptor{});
  if (const auto checked = protocol::check(facts_); !checked) {
    return give_up_attempt(checked.error());
  }
  if (protocol::is_volume_name(reply.text)) volume_ = reply.text;
  const char* change = difference();
  if (change == nullptr) return attach();
  give_up_attempt(
      make_error(Errc::kDataLost, "the volume is not the one that was open ({}); {} to use it",
                 change, has_attached_ ? "open the disk anew" : "give only its address"),
      true);
}

const char* Attachment::difference() const {
  const bool elsewhere = address_.to_string() != expected_.address;
  const std::uint64_t identity = flush_tracker_.identity();
  if (expected_.identity != 0 && elsewhere && facts_.identity != expected_.identity) {
    return "this address leads to another";
  }
  if (identity != 0 && facts_.identity != identity)
    return "a new RAM volume, or a replaced or restored file";
  const protocol::VolumeDescriptor known = state_.facts();
  if (known.size_bytes != 0 &&
      (facts_.size_bytes < known.size_bytes || facts_.block_size_bytes != known.block_size_bytes)) {
    return "it has shrunk or has another block size";
  }
  return nullptr;
}

void Attachment::on_attached(const Control& reply) {
  const auto attached = reply.body_as<protocol::Attached>();
  if (!attached || attached->session == 0) {
    return give_up_attempt({Errc::kProtocol, "the target's answer to the attach is malformed"});
  }
  const auto inheritance = reply.appended_to<protocol::Attached, protocol::Inheritance>();
  const CacheEpoch epoch = flush_tracker_.note_attach(
      facts_.identity, *attached, inheritance.value_or(protocol::Inheritance{}));
  const bool shared = (facts_.flags & protocol::VolumeDescriptor::kShared) != 0;
  if (claiming_) {
    force_ = false;  // A volume is taken by force once, and never taken back.
    wish_.migrated.reset();
    wish_.read_since.reset();
    refused_since_.reset();
  }
  attached_as_ = name();
  const std::string address = address_.to_string();
  if (has_attached_ && !status_.connected) {
    ++status_.reconnects;
    log(config_.disk.log, LogLevel::kInfo, "attached to {} {}", address,
        address == expected_.address ? "again" : "instead");
  } else if (const auto passed = paths_.failures(); passed && impatient()) {
    log(config_.disk.log, LogLevel::kWarning, "{}; using {}", passed->message, address);
  }
  has_attached_ = true;
  failures_ = 0;
  paths_.note_success();
  expected_ = {address, facts_.identity, volume_};
  status_ = {.connected = true,
             .holds_claim = attached->generation != 0,
             .last_path = expected_,
             .reconnects = status_.reconnects,
             .reading_since = wish_.read_since};
  state_.set_status(status_);
  enter(Phase::kAttached, kStableAfter);
  // The queues go where this connection went, with no lookup of their own.
  const std::string reached = fabric::numeric_address(*endpoint_).value_or(address_.target);
  state_.publish({attached->session, reached, epoch, shared, key_in_use_}, facts_);
  if (intent_) state_.settle(*std::exchange(intent_, std::nullopt), {});
  tell_of_change();
}

void Attachment::on_grown(const Control& notice) {
  // Otherwise the next query tells.
  if (phase_ != Phase::kAttached) return;
  const auto facts =
      notice.body_as<protocol::VolumeDescriptor>().value_or(protocol::VolumeDescriptor{});
  if (!protocol::check(facts) || facts.identity != facts_.identity ||
      facts.block_size_bytes != facts_.block_size_bytes) {
    return give_up_attempt({Errc::kProtocol, "the target's size notice is malformed"});
  }
  if (facts.size_bytes <= facts_.size_bytes) return;
  facts_.size_bytes = facts.size_bytes;
  state_.grow(facts.size_bytes);
  tell_of_change();
}

void Attachment::disconnect() {
  open_mark_.reset();
  if (endpoint_ != nullptr) std::exchange(endpoint_, nullptr)->abort();
}

void Attachment::tell_of_change() const {
  if (config_.session.on_change) config_.session.on_change();
}

}  // namespace farblock::initiator
