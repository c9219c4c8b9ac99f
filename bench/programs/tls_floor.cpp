// The floors under `tcp` with a key. In `read` and `write`, two spinning threads exchange requests
// and responses through libssl and a loopback socket, many in each system call. The messages have
// the sizes of farblock's, but nothing parses them, and a write always carries its data.
// `cipher` only encrypts and tags full records that stay in the cache, on one thread.
#include <fcntl.h>
#include <openssl/ssl.h>

#include <cstring>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "floor.h"
#include "os/bytes.h"
#include "os/fd.h"

namespace farblock::bench {
namespace {

constexpr std::size_t kRecordBytes = SSL3_RT_MAX_PLAIN_LENGTH;
// One system call moves up to a packet of short messages, or this much of long ones.
constexpr std::size_t kMaxBatchBytes = 256 * 1024;
constexpr std::size_t kPacketBytes = 63 * 1024;
// With room for the records' headers and tags.
constexpr std::size_t kBufferBytes = kMaxBatchBytes + 4096;

// What farblock sends besides the data.
constexpr std::size_t kRequestHeadBytes = 56;
constexpr std::size_t kReadResponseHeadBytes = 64;
constexpr std::size_t kWriteResponseHeadBytes = 32;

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

/// One direction of the connection, at one end: messages that have a head, and may have data.
class Flow {
 public:
  explicit Flow(std::size_t head_bytes) : head_bytes_(head_bytes) {}
  /// Each message's data has a place in memory. The places are visited in turn, or at random.
  Flow(std::size_t head_bytes, std::size_t data_bytes, std::size_t memory_bytes, bool scattered)
      : memory_(random_memory(memory_bytes)),
        head_bytes_(head_bytes),
        data_bytes_(data_bytes),
        places_(memory_bytes / data_bytes),
        scattered_(scattered) {}

  [[nodiscard]] bool has_data() const { return data_bytes_ != 0; }
  [[nodiscard]] std::size_t message_bytes() const { return head_bytes_ + data_bytes_; }
  [[nodiscard]] std::uint64_t bytes() const { return bytes_; }
  [[nodiscard]] std::uint64_t messages() const { return bytes_ / message_bytes(); }

  /// The next bytes that are adjacent in memory. `max_bytes` is at most a record.
  [[nodiscard]] std::span<std::byte> next(std::size_t max_bytes) {
    if (!has_data()) return {heads_.data(), max_bytes};
    const std::size_t done = bytes_ % message_bytes();
    if (done < head_bytes_) return {heads_.data(), std::min(max_bytes, head_bytes_ - done)};
    const std::uint64_t place =
        scattered_ ? tools::Random(messages()).below(places_) : messages() % places_;
    return {memory_.data() + place * data_bytes_ + (done - head_bytes_),
            std::min(max_bytes, message_bytes() - done)};
  }
  void advance(std::size_t size_bytes) { bytes_ += size_bytes; }

 private:
  os::Mapping memory_;
  std::size_t head_bytes_;
  std::size_t data_bytes_ = 0;
  std::size_t places_ = 0;
  bool scattered_ = false;
  std::uint64_t bytes_ = 0;
  std::array<std::byte, kRecordBytes> heads_{};
};

/// One end of the connection. No call blocks.
class TlsEnd {
 public:
  /// Data travels in batches of `batch_messages`. With zero, it travels as a stream.
  TlsEnd(const os::Fd& socket, bool is_server, std::size_t batch_messages, Flow in, Flow out)
      : socket_(socket.get()),
        batch_messages_(batch_messages),
        in_(std::move(in)),
        out_(std::move(out)) {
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
        BIO_set_buffer_size(buffer, kBufferBytes) != 1) {
      die("OpenSSL cannot start TLS");
    }
    BIO_push(buffer, wire);
    SSL_set_bio(ssl_.get(), buffer, buffer);
    (is_server ? SSL_set_accept_state : SSL_set_connect_state)(ssl_.get());
  }

  bool handshake() { return passed(SSL_do_handshake(ssl_.get())); }
  [[nodiscard]] std::uint64_t received() const { return in_.messages(); }

  /// Decrypts what one system call brings, straight to its places, up to the end of a batch.
  void receive() {
    const std::uint64_t end = in_.bytes() + batch_bytes(in_);
    do {
      const std::span<std::byte> part = in_.next(std::min(kRecordBytes, end - in_.bytes()));
      std::size_t got = 0;
      if (!passed(SSL_read_ex(ssl_.get(), part.data(), part.size(), &got))) return;
      in_.advance(got);
    } while (in_.bytes() < end && (SSL_pending(ssl_.get()) > 0 || BIO_pending(buffer()) > 0));
  }

  /// Sends one batch at most, of the messages before number `limit`.
  void send(std::uint64_t limit) {
    if (BIO_wpending(buffer()) > 0 && !flush()) return;
    const std::uint64_t ready_bytes = limit * out_.message_bytes() - out_.bytes();
    const std::size_t size_bytes = std::min(ready_bytes, batch_bytes(out_));
    const bool waits_for_batch = out_.has_data() && batch_messages_ != 0;
    if (size_bytes == 0 || (waits_for_batch && size_bytes < batch_bytes(out_))) return;
    for (std::size_t left = size_bytes; left != 0;) {
      const Bytes record = take_record(std::min(left, kRecordBytes));
      std::size_t sent = 0;
      if (SSL_write_ex(ssl_.get(), record.data(), record.size(), &sent) != 1) {
        die("the TLS stream broke");
      }
      left -= sent;
    }
    flush();
    if (batch_messages_ == 0) cork(size_bytes < ready_bytes);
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

  [[nodiscard]] BIO* buffer() const { return SSL_get_wbio(ssl_.get()); }
  [[nodiscard]] std::size_t batch_bytes(const Flow& flow) const {
    const bool batched = flow.has_data() && batch_messages_ != 0;
    return batched ? batch_messages_ * flow.message_bytes() : kMaxBatchBytes;
  }

  bool flush() {
    if (BIO_flush(buffer()) == 1) return true;
    if (BIO_should_retry(buffer()) == 0) die("the TLS stream broke");
    return false;
  }

  // While it is on, the kernel sends only full packets.
  void cork(bool on) {
    if (std::exchange(corked_, on) == on) return;
    const int value = on ? 1 : 0;
    setsockopt(socket_, IPPROTO_TCP, TCP_CORK, &value, sizeof(value));
  }

  // libssl takes one piece of memory for a record, so shorter pieces are gathered first.
  Bytes take_record(std::size_t size_bytes) {
    for (std::size_t filled = 0; filled < size_bytes;) {
      const std::span<std::byte> part = out_.next(size_bytes - filled);
      out_.advance(part.size());
      if (part.size() == size_bytes) return part;
      std::memcpy(&gathered_[filled], part.data(), part.size());
      filled += part.size();
    }
    return {gathered_.data(), size_bytes};
  }

  std::unique_ptr<SSL, decltype(&SSL_free)> ssl_{nullptr, SSL_free};
  int socket_;
  std::size_t batch_messages_;
  Flow in_;
  Flow out_;
  bool corked_ = false;
  std::array<std::byte, kRecordBytes> gathered_{};
};

void measure_requests(const FloorArguments& arguments) {
  const bool reading = arguments.mode == "read";
  const std::size_t depth = arguments.depth;
  const std::size_t io_bytes = arguments.io_bytes;
  const auto flow = [&](bool of_requests, bool at_server) {
    if (of_requests == reading) return Flow(reading ? kRequestHeadBytes : kWriteResponseHeadBytes);
    return Flow(reading ? kReadResponseHeadBytes : kRequestHeadBytes, io_bytes,
                at_server ? arguments.volume_bytes : depth * io_bytes, /*scattered=*/at_server);
  };
  // For both ends to be busy, each can have only half of the requests in flight.
  const std::size_t batch_messages =
      std::min(kPacketBytes / (io_bytes + kReadResponseHeadBytes), (depth + 1) / 2);
  const std::array<os::Fd, 2> ends = connect_over_loopback();
  TlsEnd client(ends[0], /*is_server=*/false, batch_messages, flow(false, false),
                flow(true, false));
  TlsEnd server(ends[1], /*is_server=*/true, batch_messages, flow(true, true), flow(false, true));
  for (bool ended = false; !ended;) {
    const bool client_ended = client.handshake();
    ended = server.handshake() && client_ended;
  }

  const std::jthread serving([&](const std::stop_token& stop) {
    must(os::pin_this_thread(arguments.server_cpu));
    while (!stop.stop_requested()) {
      server.receive();
      server.send(server.received());
    }
  });
  must(os::pin_this_thread(arguments.client_cpu));
  std::vector<TimePoint> started(depth, os::now());
  tools::HdrHistogram latencies;
  const auto step = [&] {
    const std::uint64_t before = client.received();
    client.send(before + depth);
    client.receive();
    if (client.received() == before) return before;
    // Each response starts the next request in its place.
    const TimePoint now = os::now();
    for (std::uint64_t done = before; done < client.received(); ++done) {
      latencies.record(now - std::exchange(started[done % depth], now));
    }
    return client.received();
  };
  measure(arguments.duration, step, &latencies);
}

}  // namespace
}  // namespace farblock::bench

int main(int argc, char** argv) {
  namespace bench = farblock::bench;
  const bench::FloorArguments arguments(argc, argv, {"read", "write", "cipher"});
  arguments.mode == "cipher" ? bench::measure_cipher(arguments)
                             : bench::measure_requests(arguments);
}
