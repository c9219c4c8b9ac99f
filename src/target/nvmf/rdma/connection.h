// One NVMe queue on one RDMA connection.
#pragma once

#include <deque>
#include <optional>

#include "protocol/nvme/rdma_capsule.h"
#include "protocol/nvme/rdma_connect.h"
#include "target/nvmf/io_queue.h"
#include "target/nvmf/rdma/poll_group.h"

namespace farblock::target::nvmf::rdma {

/// RAM volume or staging memory, as DomainRegions::nvme has it for this transport.
struct PinnedMemory final : exports::MemoryRegistration {
  std::unique_ptr<api::Registration> registration;
};

/// Thread: its group's.
class RdmaConnection final : public Connection, public api::Owner {
 public:
  /// `wanted` is what the request's private data asks for.
  RdmaConnection(RdmaPollGroup& group, std::uint16_t port_id, std::unique_ptr<api::Request> request,
                 nvme::rdma::QueueRequest wanted);

  void on_event(const api::Event& event);

  // IoQueue describes these.
  static constexpr bool kCpuCopies = false;
  bool send_data(Request& request);
  bool fetch_data(Request& request);
  void send_completion(Request& request, const nvme::Completion& completion);
  [[nodiscard]] bool can_tear_sector(const Request& /*request*/) const { return tears_blocks_; }
  [[nodiscard]] bool has_room() const { return sender_->has_room(); }
  [[nodiscard]] bool has_sent_all() { return sender_->confirm_all(); }
  void submit() { sender_->submit(); }
  void wake() { group_.wake(); }

 private:
  /// A command other than a write, whose data is being read from the host.
  struct Gathering {
    nvme::Command command;
    std::vector<std::byte> data;
  };

  Result<> start() override;
  void abort() override;
  void send_reply(const nvme::Command& command, const nvme::Completion& completion,
                  std::vector<std::byte> data) override;
  std::unique_ptr<IoPath> create_io(const IoGrant& grant,
                                    std::shared_ptr<exports::StagingQuota> staging) override;

  void on_capsule(Bytes message);
  void on_other_command(const nvme::rdma::Capsule& capsule);
  /// Returns false if it has refused the command.
  bool check_connect(const nvme::Command& command);
  void refuse(const nvme::Command& command, const nvme::Reply& reply, std::string_view why);
  void on_done(Token token);
  void on_parameters_gathered();
  void on_channel_failed();
  void on_channel_closed();
  void submit_soon();
  [[nodiscard]] std::uint32_t key_of(const Request& request) const;

  RdmaPollGroup& group_;
  const nvme::rdma::QueueRequest wanted_;
  const bool isolated_;  // All data is copied through the channel's buffer.
  const std::unique_ptr<api::Channel> channel_;
  api::Accepted accepted_;
  std::optional<Sender> sender_;  // Once it is accepted.
  IoQueue<RdmaConnection>* queue_ = nullptr;
  bool tears_blocks_ = false;
  std::deque<Gathering> gathering_;  // Their reads end in this order.
  std::uint64_t commands_ = 0;
  std::uint64_t commands_with_data_ = 0;
  os::IntrusiveList<RdmaConnection>::Entry to_submit_{this};
};

}  // namespace farblock::target::nvmf::rdma
