#include "net/tls/tls_bio.h"

#include "net/stream.h"

namespace farblock::net {

BIO* TlsBio::create_bio() {
  static BIO_METHOD* const method = [] {
    BIO_METHOD* made = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "farblock");
    if (made == nullptr) return made;
    BIO_meth_set_read_ex(made, [](BIO* bio, char* to, std::size_t wanted, std::size_t* given) {
      TlsBio& self = *static_cast<TlsBio*>(BIO_get_data(bio));
      *given = std::min(wanted, self.in.bytes().size());
      self.wants_input = *given == 0;
      if (self.wants_input) {
        BIO_set_retry_read(bio);
        return 0;
      }
      BIO_clear_retry_flags(bio);
      std::memcpy(to, self.in.bytes().data(), *given);
      self.in.drop(*given);
      return 1;
    });
    // Tls::send() makes sure of room first, so only a last alert can find none.
    BIO_meth_set_write_ex(made, [](BIO* bio, const char* from, std::size_t size, std::size_t* put) {
      Queue& queue = static_cast<TlsBio*>(BIO_get_data(bio))->out;
      BIO_clear_retry_flags(bio);
      if (size > queue.room() || !queue.memory.acquire()) return 0;
      std::memcpy(queue.memory.data() + queue.end, from, size);
      queue.end += size;
      *put = size;
      return 1;
    });
    BIO_meth_set_ctrl(made, [](BIO* /*bio*/, int command, long /*number*/, void* /*pointer*/) {
      return command == BIO_CTRL_FLUSH ? 1L : 0L;
    });
    return made;
  }();
  BIO* bio = method != nullptr ? BIO_new(method) : nullptr;
  if (bio != nullptr) {
    BIO_set_data(bio, this);
    BIO_set_init(bio, 1);
  }
  return bio;
}

std::size_t TlsBio::fetch(std::size_t max_bytes) {
  if (receive_error != 0) return 0;
  if (!in.memory.acquire()) {
    receive_error = ENOMEM;
    return 0;
  }
  iovec room{in.memory.data() + in.end, std::min(max_bytes, in.room())};
  const IoResult io = receive_plain(socket, {&room, 1});
  receive_error = io.error;
  in.end += io.size_bytes;
  in.drop(0);
  return io.size_bytes;
}

bool TlsBio::flush() {
  if (out.empty()) return true;
  iovec all{out.bytes().data(), out.bytes().size()};
  const IoResult io = send_plain(socket, {&all, 1});
  if (io.error != 0) send_error = io.error;
  out.drop(io.size_bytes);
  return out.empty();
}

}  // namespace farblock::net
