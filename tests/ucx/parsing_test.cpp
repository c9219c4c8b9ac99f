// What the ucx provider does with bytes from a peer, before UCX or the core sees them.
#include "fabric/providers/ucx/io/am_receiver.h"
#include "fabric/providers/ucx/io/message.h"
#include "fabric/providers/ucx/setup/checked_blob.h"
#include "os/text/lists.h"
#include "support/testing.h"
#include "ucx/recorder.h"

namespace farblock::fabric::ucx {
namespace {

using Texts = std::vector<std::string>;

std::vector<std::byte> message(std::uint64_t sequence, const Texts& heads,
                               std::uint64_t label = 7) {
  std::string text(text_of(bytes_of(MessageHeader{label, sequence})));
  for (const std::string& head : heads) {
    text += text_of(bytes_of(FrameHeader{static_cast<std::uint16_t>(head.size()), 0}));
    text += head;
  }
  const Bytes bytes = bytes_of_text(text);
  return {bytes.begin(), bytes.end()};
}

TEST(CheckedBlobs, opens_only_whole_and_with_its_label) {
  std::vector<std::byte> packed = pack_blob(1, {42, bytes_of_text("key")});
  ASSERT_TRUE(unpack_blob(1, packed));
  EXPECT_EQ(unpack_blob(1, packed)->number, 42U);
  EXPECT_EQ(text_of(unpack_blob(1, packed)->content), "key");
  EXPECT_FALSE(unpack_blob(2, packed));
  for (std::size_t at = 0; at < packed.size(); ++at) {
    EXPECT_FALSE(unpack_blob(1, Bytes(packed).first(at))) << at;
    for (int bit = 0; bit < 8; ++bit) {
      packed[at] ^= std::byte{1} << bit;
      EXPECT_FALSE(unpack_blob(1, packed)) << at;
      packed[at] ^= std::byte{1} << bit;
    }
  }
  packed.push_back({});
  EXPECT_FALSE(unpack_blob(1, packed));
}

TEST(CheckedBlobs, text_reads_back_and_other_text_gives_nothing) {
  const auto bytes = test::random_bytes(300, 1);
  EXPECT_EQ(from_hex(to_hex(bytes)), bytes);
  EXPECT_TRUE(from_hex("abc").empty());
  EXPECT_TRUE(from_hex("0g").empty());
}

TEST(AmReceiver, delivers_in_the_order_of_sending) {
  Recorder events;
  AmReceiver receiver(events);
  receiver.receive(message(3, {}), true);
  receiver.receive(message(1, {"c"}), true);
  receiver.receive(message(0, {"a", "b"}), false);
  EXPECT_TRUE(events.heads.empty());
  receiver.deliver_pending();
  EXPECT_EQ(events.heads, (Texts{"a", "b", "c"}));
  EXPECT_EQ(receiver.state(), AmReceiver::State::kOpen);
  receiver.receive(message(2, {"d"}), true);
  EXPECT_EQ(events.heads.back(), "d");
  EXPECT_EQ(receiver.state(), AmReceiver::State::kEnded);
}

TEST(AmReceiver, a_malformed_message_breaks_the_link_and_delivers_nothing) {
  std::vector<std::vector<std::byte>> bad = {
      message(0, {"again"}), message(1'000'000, {"far ahead"}), message(1, {"another link's"}, 8),
      message(1, {std::string(kMaxFrameHeadBytes + 1, 'x')}),
      message(1, Texts(kMessageBytes, "too many"))};
  for (auto cut = message(1, {"cut"}); !cut.empty();) {
    cut.pop_back();
    if (cut.size() != sizeof(MessageHeader)) bad.push_back(cut);
  }
  for (const auto& bytes : bad) {
    Recorder events;
    AmReceiver receiver(events);
    receiver.receive(message(0, {"good"}), true);
    receiver.receive(bytes, true);
    receiver.receive(message(1, {"late"}), true);
    EXPECT_EQ(receiver.state(), AmReceiver::State::kBroken);
    EXPECT_EQ(events.heads, Texts{"good"});
  }
}

}  // namespace
}  // namespace farblock::fabric::ucx
