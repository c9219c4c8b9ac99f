// The floors under `tcp` with a key. `read` and `write` stream full TLS records through libssl and
// a loopback socket, many in each system call, between two spinning threads. They have no protocol
// and no requests to wait for.
// `cipher` only encrypts and tags full records that stay in the cache, on one thread.
#include <fcntl.h>
#include <openssl/ssl.h>

#include <cstring>
#include <memory>
#include <thread>

#include "floor.h"
#include "os/fd.h"

namespace farblock::bench {
namespace {

constexpr std::size_t kRecordBytes = SSL3_RT_MAX_PLAIN_LENGTH;
constexpr std::size_t kMaxBatchBytes = 256 * 1024;

void measure_cipher(const FloorArguments& arguments) {
  must(os::pin_this_thread(arguments.server_cpu));
  const std::unique_ptr<EVP_CIPHER_CTX, decltype(&EVP_CIPHER_CTX_free)> owner(EVP_CIPHER_CTX_new(),
                                                                              EVP_CIPHER_CTX_free);
  EVP_CIPHER_CTX* const cipher = owner.get();
  const std::array<unsigned char, 16> zeros{};  // The key, the nonce and the record's header.
  std::array<unsigned char, EVP_GCM_TLS_TAG_LEN> tag{};
  alignas(64) std::array<unsigned char, kRecordBytes> record{};
  bool good = EVP_EncryptInit_ex(cipher, EVP_aes_128_gcm(), nullptr, zeros.data(), nullptr) == 1;
  std::uint64_t records = 0;
  measure(arguments.duration, [&] {
    int size = 0;
    good = good && EVP_EncryptInit_ex(cipher, nullptr, nullptr, nullptr, zeros.data()) == 1 &&
           EVP_EncryptUpdate(cipher, nullptr, &size, zeros.data(), SSL3_RT_HEADER_LENGTH) == 1 &&
           EVP_EncryptUpdate(cipher, record.data(), &size, record.data(), record.size()) == 1 &&
           EVP_EncryptFinal_ex(cipher, tag.data(), &size) == 1 &&
           EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_AEAD_GET_TAG, tag.size(), tag.data()) == 1;
    if (!good) die("OpenSSL cannot encrypt with AES-128-GCM");
    return ++records * kRecordBytes / arguments.io_bytes;
  });
}

/// Memory that is visited in requests of one size, in turn or at random.
class Places {
 public:
  Places(std::size_t memory_bytes, std::size_t io_bytes, bool scattered)
      : memory_(random_memory(memory_bytes)),
        io_bytes_(io_bytes),
        count_(memory_bytes / io_bytes),
        scattered_(scattered) {}

  [[nodiscard]] std::uint64_t requests() const { return bytes_ / io_bytes_; }
  /// The next bytes, up to the end of their request.
  [[nodiscard]] std::span<std::byte> next(std::size_t max_bytes) const {
    const std::uint64_t place =
        scattered_ ? tools::Random(requests()).below(count_) : requests() % count_;
    const std::size_t done = bytes_ % io_bytes_;
    return {memory_.data() + place * io_bytes_ + done, std::min(max_bytes, io_bytes_ - done)};
  }
  void advance(std::size_t size_bytes) { bytes_ += size_bytes; }

 private:
  os::Mapping memory_;
  std::size_t io_bytes_;
  std::size_t count_;
  bool scattered_;
  std::uint64_t bytes_ = 0;
};

/// One end of the stream. No call blocks.
class TlsEnd {
 public:
  /// One system call moves up to `batch_bytes`.
  TlsEnd(const os::Fd& socket, bool sends, std::size_t batch_bytes, Places places)
      : places_(std::move(places)), sends_(sends) {
    fcntl(socket.get(), F_SETFL, O_NONBLOCK);
    SSL_CTX* const context = SSL_CTX_new(TLS_method());
    if (context == nullptr) die("OpenSSL cannot start TLS");
    SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION);
    SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256");
    SSL_CTX_set_num_tickets(context, 0);
    SSL_CTX_set_psk_server_callback(context, give_key);
    SSL_CTX_set_psk_client_callback(context, name_key);
    ssl_.reset(SSL_new(context));
    SSL_CTX_free(context);
    BIO* const buffer = BIO_new(BIO_f_buffer());
    BIO* const wire = BIO_new_socket(socket.get(), BIO_NOCLOSE);
    if (!ssl_ || buffer == nullptr || wire == nullptr ||
        BIO_set_buffer_size(buffer, static_cast<long>(batch_bytes)) != 1) {
      die("OpenSSL cannot start TLS");
    }
    BIO_push(buffer, wire);
    SSL_set_bio(ssl_.get(), buffer, buffer);
    (sends ? SSL_set_accept_state : SSL_set_connect_state)(ssl_.get());
  }

  bool handshake() { return passed(SSL_do_handshake(ssl_.get())); }
  /// Moves one record at most. Returns the requests so far.
  std::uint64_t step() {
    sends_ ? send() : receive();
    return places_.requests();
  }

 private:
  static unsigned give_key(SSL* /*ssl*/, const char* /*name*/, unsigned char* key, unsigned room) {
    const unsigned size = std::min(room, 32U);
    std::memset(key, 1, size);
    return size;
  }
  static unsigned name_key(SSL* ssl, const char* /*hint*/, char* name, unsigned name_room,
                           unsigned char* key, unsigned room) {
    std::snprintf(name, name_room, "floor");
    return give_key(ssl, name, key, room);
  }

  bool passed(int result) {
    if (result == 1) return true;
    if (SSL_get_error(ssl_.get(), result) == SSL_ERROR_SSL) die("the TLS stream broke");
    return false;
  }

  // libssl takes one piece of memory for a record, so small requests are gathered first.
  std::span<const std::byte> take_record() {
    for (std::size_t filled = 0; filled < kRecordBytes;) {
      const std::span<std::byte> part = places_.next(kRecordBytes - filled);
      places_.advance(part.size());
      if (part.size() == kRecordBytes) return part;
      std::memcpy(&gathered_[filled], part.data(), part.size());
      filled += part.size();
    }
    return gathered_;
  }

  void send() {
    if (unsent_.empty()) unsent_ = take_record();
    std::size_t sent = 0;
    if (passed(SSL_write_ex(ssl_.get(), unsent_.data(), unsent_.size(), &sent))) unsent_ = {};
  }

  void receive() {
    const std::span<std::byte> part = places_.next(kRecordBytes);
    std::size_t got = 0;
    if (passed(SSL_read_ex(ssl_.get(), part.data(), part.size(), &got))) places_.advance(got);
  }

  std::unique_ptr<SSL, decltype(&SSL_free)> ssl_{nullptr, SSL_free};
  Places places_;
  bool sends_;
  std::span<const std::byte> unsent_;
  std::array<std::byte, kRecordBytes> gathered_{};
};

void measure_stream(const FloorArguments& arguments) {
  const bool reading = arguments.mode == "read";
  const std::size_t io_bytes = arguments.io_bytes;
  const std::array<os::Fd, 2> ends = connect_over_loopback();
  // For both ends to be busy, each can have only half of the requests in flight.
  const std::size_t batch_bytes = std::min(kMaxBatchBytes, arguments.depth * io_bytes / 2);
  TlsEnd client(ends[0], !reading, batch_bytes,
                {arguments.depth * io_bytes, io_bytes, /*scattered=*/false});
  TlsEnd server(ends[1], reading, batch_bytes,
                {arguments.volume_bytes, io_bytes, /*scattered=*/true});
  for (bool ended = false; !ended;) {
    const bool client_ended = client.handshake();
    ended = server.handshake() && client_ended;
  }
  // The kernel then sends only full packets.
  const int on = 1;
  setsockopt(ends[reading ? 1 : 0].get(), IPPROTO_TCP, TCP_CORK, &on, sizeof(on));

  const std::jthread serving([&](const std::stop_token& stop) {
    must(os::pin_this_thread(arguments.server_cpu));
    while (!stop.stop_requested()) server.step();
  });
  must(os::pin_this_thread(arguments.client_cpu));
  measure(arguments.duration, [&] { return client.step(); });
}

}  // namespace
}  // namespace farblock::bench

int main(int argc, char** argv) {
  namespace bench = farblock::bench;
  const bench::FloorArguments arguments(argc, argv, {"read", "write", "cipher"});
  arguments.mode == "cipher" ? bench::measure_cipher(arguments) : bench::measure_stream(arguments);
}
