// What a host cannot bring about at will: each way to split its bytes, and a full socket.
#include "support/testing.h"
#include "target/nvmf/tcp/receiver.h"
#include "target/nvmf/tcp/sender.h"

namespace farblock::target::nvmf::tcp {
namespace {

using namespace nvme::tcp;
using test::must;
using Buffer = std::vector<std::byte>;

constexpr Format kBothDigests{kHeaderDigest | kDataDigest};

void append(Buffer& to, Bytes bytes) { to.insert(to.end(), bytes.begin(), bytes.end()); }

// With both digests, and with padding before the data.
template <typename Header>
void append_pdu(Buffer& to, PduType type, Header header, Bytes data, bool damaged = false) {
  constexpr std::uint8_t kStart = 96;
  header.common = {type, kHeaderDigest | kDataDigest, sizeof(Header), kStart,
                   static_cast<std::uint32_t>(kStart + data.size() + kDigestBytes)};
  append(to, bytes_of(header));
  append(to, bytes_of(Le32(digest_of(bytes_of(header)))));
  to.resize(to.size() + kStart - sizeof(Header) - kDigestBytes);
  append(to, data);
  append(to, bytes_of(Le32(digest_of(data) + (damaged ? 1 : 0))));
}

class RecordedHost final : private Receiver::Events {
 public:
  void feed(Bytes bytes) {
    while (!bytes.empty() && !receiver_.is_stopped()) {
      const Receiver::ReadPlan plan = receiver_.plan_read();
      const std::size_t before = bytes.size();
      for (const iovec& iov : std::span(plan.iovecs).first(plan.count)) {
        const std::size_t size_bytes = std::min(iov.iov_len, bytes.size());
        std::memcpy(iov.iov_base, bytes.data(), size_bytes);
        bytes = bytes.subspan(size_bytes);
      }
      receiver_.consume(before - bytes.size());
      std::ranges::fill(std::span(shared_).first(kKiB), std::byte{0xee});  // As a neighbour would.
    }
  }

  std::string events;

 private:
  void on_initialized(const Format& /*format*/) override { events += "init;"; }
  void on_capsule(const nvme::Command& /*command*/, Bytes data, bool intact) override {
    events += fmt::format("capsule {} {};", text_of(data), intact);
  }
  Checked<std::byte*> place_data(const DataPdu& /*pdu*/, std::uint32_t data_bytes) override {
    placed_.assign(data_bytes, {});
    return placed_.data();
  }
  void on_data(const DataPdu& /*pdu*/, bool intact) override {
    events += fmt::format("data {} {};", text_of(placed_), intact);
  }
  void on_terminated(const TerminationPdu& /*pdu*/) override { events += "terminated;"; }
  void on_fault(const Fault& fault, Bytes /*header*/) override { events += fault.why; }

  Buffer shared_ = Buffer(Receiver::kSharedBufferBytes);
  Buffer placed_;
  Receiver receiver_{*this, shared_.data()};
};

TEST(NvmeTcp, the_digest_is_crc32c_and_can_be_continued) {
  EXPECT_EQ(digest_of(bytes_of_text("123456789")), 0xe3069283);
  EXPECT_EQ(digest_of(bytes_of_text("6789"), digest_of(bytes_of_text("12345"))), 0xe3069283);
}

TEST(NvmeTcp, pdus_are_the_same_however_their_bytes_are_split) {
  Buffer stream;
  append(stream, bytes_of(InitPdu{.common = {PduType::kInitRequest, 0, 128, 0, 128},
                                  .digests = kBothDigests.digests}));
  append_pdu(stream, PduType::kCommand, CommandPdu{}, bytes_of_text("first..."));
  append_pdu(stream, PduType::kHostData, DataPdu{}, bytes_of_text("second.."), true);
  append_pdu(stream, PduType::kHostData, DataPdu{}, bytes_of_text("third..."));
  append_pdu(stream, PduType::kCommand, CommandPdu{}, bytes_of_text("fourth.."), true);
  for (std::size_t step = 1; step <= stream.size(); ++step) {
    RecordedHost host;
    for (std::size_t at = 0; at < stream.size(); at += step) {
      host.feed(Bytes(stream).subspan(at, std::min(step, stream.size() - at)));
    }
    ASSERT_EQ(host.events,
              "init;capsule first... true;data second.. false;data third... true;"
              "capsule fourth.. false;")
        << "in steps of " << step;
  }
}

class NvmeTcpSender : public ::testing::Test {
 protected:
  static constexpr std::size_t kReadBytes = nvme::kMaxTransferBytes;

  void SetUp() override {
    constexpr int kSocketBytes = 128 * kKiB;
    ASSERT_EQ(setsockopt(target.fd(), SOL_SOCKET, SO_SNDBUF, &kSocketBytes, sizeof(int)), 0);
    ASSERT_EQ(setsockopt(host.fd(), SOL_SOCKET, SO_RCVBUF, &kSocketBytes, sizeof(int)), 0);
    sender.buffer.set_staging(quota);
    ram.memory = volume;
  }

  net::Stream accept() const {
    EXPECT_TRUE(os::wait_readable(listening.socket.get(), std::chrono::seconds(30)));
    return must(net::Stream::adopt(must(os::accept_connection(listening.socket.get()))));
  }

  static Request read_of(const exports::MemoryRegistration& memory, std::size_t offset_bytes) {
    Request read;
    read.local = &memory;
    read.local_offset_bytes = offset_bytes;
    read.length_bytes = kReadBytes;
    return read;
  }

  void receive_more() {
    Buffer more(256 * kKiB);
    iovec room{more.data(), more.size()};
    append(received, Bytes(more).first(host.receive({&room, 1}).size_bytes));
  }

  const net::ListeningSocket listening = must(net::listen_on(must(os::parse_ip("127.0.0.1", 0))));
  net::Stream host = must(net::Stream::connect(listening.address, std::nullopt));
  net::Stream target = accept();
  net::ScratchPool scratch_pool;
  net::SplicePipePool pipes;
  exports::StagingPool staging{must(exports::BuddyAllocator::create(0)),
                               std::make_unique<exports::MemoryRegistration>()};
  std::shared_ptr<exports::StagingQuota> quota = std::make_shared<exports::StagingQuota>(staging);
  Sender sender{target, scratch_pool, pipes};
  Buffer volume = Buffer(kReadBytes);
  exports::MemoryRegistration ram;
  Buffer received;
};

TEST_F(NvmeTcpSender, the_digests_of_a_ram_read_fit_its_bytes_though_the_volume_changes) {
  sender.queue_init_response(kBothDigests);
  sender.flush();
  Request read = read_of(ram, 0);
  ASSERT_FALSE(sender.send_data(read, false)) << "the socket should be full";
  std::memset(volume.data(), 1, volume.size());
  bool taken = false;
  ASSERT_TRUE(test::eventually([&] {
    receive_more();
    sender.flush();
    taken = taken || sender.send_data(read, false);
    return taken && sender.has_sent_all();
  }));
  target.close();
  ASSERT_TRUE(test::eventually([&] {
    receive_more();
    char next = 0;
    return recv(host.fd(), &next, 1, MSG_PEEK) == 0;
  }));

  Buffer data;
  for (Bytes rest = Bytes(received).subspan(sizeof(InitPdu)); !rest.empty();) {
    const DataPdu pdu = take<DataPdu>(rest).value_or(DataPdu{});
    ASSERT_EQ(pdu.offset_bytes, data.size());
    const Bytes part = rest.subspan(kDigestBytes, pdu.length_bytes);
    rest = rest.subspan(kDigestBytes + part.size());
    ASSERT_EQ(take<Le32>(rest).value_or(0), digest_of(part));
    EXPECT_EQ((pdu.common.flags & kLastData) != 0, rest.empty());
    append(data, part);
  }
  ASSERT_EQ(data.size(), kReadBytes);
  EXPECT_NE(data.front(), data.back());
}

TEST_F(NvmeTcpSender, a_staging_buffer_is_held_until_it_is_sent_or_dropped) {
  staging.registration->memory = staging.allocator.memory();
  const auto send_whole_quota = [&] {
    const exports::StagingQuota::Buffer buffer = quota->allocate(kReadBytes);
    ASSERT_NE(buffer.handle, exports::StagingQuota::kNoBuffer);
    Request read = read_of(*staging.registration, buffer.offset_bytes);
    read.buffer = buffer.handle;
    ASSERT_TRUE(sender.send_data(read, false));
    sender.flush();
    EXPECT_EQ(quota->allocate(kKiB).handle, exports::StagingQuota::kNoBuffer);
  };
  send_whole_quota();
  ASSERT_TRUE(test::eventually([&] {
    receive_more();
    sender.flush();
    return sender.has_sent_all();
  }));
  send_whole_quota();
  sender.buffer.drop();
  EXPECT_NE(quota->allocate(kReadBytes).handle, exports::StagingQuota::kNoBuffer);
}

TEST_F(NvmeTcpSender, a_host_that_takes_no_bytes_for_the_timeout_fails_the_stream) {
  target.fail_after_silence(std::chrono::milliseconds(50));
  sender.queue_data(0, volume, false);
  ASSERT_TRUE(test::eventually([&] {
    sender.flush();
    return sender.buffer.error() != 0;
  }));
  EXPECT_EQ(sender.buffer.error(), ETIMEDOUT);
}

}  // namespace
}  // namespace farblock::target::nvmf::tcp
