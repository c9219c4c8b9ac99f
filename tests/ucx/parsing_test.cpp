// What the ucx provider does with bytes from a peer, before UCX or the core sees them.
#include "fabric/providers/ucx/am_receiver.h"
#include "fabric/providers/ucx/checked_blob.h"
#include "fabric/providers/ucx/message.h"
#include "support/testing.h"
#include "ucx/recorder.h"

namespace farblock::fabric::ucx {
namespace {

using Texts = std::vector<std::string>;

std::vector<std::byte> message(std::uint64_t sequence, const Texts& heads,
                               std::uint64_t label = 7) {
  std::string text(text_of(bytes_of(MessageHead{label, sequence})));
  for (const std::string& head : heads) {
    text += text_of(bytes_of(FrameHead{static_cast<std::uint16_t>(head.size()), 0}));
    text += head;
  }
  const Bytes bytes = bytes_of_text(text);
  return {bytes.begin(), bytes.end()};
}

TEST(Seal, opens_only_whole_and_with_its_label) {
  std::vector<std::byte> sealed = seal(1, {42, bytes_of_text("key")});
  ASSERT_TRUE(unseal(1, sealed));
  EXPECT_EQ(unseal(1, sealed)->number, 42U);
  EXPECT_EQ(text_of(unseal(1, sealed)->content), "key");
  EXPECT_FALSE(unseal(2, sealed));
  for (std::size_t at = 0; at < sealed.size(); ++at) {
    EXPECT_FALSE(unseal(1, Bytes(sealed).first(at))) << at;
    for (int bit = 0; bit < 8; ++bit) {
      sealed[at] ^= std::byte{1} << bit;
      EXPECT_FALSE(unseal(1, sealed)) << at;
      sealed[at] ^= std::byte{1} << bit;
    }
  }
  sealed.push_back({});
  EXPECT_FALSE(unseal(1, sealed));
}

TEST(Seal, text_reads_back_and_other_text_gives_nothing) {
  const auto bytes = test::random_bytes(300, 1);
  EXPECT_EQ(from_hex(to_hex(bytes)), bytes);
  EXPECT_TRUE(from_hex("abc").empty());
  EXPECT_TRUE(from_hex("0g").empty());
}

TEST(Inbox, delivers_in_the_order_of_sending) {
  Recorder sink;
  Inbox inbox(sink);
  inbox.receive(message(3, {}), true);
  inbox.receive(message(1, {"c"}), true);
  inbox.receive(message(0, {"a", "b"}), false);
  EXPECT_TRUE(sink.heads.empty());
  inbox.deliver_kept();
  EXPECT_EQ(sink.heads, (Texts{"a", "b", "c"}));
  EXPECT_EQ(inbox.state(), Inbox::State::kOpen);
  inbox.receive(message(2, {"d"}), true);
  EXPECT_EQ(sink.heads.back(), "d");
  EXPECT_EQ(inbox.state(), Inbox::State::kEnded);
}

TEST(Inbox, a_malformed_message_breaks_the_link_and_delivers_nothing) {
  std::vector<std::vector<std::byte>> bad = {
      message(0, {"again"}), message(1'000'000, {"far ahead"}), message(1, {"another link's"}, 8),
      message(1, {std::string(kMaxFrameHeadBytes + 1, 'x')}),
      message(1, Texts(kMessageBytes, "too many"))};
  for (auto cut = message(1, {"cut"}); !cut.empty();) {
    cut.pop_back();
    if (cut.size() != sizeof(MessageHead)) bad.push_back(cut);
  }
  for (const auto& bytes : bad) {
    Recorder sink;
    Inbox inbox(sink);
    inbox.receive(message(0, {"good"}), true);
    inbox.receive(bytes, true);
    inbox.receive(message(1, {"late"}), true);
    EXPECT_EQ(inbox.state(), Inbox::State::kBroken);
    EXPECT_EQ(sink.heads, Texts{"good"});
  }
}

}  // namespace
}  // namespace farblock::fabric::ucx
