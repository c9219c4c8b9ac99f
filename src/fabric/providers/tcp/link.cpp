// A tcp link's life: connecting, moving frames, failing and closing.
#include "fabric/providers/tcp/link.h"

#include "fabric/providers/tcp/tls.h"
#include "os/error.h"

namespace farblock::fabric::tcp {
namespace {

// Leaving the epoll set and coming back costs two system calls, so a link has to earn it.
constexpr unsigned kEventsToHeat = 4;

// A long batch leaves in parts, so that the peer works on one while we prepare the next. A part
// should fit one of the kernel's packets, which hold a little less than 64 KiB.
constexpr std::size_t kPartBytes = 63 * kKiB;

bool starts_a_part(const Frame& frame, std::size_t unsent_bytes) {
  return !Sender::is_small(frame) && unsent_bytes >= kPartBytes / 2 &&
         unsent_bytes + frame.payload_bytes > kPartBytes;
}

}  // namespace

TcpLink::TcpLink(Links& links, Stream stream, State state, LinkEvents& sink)
    : links_(links),
      sink_(sink),
      stream_(std::move(stream)),
      state_(state),
      sender_(links.counters, links.pipes, stream_),
      receiver_(sink, links.counters, links.receive_buffer.data(), links.buffers) {
  if (PskAuthenticator* authenticator = sink.authenticator()) {
    stream_.secure(std::make_unique<Tls>(stream_.fd(), *authenticator, links.buffers));
    state_ = std::min(state_, State::kProving);
  }
  established_ = state_ == State::kOpen;
  links_.due.add(due_);  // The first report() starts to watch the socket.
}

LinkLimits TcpLink::limits() const {
  return {.frame_payload_bytes = kFramePayloadBytes, .placed_payload_bytes = kPlacedPayloadBytes};
}

Posted TcpLink::send(WorkId id, const Frame& frame) {
  if (state_ != State::kOpen || send_error_ != 0) {
    refused_ = true;
    return Posted::kBusy;
  }
  if (!blocked_ && starts_a_part(frame, sender_.unsent_bytes())) flush();
  Posted posted = sender_.add(id, frame);
  if (posted == Posted::kBusy && !blocked_) {
    flush();
    posted = sender_.add(id, frame);
  }
  if (posted == Posted::kBusy) refused_ = true;
  links_.unsent.add(unsent_);
  return posted;
}

void TcpLink::submit() {
  if (!blocked_) flush();
}

void TcpLink::flush() {
  if (state_ != State::kOpen || send_error_ != 0) return;
  send_error_ = sender_.flush(stream_);
  const bool was_blocked =
      std::exchange(blocked_, sender_.unsent_bytes() != 0 || stream_.holds_output());
  if (send_error_ != 0 || sender_.has_finished(sender_.sent_bytes()) || (refused_ && !blocked_)) {
    links_.due.add(due_);
  }
  if (blocked_ != was_blocked) watch();
}

void TcpLink::report() {
  if (state_ == State::kClosed) return sink_.on_drained();
  watch();
  report_finished();
  if (state_ == State::kOpen && stream_.holds_input()) receive();
  if (state_ != State::kOpen) return;
  if (send_error_ != 0) {
    if (send_error_ == EFAULT) return fail(stream_error(EFAULT));
    if (receive()) return links_.due.add(due_);
    return fail(
        make_error(Errc::kDisconnected, "cannot send: {}", errno_error(send_error_).message));
  }
  if (!blocked_ && std::exchange(refused_, false)) sink_.on_writable();
}

// What the sink posts meanwhile may finish at once, and waits for the next report.
void TcpLink::report_finished() {
  const std::uint64_t sent_bytes = sender_.sent_bytes();
  while (state_ == State::kOpen && sender_.has_finished(sent_bytes)) {
    sink_.on_done(sender_.take_finished());
  }
}

bool TcpLink::receive() {
  if (state_ != State::kOpen) return false;
  const bool received = receiver_.receive(stream_);
  if (!receiver_.error()) {
    if (stream_.holds_input()) links_.due.add(due_);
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
  const bool worked = receive() || sent;
  worked_ |= worked;
  return worked;
}

void TcpLink::on_ready(std::uint32_t events) {
  if (state_ == State::kConnecting) return finish_connecting();
  if (state_ == State::kProving) return prove();
  if ((events & EPOLLOUT) != 0) flush();
  if ((events & ~EPOLLOUT) != 0) receive();
  consider_heating();
}

void TcpLink::finish_connecting() {
  // A reset means that the connection was made, and what the peer sent first can still be read.
  const int number = stream_.error();
  if (number != 0 && number != ECONNRESET && number != EPIPE) {
    return fail(connect_error(number, stream_.peer()));
  }
  if (!stream_.is_secure()) return open();
  state_ = State::kProving;
  prove();
}

void TcpLink::prove() {
  const Result<bool> ended = stream_.shake_hands();
  if (!ended) return fail(ended.error());
  blocked_ = stream_.holds_output();
  watch();
  if (*ended && state_ == State::kProving) open();
}

void TcpLink::open() {
  state_ = State::kOpen;
  established_ = true;
  refused_ = true;
  links_.due.add(due_);
}

void TcpLink::consider_heating() {
  if (std::exchange(sleeps_, links_.sleeps) != links_.sleeps) streak_ = 0;
  if (++streak_ < kEventsToHeat || state_ != State::kOpen || links_.hot_count == Links::kMaxHot) {
    return;
  }
  links_.sockets.forget(*this, stream_.fd());
  links_.hot.add(hot_);
  ++links_.hot_count;
  worked_ = true;
}

bool TcpLink::cool() {
  hot_.unlink();
  --links_.hot_count;
  streak_ = 0;
  watch();
  return state_ == State::kOpen;
}

void TcpLink::watch() {
  if (hot_.linked() || state_ > State::kOpen) return;
  std::uint32_t events = EPOLLIN;
  if (blocked_ || state_ == State::kConnecting) events |= EPOLLOUT;
  if (auto watched = links_.sockets.watch(*this, stream_.fd(), events); !watched) {
    fail(watched.error());
  }
}

void TcpLink::fail(Error error) {
  if (state_ > State::kOpen) return;
  state_ = State::kFailed;
  stop();
  sink_.on_failed(std::move(error));
}

// It stays in its lists, which the worker may be walking.
void TcpLink::drop_work() {
  state_ = std::max(state_, State::kFailed);
  send_error_ = ECANCELED;
}

void TcpLink::close() {
  // The last frame may say why, and the greeting tells a peer of another version about ours.
  if (established_ && send_error_ == 0) sender_.flush(stream_);
  state_ = State::kClosed;
  stop();
  sender_.drop();
  fork_hook_.reset();
  stream_.close();
  links_.due.add(due_);
}

void TcpLink::stop() {
  if (hot_.linked()) --links_.hot_count;
  hot_.unlink();
  links_.sockets.forget(*this, stream_.fd());
}

}  // namespace farblock::fabric::tcp
