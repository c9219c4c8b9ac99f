#include "simulation/nvme_link.h"

namespace farblock::simulation {
namespace {

target::nvmf::ConnectionInfo info_of(const NvmeWire& wire) {
  const target::nvmf::Port port = nvme_port(wire.port_id);
  return {port.id, port.transport, port.address, port.address};
}

}  // namespace

target::nvmf::Port nvme_port(std::uint16_t id) {
  return {id, target::nvmf::TransportType::kTcp, os::parse_ip("127.0.0.1", id).value()};
}

NvmeLink::NvmeLink(target::nvmf::Server& server, Network& network, std::shared_ptr<NvmeWire> wire,
                   NvmeLinks& links)
    : Connection(server, info_of(*wire)),
      network_(network),
      wire_(std::move(wire)),
      socket_(*wire_->host_end->peer),
      links_(links) {
  links_[id().number] = this;
}

bool NvmeLink::poll() {
  const bool had_input = !wire_->capsules.empty() && !is_closing();
  while (!wire_->capsules.empty() && !is_closing() && socket_.process->alive()) {
    take(wire_->capsules.front());
    wire_->capsules.pop_front();
  }
  // What has arrived gets a turn before the end of the connection is noticed.
  if (socket_.closed && (!had_input || !socket_.process->alive())) close("it broke");
  if (!std::exchange(must_report_close_, false)) return had_input;
  network_.close(socket_);
  on_transport_closed();
  return true;
}

void NvmeLink::take(const NvmeWire::Capsule& capsule) {
  if (capsule.is_late_data) {
    Request& write = *fetching_.extract(capsule.command.id).mapped();
    std::ranges::copy(capsule.data, write.data().begin());
    queue_->on_data_fetched(write);
  } else if (queue_ != nullptr && nvme::is_read_or_write(capsule.command)) {
    queue_->start(capsule.command, capsule.data);
  } else {
    on_command(capsule.command, capsule.data);
  }
}

void NvmeLink::send(NvmeWire::Answer answer) {
  send_on(network_, socket_, wire_, wire_->answers, std::move(answer));
}

bool NvmeLink::send_data(Request& read) {
  read_data_.assign(read.data().begin(), read.data().end());
  return true;
}

bool NvmeLink::fetch_data(Request& write) {
  if (!has_room()) return false;
  fetching_[write.id] = &write;
  send({.completion = {.command_id = write.id}, .asks_for_data = true});
  return true;
}

void NvmeLink::send_completion(Request& request, const nvme::Completion& completion) {
  if (request.buffer != exports::StagingQuota::kNoBuffer) queue_->free_buffer(request.buffer);
  send({completion, std::exchange(read_data_, {})});
}

void NvmeLink::send_reply(const nvme::Command& /*command*/, const nvme::Completion& completion,
                          std::vector<std::byte> data) {
  send({completion, std::move(data)});
}

void NvmeLink::abort() {
  must_report_close_ = true;
  wake();
}

std::unique_ptr<target::nvmf::IoPath> NvmeLink::create_io(
    const target::nvmf::IoGrant& grant, std::shared_ptr<exports::StagingQuota> staging) {
  auto queue = std::make_unique<target::nvmf::IoQueue<NvmeLink>>(*this, grant, std::move(staging));
  queue_ = queue.get();
  return queue;
}

}  // namespace farblock::simulation
