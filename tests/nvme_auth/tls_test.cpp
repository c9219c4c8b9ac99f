// The TLS handshake, with OpenSSL's client as the host.
#include <openssl/err.h>
#include <sys/socket.h>

#include "keys.h"
#include "os/fd.h"
#include "support/testing.h"
#include "target/nvmf/auth/tls_handshake.h"

namespace farblock::target::nvmf {
namespace {

struct HostPsk {
  std::string identity;
  std::string hex;
};

const std::string kVersion0 = "NVMe0R01 " + kHostNqn + " " + kDiskNqn;
const std::string kVersion1 = "NVMe1R01 " + kHostNqn + " " + kDiskNqn + " ";
const std::string kOldDigest = "2JWZhvLcZYL+xv8y09FhuwGR1WGOqDtxtYpRiUDI/fg=";

// What libnvme's own code derives from key 0's NVMeTLSkey.
const std::array<HostPsk, 5> kRealPsks{{
    // 1.16.
    {kVersion1 + "gNy+0CWXEFRIt0lg/zzoTJOxYnxqYbxH3sguGmA4k9Q=",
     "e9c4a66046704a8ead78dc3c5a324c8ea5df008043b86fb7f7cfbb56886f9db4"},
    {kVersion0, "b83c22373685c9e68823227b07cde7bbe6970cb2076313fdd9865f090f15a684"},
    // 1.13.
    {kVersion1 + kOldDigest, "d25f1c6ad1e160f991aba4356a2609553aa0d130e6a7a09cc547d45476742a9d"},
    {kVersion0, "760d1e3bb662dfc82b1267f08e305390da2887d7529ec184d16ff0ff57a0a8eb"},
    // 1.8.
    {kVersion1 + kOldDigest, "147214f23b27ad484d5ac5793b07ae24bd5214c3692b54f929c993833081fe49"},
}};

KeyRing ring_of(const std::vector<NamedKey>& keys) {
  KeyRing ring;
  test::must(ring.replace(keys));
  return ring;
}

std::array<os::Fd, 2> socket_pair() {
  std::array<int, 2> ends{};
  EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends.data()), 0);
  return {os::Fd(ends[0]), os::Fd(ends[1])};
}

struct TlsLink {
  TlsLink(const KeyRing& keys, HostPsk host_psk)
      : psk(std::move(host_psk)),
        target(sockets[0].get(),
               make_tls_handshake(keys, [this](TlsPeer peer) { peers.push_back(std::move(peer)); }),
               pool) {
    SSL_set_fd(host.get(), sockets[1].get());
    SSL_set_app_data(host.get(), this);
    SSL_set_psk_client_callback(host.get(), give_psk);
    SSL_set_connect_state(host.get());
  }

  static unsigned give_psk(SSL* ssl, const char* /*hint*/, char* identity, unsigned identity_room,
                           unsigned char* out, unsigned room) {
    const HostPsk& psk = static_cast<TlsLink*>(SSL_get_app_data(ssl))->psk;
    psk.identity.copy(identity, identity_room);
    std::size_t size_bytes = 0;
    OPENSSL_hexstr2buf_ex(out, room, &size_bytes, psk.hex.c_str(), '\0');
    return size_bytes;
  }

  Result<bool> shake() {
    Result<bool> ended = false;
    for (int round = 0; round < 4 && ended && !*ended; ++round) {
      SSL_do_handshake(host.get());
      ERR_clear_error();
      ended = target.handshake();
    }
    return ended;
  }

  // Takes it out of the socket.
  std::string hello() {
    SSL_do_handshake(host.get());
    std::string record(4096, '\0');
    record.resize(std::max<ssize_t>(0, read(sockets[0].get(), record.data(), record.size())));
    return record;
  }

  Result<bool> feed(const std::string& bytes) {
    EXPECT_EQ(write(sockets[1].get(), bytes.data(), bytes.size()), std::ssize(bytes));
    return target.handshake();
  }

  HostPsk psk;
  std::array<os::Fd, 2> sockets = socket_pair();
  std::vector<TlsPeer> peers;
  net::ScratchPool pool;
  net::Tls target;
  std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)> context{SSL_CTX_new(TLS_client_method()),
                                                            SSL_CTX_free};
  net::SslPtr host{SSL_new(context.get()), SSL_free};
};

TEST(HostTls, accepts_what_each_release_of_libnvme_derives) {
  const KeyRing keys = ring_of(numbered_keys(3));
  for (const HostPsk& psk : kRealPsks) {
    TlsLink link(keys, psk);
    ASSERT_TRUE(test::must(link.shake())) << psk.hex;
    ASSERT_EQ(link.peers.size(), 1U);
    EXPECT_EQ(link.peers[0].key.name, "key0");
    EXPECT_EQ(link.peers[0].host_nqn, kHostNqn);
    EXPECT_EQ(link.peers[0].subsystem_nqn, kDiskNqn);
  }
}

TEST(HostTls, finds_the_key_among_as_many_as_a_target_can_have) {
  TlsLink link(ring_of(numbered_keys(kMaxKeys)), kRealPsks[3]);
  ASSERT_TRUE(test::must(link.shake()));
  EXPECT_EQ(link.peers.at(0).key.name, "key0");
}

TEST(HostTls, explains_each_refusal) {
  const auto refused = [](const KeyRing& keys, const HostPsk& psk, std::string_view words) {
    TlsLink link(keys, psk);
    EXPECT_TRUE(test::failed_with(link.shake(), Errc::kAccessDenied, words)) << psk.identity;
    EXPECT_TRUE(link.peers.empty());
  };
  const KeyRing keys = ring_of(numbered_keys(1));
  const std::string hex = kRealPsks[1].hex;
  refused(KeyRing(), kRealPsks[0], "the target has no key");
  refused(ring_of({{"other", numbered_key(1)}}), kRealPsks[0], "none of the target's keys");
  refused(keys, {kRealPsks[0].identity, hex}, "none of the target's keys");
  refused(keys, {kVersion0 + "2", hex}, "none of the target's keys");
  refused(keys, {"NVMe0R01 nqn.\xff " + kDiskNqn, hex}, "host nqn.\\xff belongs");
  for (const std::string& identity :
       {kVersion1, kVersion0 + " x", "NVMe0R02" + kVersion0.substr(8),
        "NVMe0G01" + kVersion0.substr(8), std::string("NVMe0R01 a\nb c"), std::string(128, 'a')}) {
    refused(keys, {identity, hex}, "offers no TLS key");
  }
}

TEST(HostTls, a_replayed_hello_proves_nothing) {
  const KeyRing keys = ring_of(numbered_keys(1));
  TlsLink link(keys, kRealPsks[0]);
  EXPECT_FALSE(test::must(link.feed(TlsLink(keys, kRealPsks[0]).hello())));
  EXPECT_TRUE(link.peers.empty());
}

TEST(HostTls, takes_a_hello_byte_by_byte_and_no_damaged_one) {
  const KeyRing keys = ring_of(numbered_keys(1));
  TlsLink link(keys, kRealPsks[0]);
  const std::string hello = link.hello();
  for (const char byte : hello) ASSERT_FALSE(test::must(link.feed({byte})));
  EXPECT_TRUE(test::must(link.shake()));

  // The record's header is not authenticated. Each later byte is, and is refused or waited on.
  for (std::size_t at = SSL3_RT_HEADER_LENGTH; at < hello.size(); ++at) {
    TlsLink other(keys, kRealPsks[0]);
    std::string damaged = hello;
    damaged[at] ^= 0x41;
    EXPECT_FALSE(other.feed(damaged).value_or(false));
    char answer = 0;
    EXPECT_FALSE(read(other.sockets[1].get(), &answer, 1) == 1 && answer != SSL3_RT_ALERT) << at;
  }
}

TEST(HostTls, refuses_a_hello_that_claims_to_be_huge) {
  TlsLink link(ring_of(numbered_keys(1)), kRealPsks[0]);
  EXPECT_TRUE(test::failed_with(link.feed(std::string("\x16\x03\x01\x40\0\x01\x01\0\0", 9)),
                                Errc::kProtocol, "too long"));
}

// Linux's host would drop the connection at either.
TEST(HostTls, sends_no_ticket_and_no_key_update) {
  TlsLink link(ring_of(numbered_keys(1)), kRealPsks[0]);
  ASSERT_TRUE(test::must(link.shake()));
  static int messages = 0;
  SSL_set_msg_callback(link.host.get(), [](int, int, int type, const void*, std::size_t, SSL*,
                                           void*) { messages += type == SSL3_RT_HANDSHAKE; });
  // More than the records after which farblock's own connections update their key.
  for (int record = 0; record < 17000; ++record) {
    char byte = 'x';
    iovec piece{&byte, 1};
    ASSERT_EQ(link.target.send({&piece, 1}).size_bytes, 1U);
    ASSERT_EQ(SSL_read(link.host.get(), &byte, 1), 1);
  }
  EXPECT_EQ(messages, 0);
}

}  // namespace
}  // namespace farblock::target::nvmf
