// The two ends of a TLS stream on a loopback socket, with no link above them.
#include <netinet/in.h>
#include <netinet/tcp.h>

#include "fabric/fixture.h"
#include "fabric/providers/tcp/tls_handshake.h"

namespace farblock::fabric::tcp {
namespace {

using test::must;

class TlsStream : public ::testing::Test {
 protected:
  void SetUp() override {
    ASSERT_OK(ring.replace({{"a", key_number(1)}}));
    os::Fd accepted;
    ASSERT_TRUE(test::eventually([&] {
      accepted = os::Fd(accept4(listening.socket.get(), nullptr, nullptr, SOCK_NONBLOCK));
      return static_cast<bool>(accepted);
    }));
    server.emplace(must(net::Stream::adopt(std::move(accepted))));
    client.secure(std::make_unique<net::Tls>(client.fd(),
                                             std::make_unique<TlsHandshake>(clients_side), pool));
    server->secure(std::make_unique<net::Tls>(server->fd(),
                                              std::make_unique<TlsHandshake>(servers_side), pool));
    bool client_ended = false;
    ASSERT_TRUE(test::eventually([&] {
      client_ended = client_ended || must(client.handshake());
      return must(server->handshake());
    }));
  }

  /// Offers the rest of `data` to the client, and returns how much it took.
  std::size_t send_more() {
    iovec rest{data.data() + sent_bytes, data.size() - sent_bytes};
    const net::IoResult io = client.send({&rest, rest.iov_len != 0 ? 1U : 0U});
    EXPECT_EQ(io.error, 0);
    sent_bytes += io.size_bytes;
    return io.size_bytes;
  }

  /// Takes all that has reached the server.
  void receive_more() {
    while (received_bytes < copy.size()) {
      iovec rest{copy.data() + received_bytes, copy.size() - received_bytes};
      const net::IoResult io = server->receive({&rest, 1});
      receive_error = io.error;
      if (io.size_bytes == 0) return;
      received_bytes += io.size_bytes;
    }
  }

  [[nodiscard]] bool client_is_corked() const {
    int on = 1;
    socklen_t size = sizeof(on);
    EXPECT_EQ(getsockopt(client.fd(), IPPROTO_TCP, TCP_CORK, &on, &size), 0);
    return on != 0;
  }

  void fix_buffer_sizes(int size_bytes) const {
    EXPECT_EQ(setsockopt(client.fd(), SOL_SOCKET, SO_SNDBUF, &size_bytes, sizeof(int)), 0);
    EXPECT_EQ(setsockopt(server->fd(), SOL_SOCKET, SO_RCVBUF, &size_bytes, sizeof(int)), 0);
  }

  KeyRing ring;
  PskAuthenticator clients_side{"tcp", key_number(1)};
  PskAuthenticator servers_side{"tcp", ring};
  net::ScratchPool pool;
  const net::ListeningSocket listening = must(net::listen_on(must(os::parse_ip("127.0.0.1", 0))));
  net::Stream client = must(net::Stream::connect(listening.address, std::nullopt));
  std::optional<net::Stream> server;

  std::vector<std::byte> data = test::random_bytes(3 * kMiB + 5, 1);
  std::vector<std::byte> copy = std::vector<std::byte>(data.size());
  std::size_t sent_bytes = 0;
  std::size_t received_bytes = 0;
  int receive_error = 0;
};

// A cork that stayed would hold the last bytes back for 200 ms.
TEST_F(TlsStream, a_long_send_arrives_whole_and_leaves_no_cork) {
  ASSERT_TRUE(test::eventually([&] {
    send_more();
    EXPECT_FALSE(client_is_corked());
    receive_more();
    return received_bytes == data.size();
  }));
  EXPECT_TRUE(copy == data);
}

TEST_F(TlsStream, a_send_that_fills_the_socket_leaves_no_cork_and_goes_on_later) {
  fix_buffer_sizes(128 * kKiB);
  while (send_more() != 0) EXPECT_FALSE(client_is_corked());
  ASSERT_LT(sent_bytes, data.size());
  ASSERT_TRUE(test::eventually([&] {
    receive_more();
    send_more();
    return received_bytes == data.size();
  }));
  EXPECT_TRUE(copy == data);
}

TEST_F(TlsStream, no_byte_of_a_damaged_record_reaches_the_destination) {
  data.resize(1000);
  ASSERT_EQ(send_more(), data.size());
  // Takes the record out of the socket, and sends it again with one bit of its tag flipped.
  std::array<char, 1000 + 22> record{};
  ASSERT_TRUE(test::eventually([&] {
    return recv(server->fd(), record.data(), record.size(), MSG_PEEK) == std::ssize(record);
  }));
  ASSERT_EQ(recv(server->fd(), record.data(), record.size(), 0), std::ssize(record));
  record.back() ^= 1;
  ASSERT_EQ(send(client.fd(), record.data(), record.size(), 0), std::ssize(record));

  ASSERT_TRUE(test::eventually([&] {
    receive_more();
    return receive_error != 0;
  }));
  EXPECT_EQ(receive_error, EBADMSG);
  EXPECT_EQ(received_bytes, 0U);
  EXPECT_TRUE(copy == std::vector<std::byte>(copy.size()));
}

}  // namespace
}  // namespace farblock::fabric::tcp
