#include "fabric/providers/tcp/link.h"

#include "fabric/providers/tcp/tls_handshake.h"
#include "os/error.h"

namespace farblock::fabric::tcp {
namespace {

// A long batch leaves in parts, so that the peer works on one while we prepare the next. A part
// should fit one of the kernel's packets, which hold a little less than 64 KiB.
constexpr std::size_t kPartBytes = 63 * kKiB;

bool starts_a_part(const Frame& frame, std::size_t unsent_bytes) {
  return !Sender::is_small(frame) && unsent_bytes >= kPartBytes / 2 &&
         unsent_bytes + frame.payload_bytes > kPartBytes;
}

}  // namespace

TcpLink::TcpLink(PollGroup& group, net::Stream stream, State state, LinkEvents& events)
    : group_(group),
      events_(events),
      stream_(std::move(stream)),
      state_(state),
      sender_(group.counters, group.pipes, stream_),
      receiver_(events, group.counters, group.receive_buffer.data(), group.scratch_pool) {
  if (PskAuthenticator* authenticator = events.authenticator()) {
    stream_.secure(std::make_unique<net::Tls>(
        stream_.fd(), std::make_unique<TlsHandshake>(*authenticator), group.scratch_pool));
    state_ = std::min(state_, State::kHandshaking);
  }
  established_ = state_ == State::kOpen;
  group_.to_report.add(to_report_);  // The first report() starts to watch the socket.
}

Posted TcpLink::send(WorkId id, const Frame& frame) {
  if (state_ != State::kOpen || send_error_ != 0) {
    owes_writable_ = true;
    return Posted::kBusy;
  }
  if (!blocked_ && starts_a_part(frame, sender_.unsent_bytes())) flush();
  Posted posted = sender_.add(id, frame);
  if (posted == Posted::kBusy && !blocked_) {
    flush();
    posted = sender_.add(id, frame);
  }
  if (posted == Posted::kBusy) owes_writable_ = true;
  group_.unsent.add(unsent_);
  return posted;
}

void TcpLink::flush() {
  if (state_ != State::kOpen || send_error_ != 0) return;
  send_error_ = sender_.flush();
  const bool was_blocked =
      std::exchange(blocked_, sender_.unsent_bytes() != 0 || stream_.holds_output());
  if (send_error_ != 0 || sender_.has_finished(sender_.sent_bytes()) ||
      (owes_writable_ && !blocked_)) {
    group_.to_report.add(to_report_);
  }
  if (blocked_ != was_blocked) watch();
}

void TcpLink::report() {
  if (state_ == State::kClosed) return events_.on_drained();
  watch();
  report_finished();
  if (state_ == State::kOpen && stream_.holds_input()) receive();
  if (state_ != State::kOpen) return;
  if (send_error_ != 0) {
    if (send_error_ == EFAULT) return fail(net::stream_error(EFAULT));
    if (receive()) return group_.to_report.add(to_report_);
    return fail(
        make_error(Errc::kDisconnected, "cannot send: {}", errno_error(send_error_).message));
  }
  if (!blocked_ && std::exchange(owes_writable_, false)) events_.on_writable();
}

// What the core posts meanwhile may finish at once. That waits for the next report().
void TcpLink::report_finished() {
  const std::uint64_t sent_bytes = sender_.sent_bytes();
  while (state_ == State::kOpen && sender_.has_finished(sent_bytes)) {
    events_.on_done(sender_.take_finished());
  }
}

bool TcpLink::receive() {
  if (state_ != State::kOpen) return false;
  const bool received = receiver_.receive(stream_);
  if (!receiver_.error()) {
    if (stream_.holds_input()) group_.to_report.add(to_report_);
    return received;
  }
  report_finished();
  fail(*receiver_.error());
  return true;
}

bool TcpLink::poll() {
  const std::size_t unsent_bytes = sender_.unsent_bytes();
  if (blocked_) flush();
  const bool sent = sender_.unsent_bytes() != unsent_bytes;
  return receive() || sent;
}

void TcpLink::on_ready(std::uint32_t events) {
  if (state_ == State::kConnecting) return finish_connecting();
  if (state_ == State::kHandshaking) return continue_handshake();
  if ((events & EPOLLOUT) != 0) flush();
  if ((events & ~EPOLLOUT) != 0) receive();
  if (state_ == State::kOpen && group_.busy.becomes_polled(busy_)) {
    group_.sockets.forget(*this, stream_.fd());
  }
}

void TcpLink::finish_connecting() {
  // A reset means that the connection was made, and what the peer sent first can still be read.
  const int number = stream_.error();
  if (number != 0 && number != ECONNRESET && number != EPIPE) {
    return fail(net::connect_error(number, stream_.peer()));
  }
  if (!stream_.is_secure()) return open();
  state_ = State::kHandshaking;
  continue_handshake();
}

void TcpLink::continue_handshake() {
  const Result<bool> ended = stream_.handshake();
  if (!ended) return fail(ended.error());
  blocked_ = stream_.holds_output();
  watch();
  if (*ended && state_ == State::kHandshaking) open();
}

void TcpLink::open() {
  state_ = State::kOpen;
  established_ = true;
  owes_writable_ = true;
  group_.to_report.add(to_report_);
}

bool TcpLink::watch_again() {
  watch();
  return state_ == State::kOpen;
}

void TcpLink::watch() {
  if (busy_.is_polled() || state_ > State::kOpen) return;
  std::uint32_t events = EPOLLIN;
  if (blocked_ || state_ == State::kConnecting) events |= EPOLLOUT;
  if (auto watched = group_.sockets.watch(*this, stream_.fd(), events); !watched) {
    fail(watched.error());
  }
}

void TcpLink::fail(Error error) {
  if (state_ > State::kOpen) return;
  state_ = State::kFailed;
  stop();
  events_.on_failed(std::move(error));
}

// The link stays in its lists, because the worker may be walking them.
void TcpLink::drop_work() {
  state_ = std::max(state_, State::kFailed);
  send_error_ = ECANCELED;
}

void TcpLink::close() {
  // The last frame may say why, and the greeting tells a peer of another version about ours.
  if (established_ && send_error_ == 0) sender_.flush();
  state_ = State::kClosed;
  stop();
  sender_.drop();
  fork_hook_.reset();
  stream_.close();
  group_.to_report.add(to_report_);
}

void TcpLink::stop() {
  group_.busy.remove(busy_);
  group_.sockets.forget(*this, stream_.fd());
}

}  // namespace farblock::fabric::tcp
