// Moving TLS records between a socket and OpenSSL, many at a time.
#include "fabric/providers/tcp/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

namespace farblock::fabric::tcp {
namespace {

constexpr std::size_t kRecordBytes = SSL3_RT_MAX_PLAIN_LENGTH;
// A record's header and tag, and a key update before it.
constexpr std::size_t kRecordSlackBytes = 256;
// AES-GCM is good for about 2^24 records under one key (RFC 8446, 5.5), which a disk reaches in
// minutes, and OpenSSL does not count them. An update costs about as much as a few records.
constexpr std::uint32_t kRecordsPerKey = 1U << 14;
// Then the link's other work, and other links, get a turn.
constexpr std::size_t kMaxSealedBytes = 2 * kMiB;

// Cuts pieces into full records, and copies only those that span several pieces.
class RecordCutter {
 public:
  RecordCutter(std::span<iovec> pieces, std::byte* scratch) : rest_(pieces), scratch_(scratch) {}

  [[nodiscard]] bool done() const { return rest_.empty(); }

  Bytes next() {
    if (rest_.size() == 1 || rest_.front().iov_len - offset_ >= kRecordBytes) {
      return step(kRecordBytes);
    }
    std::size_t size_bytes = 0;
    while (!done() && size_bytes < kRecordBytes) {
      const Bytes part = step(kRecordBytes - size_bytes);
      std::memcpy(scratch_ + size_bytes, part.data(), part.size());
      size_bytes += part.size();
    }
    return {scratch_, size_bytes};
  }

 private:
  Bytes step(std::size_t most_bytes) {
    const iovec& piece = rest_.front();
    const Bytes part(static_cast<const std::byte*>(piece.iov_base) + offset_,
                     std::min(most_bytes, piece.iov_len - offset_));
    offset_ += part.size();
    if (offset_ == piece.iov_len) {
      rest_ = rest_.subspan(1);
      offset_ = 0;
    }
    return part;
  }

  std::span<iovec> rest_;
  std::size_t offset_ = 0;
  std::byte* scratch_;
};

}  // namespace

void Tls::FreeSsl::operator()(SSL* ssl) const { SSL_free(ssl); }

Tls::Tls(int socket, PskAuthenticator& authenticator, Buffers& buffers)
    : socket_(socket),
      authenticator_(authenticator),
      buffers_(buffers),
      in_(buffers),
      out_(buffers) {}

Tls::~Tls() = default;

void Tls::Queue::drop(std::size_t size_bytes) {
  begin += size_bytes;
  if (!empty()) return;
  begin = end = 0;
  memory.give_back();
}

BIO* Tls::make_bio(Tls& tls) {
  static BIO_METHOD* const method = [] {
    BIO_METHOD* made = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "farblock");
    if (made == nullptr) return made;
    BIO_meth_set_read_ex(made, [](BIO* bio, char* to, std::size_t wanted, std::size_t* given) {
      Tls& self = *static_cast<Tls*>(BIO_get_data(bio));
      *given = std::min(wanted, self.in_.bytes().size());
      self.starved_ = *given == 0;
      if (self.starved_) {
        BIO_set_retry_read(bio);
        return 0;
      }
      BIO_clear_retry_flags(bio);
      std::memcpy(to, self.in_.bytes().data(), *given);
      self.in_.drop(*given);
      return 1;
    });
    // send() makes sure of room first, so none is lacking but for a last alert.
    BIO_meth_set_write_ex(made,
                          [](BIO* bio, const char* from, std::size_t size, std::size_t* took) {
                            Queue& out = static_cast<Tls*>(BIO_get_data(bio))->out_;
                            BIO_clear_retry_flags(bio);
                            if (size > out.room() || !out.memory.take()) return 0;
                            std::memcpy(out.memory.data() + out.end, from, size);
                            out.end += size;
                            *took = size;
                            return 1;
                          });
    BIO_meth_set_ctrl(made, [](BIO* /*bio*/, int command, long /*number*/, void* /*pointer*/) {
      return command == BIO_CTRL_FLUSH ? 1L : 0L;
    });
    return made;
  }();
  BIO* bio = method != nullptr ? BIO_new(method) : nullptr;
  if (bio != nullptr) {
    BIO_set_data(bio, &tls);
    BIO_set_init(bio, 1);
  }
  return bio;
}

std::size_t Tls::fetch(std::size_t most_bytes) {
  if (receive_error_ != 0) return 0;
  if (!in_.memory.take()) {
    receive_error_ = ENOMEM;
    return 0;
  }
  iovec room{in_.memory.data() + in_.end, std::min(most_bytes, in_.room())};
  const Moved moved = receive_plain(socket_, {&room, 1});
  receive_error_ = moved.error;
  in_.end += moved.size_bytes;
  in_.drop(0);
  return moved.size_bytes;
}

bool Tls::flush() {
  if (out_.empty()) return true;
  iovec all{out_.bytes().data(), out_.bytes().size()};
  const Moved moved = send_plain(socket_, {&all, 1});
  if (moved.error != 0) send_error_ = moved.error;
  out_.drop(moved.size_bytes);
  return out_.empty();
}

bool Tls::seal(Bytes record) {
  if (++records_under_key_ == kRecordsPerKey) {
    // It is refused only in the middle of another message, and is then tried again.
    const bool updated = SSL_key_update(ssl_.get(), SSL_KEY_UPDATE_NOT_REQUESTED) == 1;
    records_under_key_ = updated ? 0 : records_under_key_ - 1;
    ERR_clear_error();
  }
  std::size_t written = 0;
  if (SSL_write_ex(ssl_.get(), record.data(), record.size(), &written) == 1) return true;
  ERR_clear_error();
  send_error_ = EPROTO;
  return false;
}

Moved Tls::send(std::span<iovec> pieces) {
  if (send_error_ != 0 || !flush()) return {.error = send_error_};
  Buffers::Loan scratch(buffers_);
  if (pieces.size() > 1 && !scratch.take()) return {.error = ENOMEM};
  RecordCutter records(pieces, scratch.data());
  std::size_t sealed_bytes = 0;
  while (!records.done() && sealed_bytes < kMaxSealedBytes) {
    const Bytes record = records.next();
    if (out_.room() < record.size() + kRecordSlackBytes && !flush()) {
      return {sealed_bytes, send_error_};
    }
    if (!seal(record)) break;
    if (has_damage(pieces)) {
      out_.drop(out_.bytes().size());
      send_error_ = EFAULT;
      break;
    }
    sealed_bytes += record.size();
  }
  flush();
  return {sealed_bytes, send_error_};
}

bool Tls::holds_input() const {
  return !in_.empty() || receive_error_ != 0 || SSL_pending(ssl_.get()) > 0;
}

Moved Tls::receive(std::span<iovec> pieces) {
  // One system call at most, so that a peer cannot hold us here with records that carry nothing.
  bool fetched = false;
  std::size_t total_bytes = 0;
  for (const iovec& piece : pieces) {
    for (std::size_t filled = 0; filled < piece.iov_len;) {
      if (in_.empty() && SSL_pending(ssl_.get()) == 0 &&
          (std::exchange(fetched, true) || fetch(Buffers::kBytes) == 0)) {
        return {total_bytes, total_bytes == 0 ? receive_error_ : 0};
      }
      std::size_t got = 0;
      starved_ = false;
      if (SSL_read_ex(ssl_.get(), static_cast<char*>(piece.iov_base) + filled,
                      piece.iov_len - filled, &got) == 1) {
        filled += got;
        total_bytes += got;
      } else if (!starved_) {
        const bool closed =
            (SSL_get_shutdown(ssl_.get()) & SSL_RECEIVED_SHUTDOWN) != 0 && ERR_peek_error() == 0;
        receive_error_ = closed ? EPIPE : EBADMSG;
        ERR_clear_error();
        in_.drop(in_.bytes().size());
        return {total_bytes, total_bytes == 0 ? receive_error_ : 0};
      }
    }
  }
  return {total_bytes};
}

}  // namespace farblock::fabric::tcp
