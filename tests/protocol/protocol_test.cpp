// The block protocol's bytes, which can never change, and its checks.
#include "block/range.h"
#include "os/error.h"
#include "protocol/native/control.h"
#include "protocol/native/io.h"
#include "protocol/native/listing.h"
#include "protocol/native/pool.h"
#include "support/testing.h"

namespace farblock::protocol {
namespace {

using test::failed_with;
using test::must;

std::string hex(Bytes bytes) {
  std::string text;
  for (const std::byte byte : bytes) text += fmt::format("{:02x}", static_cast<unsigned>(byte));
  return text;
}

TEST(Wire, messages_have_the_documented_bytes) {
  EXPECT_EQ(hex(bytes_of(Hello{.role = 2, .session = 3, .depth = 4})),
            "46424c4b01000200000000000000000003000000000000000400000000000000");
  EXPECT_EQ(hex(bytes_of(Request{block::Op::kWrite, Request::kForceUnitAccess, 2, 3, 4, 5})),
            "010102000300000004000000000000000500000000000000");
  EXPECT_EQ(hex(bytes_of(Segment{1, 2, 3})), "01000000020000000300000000000000");
  EXPECT_EQ(hex(bytes_of(Response{1, 2, 0, 3})), "01000000020000000300000000000000");
  Control attach{.step = Step::kAttach, .sequence = 7, .text = "A"};
  attach.set_body(Attach{1, 2, Attach::kAgain, 0});
  EXPECT_EQ(hex(bytes_of(attach.head())), "02000000070000001800000000000000");
  EXPECT_EQ(hex(attach.payload()), "01000000000000000200000000000000040000000000000041");
}

TEST(Hello, may_grow_but_not_be_cut) {
  const Hello hello{.features = UINT64_MAX};
  std::vector<std::byte> bytes(bytes_of(hello).begin(), bytes_of(hello).end());
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_TRUE(failed_with(parse_hello(Bytes(bytes).first(size)), Errc::kProtocol)) << size;
  }
  bytes.resize(100);
  EXPECT_OK(parse_hello(bytes));
  bytes[4] = std::byte{2};
  EXPECT_TRUE(failed_with(parse_hello(Bytes(bytes).first(6)), Errc::kUnsupported, "version 2"));
}

TEST(Control, comes_back_as_it_was_sent_with_its_text_cut_to_fit) {
  Control sent{Step::kQuery, Errc::kBusy, 9, {}, std::string(2 * kMaxControlBytes, 'x')};
  sent.set_body(Attached{1, 2, 3, 4});
  const Control got = must(Control::parse(bytes_of(sent.head()), sent.payload()));
  EXPECT_EQ(got.status, Errc::kBusy);
  EXPECT_EQ(got.sequence, 9U);
  EXPECT_EQ(got.body_as<Attached>().value().failed_syncs, 4U);
  EXPECT_FALSE(got.body_as<VolumeDescriptor>());
  EXPECT_EQ(got.text, std::string(kMaxControlBytes - sizeof(Attached), 'x'));
  EXPECT_TRUE(failed_with(Control::parse(bytes_of(sent.head()), {}), Errc::kProtocol));
}

TEST(Request, is_checked_without_overflow) {
  constexpr std::uint64_t kSize = 1 << 30;
  const auto checked = [](block::Op kind, std::uint64_t offset, std::uint64_t length,
                          bool writable = true) {
    const Errc form = check(Request{kind, 0, 0, 0, offset, length});
    if (form != Errc::kOk) return form;
    return block::check_range(kind, offset, length, {kSize, 4096, writable}, kMaxRequestBytes);
  };
  EXPECT_OK(checked(block::Op::kRead, kSize - 4096, 4096, false));
  EXPECT_OK(checked(block::Op::kFlush, 1, 1, false));
  EXPECT_OK(checked(block::Op::kDiscard, 0, kSize));
  EXPECT_EQ(checked(block::Op::kRead, kSize, 4096), Errc::kOutOfRange);
  EXPECT_EQ(checked(block::Op::kWriteZeroes, 8192, UINT64_MAX - 4095), Errc::kOutOfRange);
  EXPECT_EQ(checked(block::Op::kWrite, 512, 4096), Errc::kInvalidArgument);
  EXPECT_EQ(checked(block::Op::kWrite, 0, kMaxRequestBytes + 4096), Errc::kInvalidArgument);
  EXPECT_EQ(checked(block::Op::kDiscard, 0, 4096, false), Errc::kReadOnly);
  EXPECT_EQ(checked(block::Op{5}, 0, 0), Errc::kUnsupported);
  EXPECT_EQ(check(Request{block::Op::kRead, 4, 0, 0, 0, 0}), Errc::kUnsupported);
}

const VolumeDescriptor kDescriptor{4096, 1, 512, 0, 4096, 1, 1, 1, 1, 0};

TEST(Listing, a_full_page_fits_a_message_and_comes_back_whole) {
  Listing sent;
  for (char letter = 'a'; sent.add({std::string(kMaxNameBytes, letter), kDescriptor});) ++letter;
  const Control reply = sent.reply();
  EXPECT_EQ(hex(Bytes(reply.body).first(8)), "0d00300001000000");
  const Listing got =
      must(Listing::parse(must(Control::parse(bytes_of(reply.head()), reply.payload())), ""));
  EXPECT_TRUE(got.more);
  ASSERT_EQ(got.volumes.size(), 13U);
  EXPECT_EQ(got.volumes.back().name, std::string(kMaxNameBytes, 'm'));
}

TEST(Listing, a_page_that_is_cut_short_or_would_not_advance_is_refused) {
  const Control good = Listing{{{"a", kDescriptor}, {"b", kDescriptor}}}.reply();
  EXPECT_OK(Listing::parse(good, ""));
  EXPECT_TRUE(failed_with(Listing::parse(good, "a"), Errc::kProtocol));
  EXPECT_TRUE(failed_with(Listing::parse(Listing{{}, true}.reply(), ""), Errc::kProtocol));
  for (const char* names : {"", "a/", "a/b", "b/a/", "a/a/", "a//", "a/b\n/"}) {
    Control wrong = good;
    wrong.text = names;
    EXPECT_TRUE(failed_with(Listing::parse(wrong, ""), Errc::kProtocol)) << names;
  }
  for (Control cut = good; !cut.body.empty();) {
    cut.body.pop_back();
    EXPECT_TRUE(failed_with(Listing::parse(cut, ""), Errc::kProtocol)) << cut.body.size();
  }
}

TEST(Listing, a_full_page_with_the_most_nvme_listeners_comes_back_whole) {
  const std::string longest = "nvme+rdma://[" + std::string(45 + 16, 'f') + "]:65535";
  Listing sent{.nvme_listeners = {Listing::kMaxNvmeListeners, {longest, true}}};
  sent.nvme_listeners.back().is_wildcard = false;
  ASSERT_TRUE(sent.add({"a", kDescriptor, ""}));
  for (char letter = 'b';
       sent.add({std::string(kMaxNameBytes, letter), kDescriptor, std::string(223, letter)});) {
    ++letter;
  }
  const Control reply = sent.reply();
  const Listing got =
      must(Listing::parse(must(Control::parse(bytes_of(reply.head()), reply.payload())), ""));
  ASSERT_EQ(got.volumes.size(), 3U);
  EXPECT_EQ(got.volumes.front().nqn, "");
  EXPECT_EQ(got.volumes.back().nqn, std::string(223, 'c'));
  ASSERT_EQ(got.nvme_listeners.size(), Listing::kMaxNvmeListeners);
  EXPECT_EQ(got.nvme_listeners.front().address, longest);
  EXPECT_TRUE(got.nvme_listeners.front().is_wildcard);
  EXPECT_FALSE(got.nvme_listeners.back().is_wildcard);
}

TEST(Listing, nvme_lines_that_are_cut_short_or_hold_control_characters_are_refused) {
  Control page = Listing{{{"a", kDescriptor, "nqn.a"}}, false, {{"nvme+tcp://h:1", true}}}.reply();
  EXPECT_EQ(page.text, "a/nvme+tcp://h:1 *\n\nnqn.a\n");
  for (const char* text :
       {"a/h", "a/h\n", "a/h\n\n", "a/h\n\nnqn", "a/h\x1b\n\nn\n", "a/h\n\n\r\n"}) {
    page.text = text;
    EXPECT_TRUE(failed_with(Listing::parse(page, ""), Errc::kProtocol)) << text;
  }
}

TEST(Listing, a_full_page_with_details_fits_a_large_reply_and_comes_back_whole) {
  Listing sent{.nvme_listeners = {{"nvme+tcp://h:1"}},
               .has_details = true,
               .pool = ListedPool{1, std::nullopt, true, std::string(9999, 'p')}};
  const std::string origin(kMaxNameBytes, 'o');
  for (int number = 100000; sent.add({std::to_string(number), kDescriptor, "nqn.a", 7, std::nullopt,
                                      true, true, false, origin});) {
    ++number;
  }
  const Control reply = sent.reply();
  EXPECT_EQ(reply.payload().size(), sent.size_bytes);
  EXPECT_GT(sent.size_bytes, kMaxLargeReplyBytes - 512);
  EXPECT_TRUE(
      failed_with(Control::parse(bytes_of(reply.head()), reply.payload()), Errc::kProtocol));
  const Listing got = must(Listing::parse(
      must(Control::parse(bytes_of(reply.head()), reply.payload(), kMaxLargeReplyBytes)), ""));
  ASSERT_EQ(got.volumes.size(), sent.volumes.size());
  const ListEntry& last = got.volumes.back();
  EXPECT_TRUE(got.more && last.in_pool && last.is_snapshot && !last.may_attach && !last.free_bytes);
  EXPECT_EQ(last.used_bytes, 7U);
  EXPECT_EQ(last.origin, origin);
  EXPECT_EQ(last.nqn, "nqn.a");
  EXPECT_EQ(got.pool.value().problem.size(), Listing::kMaxProblemBytes);
}

TEST(PoolOutcome, is_refused_if_it_is_cut_short_or_its_origin_is_no_name) {
  PoolOutcome sent{true, {.volumes = {{"a", kDescriptor}}, .has_details = true}};
  sent.listing.volumes.front().origin = "b";
  Control reply = sent.reply();
  reply.step = Step::kCreate;
  EXPECT_TRUE(must(PoolOutcome::parse(reply)).changed);
  reply.body.back() = std::byte{'\n'};
  for (; !reply.body.empty(); reply.body.pop_back()) {
    EXPECT_TRUE(failed_with(PoolOutcome::parse(reply), Errc::kProtocol)) << reply.body.size();
  }
}

TEST(PoolRequest, is_refused_with_a_path_a_missing_line_or_an_unknown_flag) {
  const PoolRequest sent{Step::kCreate, "a",  "b",    1,     2,  true,
                         false,         true, {3, 4}, {"r"}, {}, {"h"}};
  Control request = must(sent.encode());
  EXPECT_EQ(request.text, "a\nb\nr\nh\n");
  EXPECT_EQ(must(PoolRequest::parse(request)), sent);
  request.text = "a\nb\nr\nh";
  EXPECT_TRUE(failed_with(PoolRequest::parse(request), Errc::kProtocol));
  for (const char* text : {"../a\nb\nr\nh\n", "a\n/b\nr\nh\n", "\nb\nr\nh\n", "a\nb\n\x1b\nh\n"}) {
    request.text = text;
    EXPECT_TRUE(failed_with(PoolRequest::parse(request), Errc::kInvalidArgument)) << text;
  }
  request.set_body(PoolRequestBody{.flags = 8});
  EXPECT_TRUE(failed_with(PoolRequest::parse(request), Errc::kUnsupported));
}

TEST(Names, are_short_and_printable) {
  EXPECT_TRUE(is_initiator_name("host:/run/vm.sock"));
  EXPECT_FALSE(is_volume_name("a/b"));
  for (const std::string& name : {std::string(), std::string("a\n"), std::string(256, 'a')}) {
    EXPECT_FALSE(is_initiator_name(name));
  }
}

}  // namespace
}  // namespace farblock::protocol
