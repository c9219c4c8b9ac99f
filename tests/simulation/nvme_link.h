// A simulated NVMe transport on one worker, under the real Connection and IoQueue.
#pragma once

#include <map>

#include "simulation/nvme_wire.h"
#include "target/nvmf/io_queue.h"

namespace farblock::simulation {

class NvmeLink;
/// One worker's, by ConnectionId::number.
using NvmeLinks = std::map<std::uint64_t, NvmeLink*>;

target::nvmf::Port nvme_port(std::uint16_t id);

class NvmeLink final : public target::nvmf::Connection {
 public:
  using Request = target::nvmf::Request;

  /// It is in `links` for as long as it lives.
  NvmeLink(target::nvmf::Server& server, Network& network, std::shared_ptr<NvmeWire> wire,
           NvmeLinks& links);
  ~NvmeLink() override { links_.erase(id().number); }

  /// Returns whether there was any work.
  bool poll();
  [[nodiscard]] Application& application() const { return *wire_->application; }

  std::uint64_t session = 0;  ///< Of its grant, for the model.

  // For its IoQueue, which describes them.
  static constexpr bool kCpuCopies = true;
  bool send_data(Request& read);
  bool fetch_data(Request& write);
  static bool can_tear_sector(const Request& /*write*/) { return true; }
  bool has_room() { return network_.has_room(socket_); }
  void send_completion(Request& request, const nvme::Completion& completion);
  static void submit() {}
  void wake() const { socket_.process->stir(); }
  static bool has_sent_all() { return true; }

 private:
  Result<> start() override { return {}; }
  void abort() override;
  void send_reply(const nvme::Command& command, const nvme::Completion& completion,
                  std::vector<std::byte> data) override;
  std::unique_ptr<target::nvmf::IoPath> create_io(
      const target::nvmf::IoGrant& grant, std::shared_ptr<exports::StagingQuota> staging) override;

  void take(const NvmeWire::Capsule& capsule);
  void send(NvmeWire::Answer answer);

  Network& network_;
  const std::shared_ptr<NvmeWire> wire_;
  Socket& socket_;
  NvmeLinks& links_;
  target::nvmf::IoQueue<NvmeLink>* queue_ = nullptr;
  std::map<std::uint16_t, Request*> fetching_;  // By the command's id.
  std::vector<std::byte> read_data_;
  bool must_report_close_ = false;
};

}  // namespace farblock::simulation
