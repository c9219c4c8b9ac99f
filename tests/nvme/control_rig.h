// A control plane with an NVMe port, a clock that the test sets, and no worker.
#pragma once

#include <cstring>
#include <map>
#include <set>

#include "protocol/nvme/connect.h"
#include "support/testing.h"
#include "target/control_plane.h"

namespace farblock::target::nvmf {

class ControlRig : public ::testing::Test, private ControlPlane::Effects, private Control::Effects {
 protected:
  // With the bit "do not retry" where it is set.
  static constexpr nvme::Status kAccepted{0}, kBusy{0x181}, kBadParameter{0x4182}, kBadHost{0x4184};
  static constexpr std::uint32_t kEnabled = 0x460001, kShuttingDown = kEnabled | 0x4000;
  static inline const std::string kVolumeNqn = nvme::default_nqn(1);
  static inline const std::string kDiscovery{nvme::kDiscoveryNqn};

  struct Names {
    std::string subsystem = kVolumeNqn;
    std::string host = "nqn.2026-01.org.example:host";
    std::uint32_t keep_alive_ms = 0;
    std::uint16_t queue_id = 0;
    std::uint16_t controller_id = 0xffff;
  };

  ControlRig() {
    control.serve_nvme(settings_, *this);
    add_port(TransportType::kTcp, "127.0.0.1");
    add_volume("v", 1);
  }

  void add_port(TransportType transport, const char* address) {
    const auto id = static_cast<std::uint16_t>(control.nvme->ports().size() + 1);
    control.nvme->add_port({id, transport, test::must(os::parse_ip(address, 4419 + id))});
    pass();
  }
  void add_volume(const std::string& name, std::uint64_t identity) {
    control.volumes.add(
        test::must(exports::ExportedVolume::create({name, std::make_shared<Idle>(identity)})),
        now_);
    pass();
  }
  void set_access(const AccessConfig& access) {
    control.sessions.set_acl(access.acl());
    control.nvme->set_access(access);
    pass();
  }

  /// Advances only at the times that the control plane has asked for.
  void pass(Duration time = {}) {
    const TimePoint end = now_ + time;
    for (TimePoint due = now_; due <= end;) {
      now_ = due;
      due = control.advance(now_);
      ASSERT_GT(due, now_);
      if (saving_.empty() || holds_saves) continue;
      for (const std::uint64_t id : std::exchange(saving_, {})) control.volumes.on_saved(id, {});
      due = now_;
    }
    now_ = end;
  }

  ConnectionId open(std::uint16_t port_id = 1, const char* local = "127.0.0.1",
                    const char* peer = "127.0.0.1", const char* other_user = "") {
    const ConnectionId id{0, ++last_number_};
    const Port& port = control.nvme->ports().at(port_id - 1);
    control.nvme->on_connected(
        id, {port_id, port.transport, test::must(os::parse_ip(local, port.address.port())),
             test::must(os::parse_ip(peer, 40000)), other_user});
    pass();
    return id;
  }
  void finish_closing(ConnectionId id) {
    control.nvme->on_closed(id, "the host has closed it");
    pass();
  }

  /// Empty if the answer has to wait. It is then put into `replies`.
  std::optional<nvme::Reply> send(ConnectionId id, const nvme::Command& command, Bytes data = {}) {
    replies.erase(id);
    control.nvme->on_command(id, command, data);
    pass();
    return replies.contains(id) ? std::optional(replies[id]) : std::nullopt;
  }
  std::optional<nvme::Reply> send_connect(ConnectionId id, const Names& names) {
    std::array<std::byte, 1024> data{};
    std::memcpy(&data[16], &names.controller_id, 2);
    std::memcpy(&data[256], names.subsystem.data(), names.subsystem.size());
    std::memcpy(&data[512], names.host.data(), names.host.size());
    return send(id,
                {.opcode = 0x7f,
                 .nsid = 1,
                 .cdw10 = std::uint32_t{names.queue_id} << 16,
                 .cdw11 = 31,
                 .cdw12 = names.keep_alive_ms},
                data);
  }
  nvme::Status status_of_connect(ConnectionId id, const Names& names) {
    return answered(send_connect(id, names)).status;
  }
  void configure(ConnectionId id, std::uint32_t value) {
    EXPECT_EQ(answered(send(id, {.opcode = 0x7f, .cdw11 = 0x14, .cdw12 = value})).status,
              kAccepted);
  }
  std::uint64_t controller_status(ConnectionId id) {
    return answered(send(id, {.opcode = 0x7f, .nsid = 4, .cdw11 = 0x1c})).result;
  }

  /// An enabled controller's admin queue.
  ConnectionId connect(const Names& names, std::optional<ConnectionId> opened = {}) {
    const ConnectionId id = opened ? *opened : open();
    const nvme::Reply reply = answered(send_connect(id, names));
    EXPECT_EQ(reply.status, kAccepted) << log_text;
    controller_ids[id] = static_cast<std::uint16_t>(reply.result);
    configure(id, kEnabled);
    return id;
  }
  ConnectionId add_queue(ConnectionId admin, std::uint16_t queue_id = 1) {
    const ConnectionId id = open();
    EXPECT_EQ(status_of_connect(id, {.queue_id = queue_id, .controller_id = controller_ids[admin]}),
              kAccepted);
    return id;
  }

  static nvme::Reply answered(const std::optional<nvme::Reply>& reply) {
    EXPECT_TRUE(reply);
    return reply.value_or(nvme::Reply{nvme::Status{0xffff}, 0, {}});
  }
  bool has_logged(const char* words) const { return log_text.find(words) != std::string::npos; }
  exports::VolumeStatus volume_status() const { return control.volumes.status().back(); }

  std::string log_text;
  std::map<ConnectionId, nvme::Reply> replies;
  std::map<ConnectionId, std::uint16_t> controller_ids;
  std::map<ConnectionId, WriteAccess> write_access;
  std::set<ConnectionId> closed;
  std::map<Errc, unsigned> refusals;
  bool holds_saves = false;

 private:
  const Settings settings_{
      .limits = {.sessions = 4},
      .log = [this](LogLevel /*level*/, std::string_view line) { (log_text += line) += '\n'; }};

 protected:
  ControlPlane control{settings_, 1, *this};

 private:
  class Idle final : public volume::Volume {
   public:
    explicit Idle(std::uint64_t identity)
        : info_{.size_bytes = 1 << 20, .is_ram = true, .identity = identity} {}
    [[nodiscard]] const volume::Info& info() const override { return info_; }
    void execute(volume::Request& /*request*/) override { ADD_FAILURE(); }

   private:
    volume::Info info_;
  };

  void complete(ConnectionId id, const nvme::Command& /*command*/, nvme::Reply reply) override {
    replies[id] = std::move(reply);
  }
  void count_under_key(ConnectionId /*id*/, const std::string& /*key_name*/) override {}
  void start_io(ConnectionId id, IoGrant grant) override {
    write_access[id] = grant.access;
    queues_[grant.queue.session].push_back(id);
  }
  void set_write_access(ConnectionId id, WriteAccess access) override { write_access[id] = access; }
  void close(ConnectionId id) override { closed.insert(id); }
  void count_refusal(Errc cause) override { ++refusals[cause]; }
  void close_queues(std::uint64_t session) override {
    closed.insert(queues_[session].begin(), queues_[session].end());
  }
  void session_over() override {}
  void save(const exports::ExportedVolume& volume, const exports::VolumeState& /*state*/) override {
    saving_.push_back(volume.id);
  }
  void run(Job /*job*/) override { ADD_FAILURE(); }
  std::uint64_t random_id() override { return ++last_random_; }
  // The native protocol has no client here.
  void reply(ConnectionId /*id*/, protocol::Control /*reply*/) override { ADD_FAILURE(); }
  void hang_up(ConnectionId /*id*/) override { ADD_FAILURE(); }
  void admit(ConnectionId /*id*/, Result<exports::QueueGrant> /*grant*/) override { ADD_FAILURE(); }

  TimePoint now_;
  std::uint64_t last_number_ = 0;
  std::uint64_t last_random_ = 0;
  std::vector<std::uint64_t> saving_;
  std::map<std::uint64_t, std::vector<ConnectionId>> queues_;
};

}  // namespace farblock::target::nvmf
