// NQNs, the identifiers of a subsystem, and the Connect command.
#include "protocol/nvme/names.h"

#include <set>

#include "protocol/nvme/connect.h"
#include "support/testing.h"

namespace farblock::nvme {
namespace {

TEST(Names, an_identity_gives_the_names_that_hosts_have_stored) {
  EXPECT_EQ(default_nqn(0x0123456789abcdef),
            "nqn.2014-08.org.nvmexpress:uuid:01234567-fa4b-810c-9d15-6b0189abcdef");
  EXPECT_EQ(serial_of(0xabc), "0000000000000abc");
  EXPECT_OK(check_subsystem_nqn(default_nqn(1)));
}

TEST(Names, every_bit_of_an_identity_is_in_its_uuid) {
  std::set<Uuid> uuids = {uuid_of(0)};
  for (int bit = 0; bit < 64; ++bit) uuids.insert(uuid_of(std::uint64_t{1} << bit));
  EXPECT_EQ(uuids.size(), 65U);
}

TEST(Names, a_wrong_nqn_of_a_subsystem_is_refused_with_the_reason) {
  const std::string longest = "nqn.2026-12.com.example:" + std::string(199, 'x');
  EXPECT_OK(check_subsystem_nqn(longest));
  EXPECT_OK(check_subsystem_nqn("nqn.2026-01.com.example"));
  for (const auto& [nqn, reason] : std::initializer_list<std::pair<std::string, const char*>>{
           {"", "empty"},
           {longest + "x", "this one has 224"},
           {"nqn.2026-01.com.example:a b", "space"},
           {"nqn.2026-01.com.example:a\n", "control"},
           {"nqn.2026-01.com.example:a,b", "comma"},
           {"nqn.2026-01.com.example:é", "ASCII"},
           {"disk1", "as in nqn."},
           {"nqn.2026-13.com.example:a", "month"},
           {"nqn.2026-01.", "domain"},
           {"nqn.2026-01.:a", "domain"},
           {std::string(kDiscoveryNqn), "discovery"},
           {"nqn.2014-08.org.nvmexpress:uuid:1234", "UUID"}}) {
    EXPECT_TRUE(test::failed_with(check_subsystem_nqn(nqn), Errc::kInvalidArgument, reason)) << nqn;
  }
}

TEST(Names, a_host_may_have_any_name_without_spaces_and_control_characters) {
  EXPECT_OK(check_host_nqn("hôte-1"));
  EXPECT_FALSE(check_host_nqn("a\x1b[2J"));
}

class ConnectParsing : public ::testing::Test {
 protected:
  ConnectParsing() {
    data_[15] = 7;
    data_[16] = data_[17] = '\xff';
    data_.replace(256, 4, "disk");
    data_.replace(512, 4, "host");
  }
  auto parse() { return parse_connect(command_, bytes_of_text(data_)); }
  // What "Connect Invalid Parameters" points at.
  std::uint64_t wrong_field() {
    const Reply reply = parse().error().reply;
    EXPECT_EQ(reply.status, Status{0x4182});
    return reply.result;
  }

  Command command_{.opcode = Command::kFabrics, .nsid = 1, .sgl = {}, .cdw11 = 31};
  std::string data_ = std::string(1024, '\0');
};

TEST_F(ConnectParsing, it_gives_the_names_and_ids) {
  const ConnectData parsed = parse().value();
  EXPECT_EQ(parsed.subsystem_nqn, "disk");
  EXPECT_EQ(parsed.host_nqn, "host");
  EXPECT_EQ(parsed.host_id[15], 7);
  EXPECT_EQ(parsed.controller_id, ConnectData::kAnyController);
}

TEST_F(ConnectParsing, a_name_that_does_not_end_is_pointed_at) {
  data_.replace(512, 512, 512, 'x');
  EXPECT_EQ(wrong_field(), 0x10200U);
  data_.replace(256, 256, 256, 'x');
  EXPECT_EQ(wrong_field(), 0x10100U);
}

TEST_F(ConnectParsing, a_queue_has_2_to_128_entries) {
  for (const std::uint32_t last_entry : {0, 128, 0xffff}) {
    command_.cdw11 = last_entry;
    EXPECT_EQ(wrong_field(), 44U);
  }
  command_.cdw11 = 127;
  EXPECT_TRUE(parse());
}

TEST_F(ConnectParsing, only_an_io_queue_names_its_controller) {
  data_[17] = 1;
  EXPECT_EQ(wrong_field(), 0x10010U);
  command_.cdw10 = 1 << 16;
  EXPECT_EQ(parse().value().controller_id, 0x1ff);
}

TEST_F(ConnectParsing, short_data_and_an_unknown_format_are_refused) {
  data_.pop_back();
  EXPECT_EQ(parse().error().reply.status, Status{0x400f});
  command_.cdw10 = 1;
  EXPECT_EQ(parse().error().reply.status, Status{0x4180});
}

}  // namespace
}  // namespace farblock::nvme
