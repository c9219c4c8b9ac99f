// What an shm link reads from its socket: proofs, the hello, bells, descriptors and the peer's end.
#include <algorithm>

#include "fabric/providers/shm/link.h"
#include "os/error.h"

namespace farblock::fabric::shm {
namespace {

constexpr int kNotesPerPoll = 64;
// More than a socket holds: the descriptor that a key names was sent before the key.
constexpr int kNotesPerImport = 4096;
constexpr Note kBell{Note::kBell, 0};

}  // namespace

ucred credentials_of(int socket) {
  ucred peer{.pid = 0, .uid = static_cast<uid_t>(-1)};
  socklen_t size = sizeof(peer);
  getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return peer;
}

// A bell is nearly always alone, so no system call is spent on looking behind it. If there is more,
// the socket stays ready.
void ShmLink::on_ready(std::uint32_t /*events*/) {
  for (int notes = 0; notes < kNotesPerPoll && read_note() == Read::kOther; ++notes) {
  }
}

ShmLink::Read ShmLink::read_note() {
  std::array<std::byte, 2 * (sizeof(Note) + sizeof(ProofMessage))> buffer;
  std::vector<os::Fd> fds;
  const auto got = os::receive_with_fds(channel_->socket(), buffer, fds);
  if (got && *got == 0) return Read::kNothing;
  heat();
  if (got) {
    if (state_ > State::kOpen) return Read::kOther;
    if (state_ == State::kOpen &&
        std::ranges::equal(std::span(buffer).first(*got), bytes_of(kBell))) {
      return Read::kBell;
    }
    if (auto taken = take_note({buffer.data(), *got}, fds); !taken) fail(taken.error());
    return Read::kOther;
  }
  if (got.error().code != Errc::kDisconnected) {
    fail(got.error());
    return Read::kNothing;
  }
  hung_up_ = true;
  links_.sockets.forget(*this, channel_->socket());
  if (state_ == State::kGreeting) fail({Errc::kDisconnected, "the peer closed the connection"});
  return Read::kNothing;
}

Result<> ShmLink::take_note(Bytes bytes, std::vector<os::Fd>& fds) {
  const auto note = take<Note>(bytes);
  if (note && note->kind == Note::kHello) return take_hello(note->value, fds);
  if (note && note->kind == Note::kProof && fds.empty()) return take_proof(bytes);
  if (note && bytes.empty() && state_ == State::kOpen) {
    if (note->kind == Note::kBell) return {};
    if (note->kind == Note::kRegion && fds.size() == 1 && received_fds_.size() < kMaxGrants) {
      received_fds_.push_back({note->value, std::move(fds.front())});
      return {};
    }
  }
  return farblock::fail(Errc::kProtocol,
                        "the peer speaks another protocol; check the socket's path");
}

Result<> ShmLink::follow(const ProofOutcome& outcome) {
  Result<> sent = outcome.answer ? channel_->send_proof(*outcome.answer) : Result<>();
  if (outcome.error) return farblock::fail(*outcome.error);
  return sent;
}

Result<> ShmLink::take_proof(Bytes message) {
  PskAuthenticator* authenticator = sink_.authenticator();
  FARBLOCK_TRY(follow(PskAuthenticator::on_message(authenticator, message)));
  if (authenticator->authenticated() && authenticator->is_client()) {
    FARBLOCK_TRY(channel_->offer_memory());
    open();
  }
  return {};
}

Result<> ShmLink::take_hello(std::uint32_t version, const std::vector<os::Fd>& fds) {
  if (version != kVersion) {
    if (state_ == State::kGreeting) FARBLOCK_TRY(channel_->send({Note::kHello, kVersion}));
    return farblock::fail(Errc::kProtocol,
                          "the peer speaks protocol version {}, not {}; upgrade the older side",
                          version, kVersion);
  }
  if (state_ != State::kGreeting || fds.size() != 1) {
    return farblock::fail(Errc::kProtocol, "the peer sent a malformed greeting");
  }
  if (const PskAuthenticator* authenticator = sink_.authenticator();
      authenticator != nullptr && !authenticator->authenticated()) {
    if (authenticator->is_client()) return farblock::fail(error_at_client(Mismatch::kKeyUnwanted));
    return follow(refusal_for(Mismatch::kKeyNeeded));
  }
  FARBLOCK_TRY(channel_->take_memory(fds.front()));
  open();
  return {};
}

// Empty if it did not come. Keys come in the order of their descriptors, so older ones are unused.
os::Fd ShmLink::take_fd(std::uint32_t id) {
  for (int notes = 0; notes < kNotesPerImport && state_ == State::kOpen; ++notes) {
    const auto found = std::find_if(received_fds_.begin(), received_fds_.end(),
                                    [id](const ReceivedFd& received) { return received.id == id; });
    if (found != received_fds_.end()) {
      os::Fd fd = std::move(found->fd);
      received_fds_.erase(received_fds_.begin(), found + 1);
      return fd;
    }
    if (read_note() == Read::kNothing) break;
  }
  return {};
}

}  // namespace farblock::fabric::shm
