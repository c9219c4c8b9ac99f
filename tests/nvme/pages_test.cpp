// The data of Identify and Get Log Page.
#include "nvme/admin_rig.h"
#include "protocol/nvme/nvm_command.h"

namespace farblock::target::nvmf {
namespace {

using Identify = AdminRig;

TEST_F(Identify, the_controller_has_what_linux_requires_over_fabrics) {
  const nvme::Reply data = identify(1);
  EXPECT_EQ(text_at(data, 4, 30), "0123456789abcdef    farblock  ");
  EXPECT_EQ(text_at(data, 768, 29), info_.subsystem_nqn + '\0');
  EXPECT_EQ(number_at(data, 76, 1), 0b1011U);  // Several ports and controllers, and ANA.
  EXPECT_EQ(4096U << number_at(data, 77, 1), nvme::kMaxTransferBytes);
  EXPECT_EQ(number_at(data, 78, 2), info_.id);
  EXPECT_NE(number_at(data, 320, 2), 0U);                       // Keep-alive.
  EXPECT_EQ(number_at(data, 512, 4), 128U << 16 | 0x4466);      // Entries and their sizes.
  EXPECT_EQ(number_at(data, 540, 4), number_at(data, 516, 4));  // MNAN and NN.
  EXPECT_EQ(number_at(data, 525, 1) & 1, 1U);                   // Or it would send no flush.
  EXPECT_EQ(number_at(data, 1792, 4) * 16, 64 + nvme::kMaxInCapsuleBytes);
  EXPECT_EQ(number_at(data, 1796, 4), 1U);
}

TEST_F(Identify, the_controller_offers_nothing_that_it_lacks) {
  const nvme::Reply data = identify(1);
  EXPECT_EQ(number_at(data, 96, 4), 1U);         // Only a keep-alive restarts the timer.
  EXPECT_EQ(number_at(data, 256, 2), 0U);        // No optional admin command.
  EXPECT_EQ(number_at(data, 520, 4), 0b11100U);  // No compare, reservation or fused command.
  EXPECT_EQ(number_at(data, 536, 4), 0x300001U);
  info_.transport = TransportType::kRdma;
  start();
  EXPECT_EQ(number_at(identify(1), 536, 4), 0x100005U);  // Keyed SGLs.
}

TEST_F(Identify, sizes_and_limits_are_in_the_volumes_blocks) {
  for (const std::uint32_t shift : {9, 12, 16}) {
    info_.block_size_bytes = 1 << shift;
    start();
    const nvme::Reply data = identify(0, 1);
    EXPECT_EQ(number_at(data, 0, 8) << shift, state_.size_bytes);
    EXPECT_EQ(number_at(data, 48, 8), state_.size_bytes);
    EXPECT_EQ(number_at(data, 128, 4), shift << 16);
    const nvme::Reply limits = identify(6);
    EXPECT_LE(4096U << number_at(limits, 1, 1) >> shift, 65536U);
    EXPECT_EQ(number_at(limits, 4, 4) << shift, 1U << 30);
  }
}

TEST_F(Identify, write_protection_shows_in_both_structures) {
  EXPECT_EQ(number_at(identify(0, 1), 99, 1), 0U);
  state_.write_protected = true;
  EXPECT_EQ(number_at(identify(0, 1), 99, 1), 1U);
  EXPECT_EQ(number_at(identify(8, 1), 8, 1), 1U);
}

TEST_F(Identify, the_identifiers_are_the_volumes_and_the_owner_learns_that_they_were_seen) {
  const std::string uuid = raw_text_of(nvme::uuid_of(info_.identity));
  identify(1);
  identify(0, 2);
  EXPECT_EQ(calls_, "");
  using namespace std::string_literals;
  EXPECT_EQ(text_at(identify(3, 1), 0, 47),
            "\2\20\0\0"s + uuid + "\3\20\0\0"s + uuid + "\4\1\0\0\0\0\0"s);
  EXPECT_EQ(text_at(identify(0, 1), 104, 16), uuid);
  EXPECT_EQ(calls_, "identified identified ");
}

TEST_F(Identify, there_is_one_namespace) {
  for (const std::uint32_t list : {2, 7}) {
    EXPECT_EQ(number_at(identify(list, 0), 0, 8), 1U);
    EXPECT_EQ(number_at(identify(list, 1), 0, 8), 0U);
    EXPECT_EQ(identify(list, 0xfffffffe).status, kInvalidNamespace);
  }
  for (const std::uint32_t structure : {0, 3, 5, 8}) {
    EXPECT_EQ(identify(structure, 1).status, kOk);
    for (const std::uint32_t nsid : {0U, 2U, 0xffffffff}) {
      EXPECT_EQ(identify(structure, nsid).status, kInvalidNamespace);
    }
  }
}

TEST_F(Identify, a_wrong_structure_command_set_or_length_is_refused) {
  EXPECT_EQ(identify(0x10).status, kInvalidField);
  EXPECT_EQ(run(0x06, 0, {6, 2 << 24}, 4096).status, kInvalidField);
  EXPECT_EQ(run(0x06, 0, {1}, 4092).status, kWrongLength);
}

TEST_F(Identify, a_discovery_controller_has_no_namespace) {
  start_discovery();
  EXPECT_EQ(number_at(identify(1), 111, 1), 2U);
  EXPECT_EQ(number_at(identify(1), 76, 1), 0U);
  EXPECT_EQ(identify(0, 1).status, kInvalidField);
}

using LogPages = AdminRig;

TEST_F(LogPages, the_lists_of_pages_and_features_are_true) {
  for (const int expected_pages : {9, 4}) {
    const nvme::Reply pages = log_page(0x00, 1024);
    const nvme::Reply features = log_page(0x12, 1024);
    int count = 0;
    for (std::uint32_t id = 0; id < 256; ++id) {
      const bool listed = number_at(pages, 4 * id, 4) != 0;
      count += listed;
      EXPECT_EQ(log_page(id, 16).status, listed ? kOk : nvme::Status{0x4109}) << id;
      EXPECT_EQ(get_feature(0x300 | id).status == kOk, number_at(features, 4 * id, 4) != 0) << id;
    }
    EXPECT_EQ(count, expected_pages);
    start_discovery();
  }
}

TEST_F(LogPages, the_list_of_commands_is_true) {
  const nvme::Reply effects = log_page(0x05, 4096);
  for (std::uint32_t opcode = 0; opcode < 256; ++opcode) {
    if (opcode == nvme::Command::kFabrics) continue;
    const auto reply = replies_.find(submit(opcode));
    EXPECT_EQ(reply == replies_.end() || reply->second.status != kInvalidOpcode,
              number_at(effects, 4 * opcode, 4) != 0)
        << opcode;
    nvme::Command command;
    command.opcode = opcode;
    EXPECT_EQ(nvme::decode(command, {}, 9).status != kInvalidOpcode,
              number_at(effects, 1024 + 4 * opcode, 4) != 0)
        << opcode;
  }
}

TEST_F(LogPages, health_has_the_volumes_counters) {
  counts_.operations = {3, 4};
  counts_.bytes = {512'000, 512'001};
  counts_.errors[static_cast<std::size_t>(Errc::kIo)] = 5;
  counts_.errors[static_cast<std::size_t>(Errc::kOutOfRange)] = 6;
  const nvme::Reply page = log_page(0x02, 512);
  for (const auto& [offset, value] :
       std::map<std::size_t, std::uint64_t>{{32, 1}, {48, 2}, {64, 3}, {80, 4}, {160, 5}}) {
    EXPECT_EQ(number_at(page, offset, 8), value) << offset;
  }
}

TEST_F(LogPages, the_ana_group_has_the_paths_state) {
  EXPECT_EQ(number_at(log_page(0x0c, 52), 32, 1), 1U);
  state_.optimized = false;
  const nvme::Reply page = log_page(0x0c, 52);
  EXPECT_EQ(number_at(page, 8, 2), 1U);
  EXPECT_EQ(number_at(page, 16, 4), number_at(identify(0, 1), 92, 4));
  EXPECT_EQ(number_at(page, 20, 4), 1U);
  EXPECT_EQ(number_at(page, 32, 1), 2U);
  EXPECT_EQ(number_at(page, 48, 4), 1U);
  EXPECT_EQ(number_at(log_page(0x10c, 48), 20, 4), 0U);  // Only the groups.
}

TEST_F(LogPages, lengths_and_offsets_are_bounded) {
  EXPECT_EQ(number_at(log_page(0x0c, 4096, 48), 0, 8), 1U);
  EXPECT_EQ(log_page(0x0c, 4, 56).status, kInvalidField);
  EXPECT_EQ(log_page(0x0c, 4, 2).status, kInvalidField);
  EXPECT_EQ(log_page(0x0c, 1 << 20).status, kInvalidField);
  EXPECT_EQ(run(0x02, 0, {0x0c, 0, 0, 1}, 4).status, kInvalidField);
  EXPECT_EQ(run(0x02, 0, {0x0c, 0, 0, 0, 1 << 23}, 4).status, kInvalidField);
  EXPECT_EQ(run(0x02, 0, {0xffff000c, 0xffff}, 0).status, kWrongLength);
}

TEST_F(LogPages, discovery_entries_describe_each_transport) {
  entries_ = {{"disk", TransportType::kTcp, 1, "192.0.2.1", 4420, DiscoveryEntry::Tls::kRequired},
              {std::string(nvme::kDiscoveryNqn), TransportType::kRdma, 2, "2001:db8::1", 1}};
  start_discovery();
  EXPECT_EQ(number_at(log_page(0x70, 16), 8, 8), 2U);
  const nvme::Reply tcp = log_page(0x70, 1024, 1024);
  EXPECT_EQ(number_at(tcp, 0, 8), 0xffff'0001'05'02'01'03U);
  EXPECT_EQ(text_at(tcp, 32, 5), "4420 ");
  EXPECT_EQ(text_at(tcp, 256, 5), std::string("disk") + '\0');
  EXPECT_EQ(text_at(tcp, 512, 10), "192.0.2.1 ");
  EXPECT_EQ(number_at(tcp, 768, 1), 2U);
  const nvme::Reply rdma = log_page(0x70, 1024, 2048);
  EXPECT_EQ(number_at(rdma, 0, 8), 0xffff'0002'04'03'02'01U);
  EXPECT_EQ(number_at(rdma, 768, 3), 0x010101U);
}

TEST_F(LogPages, the_discovery_log_is_the_same_in_parts_of_any_size) {
  for (std::uint16_t port = 1; port < 100; ++port) {
    entries_.push_back({"disk", TransportType::kTcp, port, "192.0.2.1", port});
  }
  start_discovery();
  const std::vector<std::byte> whole = log_page(0x70, 110'000).data;
  ASSERT_EQ(whole.size(), 110'000U);
  for (const std::uint32_t part_bytes : {500, 5500}) {
    std::vector<std::byte> parts;
    for (std::uint32_t offset = 0; offset < whole.size(); offset += part_bytes) {
      const std::vector<std::byte> part = log_page(0x70, part_bytes, offset).data;
      parts.insert(parts.end(), part.begin(), part.end());
    }
    EXPECT_TRUE(parts == whole) << part_bytes;
  }
}

}  // namespace
}  // namespace farblock::target::nvmf
