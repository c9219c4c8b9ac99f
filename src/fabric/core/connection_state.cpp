#include "fabric/core/connection_state.h"

#include "os/memory/bus_guard.h"

namespace farblock::fabric::detail {

void ConnectionState::set_deadline(std::chrono::milliseconds length) {
  deadline_length_ = std::clamp(length, {}, kMaxWait);
  deadline_ = worker_.provider->now() + deadline_length_;
  worker_.expect_deadline(deadline_length_);
}

void ConnectionState::end(Errc status, std::optional<Error> error, Phase next) {
  if (alive()) {
    status_ = status;
    error_ = std::move(error);
    if (request_) std::exchange(request_, nullptr)->connection = nullptr;
  }
  phase_ = std::max(phase_, next);
  writable_ = writable_ && phase_ == Phase::kLingering;
  schedule();
}

void ConnectionState::fail(Errc code, std::string_view why) {
  if (!alive()) return;
  const char* what = "lost the connection with";
  if (phase_ == Phase::kConnecting) what = "cannot connect to";
  if (phase_ == Phase::kAdopted && code != Errc::kDisconnected) what = "turned away";
  Error error = make_error(code, "{} {}: {}", what, peer_.address, why);
  // No handler can report it before the connection is accepted.
  if (phase_ == Phase::kAdopted || phase_ == Phase::kRequested) {
    log(domain().log, code == Errc::kDisconnected ? LogLevel::kDebug : LogLevel::kWarning, "{}",
        error.message);
  }
  end(code, std::move(error));
}

void ConnectionState::fail_for_violation(std::string_view how) {
  fail(Errc::kProtocol, fmt::format("the peer broke the fabric's protocol: {}", how));
}

[[gnu::noinline]] bool ConnectionState::can_read(std::span<const Slice> payload) {
  for (const Slice& slice : payload) {
    if (os::pages_present({slice.data, slice.size_bytes}, false)) continue;
    fail(Errc::kIo, fmt::format("a page of the memory that was to be sent is missing: {}",
                                os::why_missing(slice.data)));
    return false;
  }
  return true;
}

[[gnu::noinline]] Posted ConnectionState::send_guarded_frame(WorkId id, const Frame& frame) {
  if (!can_read(frame.payload)) return Posted::kBusy;
  const Posted posted = with_link([&](Link& link) { return link.send(id, frame); });
  // A page that went missing while the link copied it was read as zeros, which must not be sent.
  if (posted == Posted::kDone && os::any_damage() && !can_read(frame.payload)) link_->drop_work();
  return posted;
}

Bytes ConnectionState::linger(const Error& error) {
  const bool unauthenticated = phase_ == Phase::kAdopted;
  const Error ours = make_error(error.code, "{} {}: {}",
                                unauthenticated ? "turned away" : "ended the connection with",
                                peer_.address, error.message);
  if (unauthenticated) log(domain().log, LogLevel::kWarning, "{}", ours.message);
  end(error.code, ours, Phase::kLingering);
  set_deadline(std::chrono::seconds(1));
  reason_ = error.message.substr(0, kMaxReasonBytes);
  return bytes_of_text(reason_);
}

}  // namespace farblock::fabric::detail
