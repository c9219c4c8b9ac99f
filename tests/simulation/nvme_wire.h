// One NVMe queue's connection. It carries whole capsules, so no transport's framing is simulated.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "protocol/nvme/command.h"
#include "simulation/model.h"
#include "simulation/network.h"

namespace farblock::simulation {

inline constexpr std::uint16_t kNvmePorts = 3;

struct NvmeWire {
  struct Capsule {
    nvme::Command command;
    std::vector<std::byte> data;
    bool is_late_data = false;  ///< For a command that was sent earlier.
  };
  struct Answer {
    nvme::Completion completion;
    std::vector<std::byte> data;
    bool asks_for_data = false;
  };

  Application* application = nullptr;
  std::uint16_t port_id = 0;
  Socket* host_end = nullptr;
  // These have arrived.
  std::deque<Capsule> capsules;
  std::deque<Answer> answers;
};

/// Has `message` appear in `inbox`, which must live as long as `wire`.
template <typename Message>
void send_on(Network& network, Socket& from, const std::shared_ptr<NvmeWire>& wire,
             std::deque<Message>& inbox, Message message) {
  if (from.closed) return;
  network.transmit(from, [wire, &inbox, &to = *from.peer, sent = std::move(message)] {
    inbox.push_back(sent);
    to.process->stir();
  });
}

}  // namespace farblock::simulation
