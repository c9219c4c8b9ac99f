// A controller, its owner and its host. The numbers and offsets in the tests are the
// specifications', so that they do not share a mistake with the code.
#pragma once

#include <map>
#include <optional>

#include "support/testing.h"
#include "target/nvmf/admin/controller.h"

namespace farblock::target::nvmf {

// With the bit "do not retry".
inline constexpr nvme::Status kOk{0}, kInvalidOpcode{0x4001}, kInvalidField{0x4002},
    kInvalidNamespace{0x400b}, kSequenceError{0x400c}, kWrongLength{0x400f};

inline std::uint64_t number_at(const nvme::Reply& reply, std::size_t offset, std::size_t size) {
  std::uint64_t value = 0;
  while (size-- > 0) value = value << 8 | std::to_integer<unsigned>(reply.data.at(offset + size));
  return value;
}

inline std::string text_at(const nvme::Reply& reply, std::size_t offset, std::size_t size) {
  return std::string(text_of(reply.data).substr(offset, size));
}

class AdminRig : public ::testing::Test, public Controller::Owner {
 protected:
  static constexpr std::uint32_t kCc = 0x14, kCsts = 0x1c;
  static constexpr std::uint32_t kEnable = 0x460001, kShutDown = 0x4000;
  static constexpr std::uint32_t kRetainEvent = 0x8000;

  AdminRig() { start(); }

  void start() {
    controller_.emplace(info_, *this);
    configure(kEnable);
  }
  void start_discovery() {
    info_.subsystem_nqn = nvme::kDiscoveryNqn;
    start();
  }

  std::uint16_t submit(std::uint8_t opcode, std::uint32_t nsid = 0,
                       std::array<std::uint32_t, 5> dwords = {}, std::uint32_t size_bytes = 0) {
    controller_->on_command({opcode,
                             0x40,
                             ++last_id_,
                             nsid,
                             0,
                             0,
                             0,
                             {0, 0x5aULL << 56 | size_bytes},
                             dwords[0],
                             dwords[1],
                             dwords[2],
                             dwords[3],
                             dwords[4],
                             0});
    return last_id_;
  }
  nvme::Reply run(std::uint8_t opcode, std::uint32_t nsid = 0,
                  std::array<std::uint32_t, 5> dwords = {}, std::uint32_t size_bytes = 0) {
    return replies_.at(submit(opcode, nsid, dwords, size_bytes));
  }

  nvme::Reply property(std::uint32_t offset) { return run(0x7f, 4, {offset == 0, offset}); }
  nvme::Status configure(std::uint32_t value) { return run(0x7f, 0, {0, kCc, value}).status; }
  nvme::Reply identify(std::uint32_t structure, std::uint32_t nsid = 0) {
    return run(0x06, nsid, {structure}, 4096);
  }
  nvme::Reply log_page(std::uint32_t page, std::uint32_t size_bytes, std::uint32_t offset = 0) {
    const std::uint32_t dwords = size_bytes / 4 - 1;
    return run(0x02, 0xffffffff, {page | dwords << 16, dwords >> 16, offset}, size_bytes);
  }
  nvme::Reply get_feature(std::uint32_t id) { return run(0x0a, 0, {id}); }
  nvme::Reply set_feature(std::uint32_t id, std::uint32_t value) {
    return run(0x09, 0, {id, value});
  }
  std::uint16_t request_event() { return submit(0x0c); }

  void complete(const nvme::Command& command, nvme::Reply reply) override {
    EXPECT_TRUE(reply.data.empty() || reply.data.size() == command.sgl.length_bytes());
    EXPECT_TRUE(replies_.emplace(command.id, std::move(reply)).second);
  }
  NamespaceState namespace_state() override { return state_; }
  block::IoCounts io_counts() override { return counts_; }
  std::vector<DiscoveryEntry> discovery_entries() override { return entries_; }
  void on_keep_alive() override { calls_ += "keep-alive "; }
  void on_namespace_identified() override { calls_ += "identified "; }
  void on_reset() override { calls_ += "reset "; }
  void on_shutdown() override { calls_ += "shutdown "; }

  ControllerInfo info_{.id = 0x1234,
                       .subsystem_nqn = "nqn.2026-01.com.example:disk",
                       .identity = 0x0123456789abcdef,
                       .host_id = {9},
                       .keep_alive_ms = 5000};
  NamespaceState state_{.size_bytes = 1 << 20};
  block::IoCounts counts_;
  std::vector<DiscoveryEntry> entries_;
  std::string calls_;
  std::map<std::uint16_t, nvme::Reply> replies_;
  std::uint16_t last_id_ = 0;
  std::optional<Controller> controller_;
};

}  // namespace farblock::target::nvmf
