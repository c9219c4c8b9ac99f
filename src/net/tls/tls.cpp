#include "net/tls/tls.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/err.h>

namespace farblock::net {
namespace {

// Not whole pages, so that each record of a large buffer starts at another offset in its page.
// libssl copies every record through one buffer, and on AMD's Zen 3 a copy is several times slower
// if its two ends lie at nearly the same offset. This way, that hits at most one record in 64.
constexpr std::size_t kRecordBytes = SSL3_RT_MAX_PLAIN_LENGTH - 64;
// A record's header and tag, and a key update before it.
constexpr std::size_t kRecordSlackBytes = 256;
// AES-GCM is good for about 2^24 records under one key (RFC 8446, 5.5), which a disk reaches in
// minutes, and OpenSSL does not count them. An update costs about as much as a few records.
constexpr std::uint32_t kRecordsPerKey = 1U << 14;
// After this much, the connection's other work and other connections get a turn.
constexpr std::size_t kMaxEncryptedBytes = 2 * kMiB;
// Eight records. To read more at once is no faster, and would keep other connections waiting.
constexpr std::size_t kMaxFetchedBytes = 132 * kKiB;

// Has the kernel send only full packets, from engage() until it is destroyed. Otherwise each buffer
// of records would end in a tiny packet, which costs about as much to route as a full one. MSG_MORE
// does not prevent that, because the next acknowledgement pushes the rest out.
class Cork {
 public:
  explicit Cork(int socket) : socket_(socket) {}
  Cork(const Cork&) = delete;
  ~Cork() {
    if (engaged_) set(0);
  }

  void engage() {
    if (!std::exchange(engaged_, true)) set(1);
  }

 private:
  void set(int on) const { setsockopt(socket_, IPPROTO_TCP, TCP_CORK, &on, sizeof(on)); }

  int socket_;
  bool engaged_ = false;
};

// Cuts iovecs into full records, and copies only the records that span several iovecs.
class RecordCutter {
 public:
  RecordCutter(std::span<iovec> iovecs, std::byte* scratch) : rest_(iovecs), scratch_(scratch) {}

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
  Bytes step(std::size_t max_bytes) {
    const iovec& iov = rest_.front();
    const Bytes part(static_cast<const std::byte*>(iov.iov_base) + offset_,
                     std::min(max_bytes, iov.iov_len - offset_));
    offset_ += part.size();
    if (offset_ == iov.iov_len) {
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

bool Tls::encrypt(Bytes record) {
  if (++records_under_key_ == kRecordsPerKey && handshake_->allows_key_updates()) {
    // It is refused only in the middle of another message, and is then tried again.
    const bool updated = SSL_key_update(ssl_.get(), SSL_KEY_UPDATE_NOT_REQUESTED) == 1;
    records_under_key_ = updated ? 0 : records_under_key_ - 1;
    ERR_clear_error();
  }
  std::size_t written = 0;
  if (SSL_write_ex(ssl_.get(), record.data(), record.size(), &written) == 1) return true;
  ERR_clear_error();
  bio_.send_error = EPROTO;
  return false;
}

IoResult Tls::send(std::span<iovec> iovecs) {
  if (bio_.send_error != 0 || !bio_.flush()) return {.error = bio_.send_error};
  ScratchPool::Buffer scratch(scratch_pool_);
  if (iovecs.size() > 1 && !scratch.acquire()) return {.error = ENOMEM};
  RecordCutter records(iovecs, scratch.data());
  Cork cork(bio_.socket);
  std::size_t encrypted_bytes = 0;
  while (!records.done() && encrypted_bytes < kMaxEncryptedBytes) {
    const Bytes record = records.next();
    if (bio_.out.room() < record.size() + kRecordSlackBytes) {
      cork.engage();
      if (!bio_.flush()) return {encrypted_bytes, bio_.send_error};
    }
    if (!encrypt(record)) break;
    if (has_damage(iovecs)) {
      bio_.out.drop(bio_.out.bytes().size());
      bio_.send_error = EFAULT;
      break;
    }
    encrypted_bytes += record.size();
  }
  bio_.flush();
  return {encrypted_bytes, bio_.send_error};
}

bool Tls::holds_input() const {
  return !bio_.in.empty() || bio_.receive_error != 0 || SSL_pending(ssl_.get()) > 0;
}

IoResult Tls::receive(std::span<iovec> iovecs) {
  // One system call at most, so that a peer cannot hold us here with records that carry nothing.
  bool fetched = false;
  std::size_t total_bytes = 0;
  for (const iovec& iov : iovecs) {
    for (std::size_t filled = 0; filled < iov.iov_len;) {
      if (bio_.in.empty() && SSL_pending(ssl_.get()) == 0 &&
          (std::exchange(fetched, true) || bio_.fetch(kMaxFetchedBytes) == 0)) {
        return {total_bytes, total_bytes == 0 ? bio_.receive_error : 0};
      }
      std::size_t got = 0;
      bio_.wants_input = false;
      if (SSL_read_ex(ssl_.get(), static_cast<char*>(iov.iov_base) + filled, iov.iov_len - filled,
                      &got) == 1) {
        filled += got;
        total_bytes += got;
      } else if (!bio_.wants_input) {
        const bool closed =
            (SSL_get_shutdown(ssl_.get()) & SSL_RECEIVED_SHUTDOWN) != 0 && ERR_peek_error() == 0;
        bio_.receive_error = closed ? EPIPE : EBADMSG;
        ERR_clear_error();
        bio_.in.drop(bio_.in.bytes().size());
        return {total_bytes, total_bytes == 0 ? bio_.receive_error : 0};
      }
    }
  }
  return {total_bytes};
}

}  // namespace farblock::net
