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

  // Ends the connection, and returns the data of reads of `read_bytes` each.
  Buffer receive_checked_data(std::size_t read_bytes) {
    EXPECT_TRUE(test::eventually([&] {
      receive_more();
      sender.flush();
      return sender.has_sent_all();
    }));
    target.close();
    EXPECT_TRUE(test::eventually([&] {
      receive_more();
      char next = 0;
      return recv(host.fd(), &next, 1, MSG_PEEK) == 0;
    }));
    Buffer data;
    for (Bytes rest = Bytes(received).subspan(sizeof(InitPdu)); !rest.empty();) {
      const DataPdu pdu = take<DataPdu>(rest).value_or(DataPdu{});
      EXPECT_EQ(pdu.offset_bytes, data.size() % read_bytes);
      const Bytes part = rest.subspan(kDigestBytes, pdu.length_bytes);
      rest = rest.subspan(kDigestBytes + part.size());
      EXPECT_EQ(take<Le32>(rest).value_or(0), digest_of(part));
      append(data, part);
      EXPECT_EQ((pdu.common.flags & kLastData) != 0, data.size() % read_bytes == 0);
    }
    return data;
  }

  const net::ListeningSocket listening = must(net::listen_on(must(os::parse_ip("127.0.0.1", 0))));
  net::Stream host = must(net::Stream::connect(listening.address, std::nullopt));
  net::Stream target = accept();
  net::ScratchPool scratch_pool;
  net::SplicePipePool pipes;
  exports::StagingPool staging{must(exports::BuddyAllocator::create(0)),
                               std::make_unique<exports::MemoryRegistration>()};
  std::shared_ptr<exports::StagingQuota> quota = std::make_shared<exports::StagingQuota>(staging);
  net::SocketSet sockets{must(os::Epoll::create())};
  Outboxes outboxes{sockets};
  Sender sender{target, scratch_pool, pipes, outboxes};
  Buffer volume = Buffer(kReadBytes);
  exports::MemoryRegistration ram;
  Buffer received;
};

// The first read fits into the outbox. The second fills it, and goes on through the send buffer.
TEST_F(NvmeTcpSender, the_digests_of_ram_reads_fit_their_bytes_though_the_volume_changes) {
  sender.queue_init_response(kBothDigests);
  sender.flush();
  Request read = read_of(ram, 0);
  ASSERT_TRUE(sender.send_data(read, false));
  std::memset(volume.data(), 1, volume.size());
  read.id = 1;
  ASSERT_FALSE(sender.send_data(read, false)) << "the socket should be full";
  std::memset(volume.data(), 2, volume.size());
  // It must keep its memory while its PDUs wait for the socket.
  outboxes.close_idle();
  outboxes.close_idle();
  bool taken = false;
  ASSERT_TRUE(test::eventually([&] {
    receive_more();
    sender.flush();
    taken = taken || sender.send_data(read, false);
    return taken && sender.has_sent_all();
  }));

  const Buffer data = receive_checked_data(kReadBytes);
  ASSERT_EQ(data.size(), 2 * kReadBytes);
  EXPECT_TRUE(std::ranges::equal(Bytes(data).first(kReadBytes), Buffer(kReadBytes)));
  EXPECT_EQ(data[kReadBytes], std::byte{1});
  EXPECT_EQ(data.back(), std::byte{2});
}

TEST_F(NvmeTcpSender, staged_data_with_a_digest_outlives_its_buffer_and_its_idle_outbox) {
  constexpr std::size_t kSizeBytes = 56 * kKiB;
  sender.queue_init_response(kBothDigests);
  sender.flush();
  staging.registration->memory = staging.allocator.memory();
  for (const int fill : {1, 2}) {
    const exports::StagingQuota::Buffer buffer = quota->allocate(kSizeBytes);
    Request read = read_of(*staging.registration, buffer.offset_bytes);
    read.length_bytes = kSizeBytes;
    read.buffer = buffer.handle;
    std::memset(read.data().data(), fill, kSizeBytes);
    ASSERT_TRUE(sender.send_data(read, false));
    ASSERT_EQ(read.buffer, buffer.handle);
    quota->free(buffer.handle);
    sender.flush();
    outboxes.close_idle();
    outboxes.close_idle();
  }
  Buffer expected(kSizeBytes, std::byte{1});
  expected.resize(2 * kSizeBytes, std::byte{2});
  EXPECT_TRUE(receive_checked_data(kSizeBytes) == expected);
}

TEST_F(NvmeTcpSender, an_outbox_reuses_room_only_when_the_host_reuses_a_later_id) {
  constexpr std::size_t kPduBytes = Outbox::kBytes / 4;
  Outbox& outbox = sender.outbox;
  std::byte* const first = outbox.take(1, kPduBytes);
  ASSERT_NE(first, nullptr);
  ASSERT_NE(outbox.take(2, kPduBytes), nullptr);
  ASSERT_NE(outbox.take(3, kPduBytes), nullptr);
  outbox.on_command(4);
  EXPECT_EQ(outbox.take(4, kPduBytes), nullptr);
  outbox.on_command(2);
  EXPECT_EQ(outbox.take(2, kPduBytes), first);
  EXPECT_NE(outbox.take(1, kPduBytes), nullptr);
  EXPECT_EQ(outbox.take(5, kPduBytes), nullptr);
}

TEST_F(NvmeTcpSender, only_a_few_outboxes_have_memory_and_idle_ones_give_it_up) {
  std::list<Outbox> others;
  while (others.size() < Outboxes::kMaxOpen) {
    ASSERT_NE(others.emplace_back(outboxes, sender.buffer).take(0, kKiB), nullptr);
  }
  outboxes.close_idle();
  EXPECT_FALSE(sender.outbox.has_room(kKiB));
  outboxes.close_idle();
  EXPECT_TRUE(sender.outbox.has_room(kKiB));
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
