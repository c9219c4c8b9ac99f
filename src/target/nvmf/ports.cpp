#include "target/nvmf/ports.h"

#include "os/error.h"

namespace farblock::target::nvmf {

Result<> Ports::open(const std::vector<std::string>& addresses, const KeyRing& keys,
                     const fabric::DomainOptions& options) {
  for (const std::string& text : addresses) {
    const auto address = Address::parse(text);
    FARBLOCK_TRY(address);
    const auto resolved = os::resolve(address->host, address->port);
    if (!resolved) return fail(resolved.error(), "cannot listen on {}", text);
    ports_.push_back(
        {static_cast<std::uint16_t>(ports_.size() + 1), address->transport, resolved->front()});
  }
  for (const Port& first : ports_) {
    std::shared_ptr<Transport>& transport = transports_[static_cast<std::size_t>(first.transport)];
    if (transport) continue;
    TransportSetup setup{{}, keys, options};
    for (const Port& port : ports_) {
      if (port.transport == first.transport) setup.addresses.push_back(port.address);
    }
    auto opened = open_transport(first.transport, setup);
    if (!opened) return fail(opened.error(), "cannot listen on {}", to_string(first));
    transport = std::move(*opened);
  }
  return {};
}

Result<Port> Ports::listen_on_next(os::Loop& loop, ChooseServer choose) {
  Port& port = ports_[listeners_.size()];
  auto listener =
      transports_[static_cast<std::size_t>(port.transport)]->listen(port, loop, std::move(choose));
  FARBLOCK_TRY(listener);
  port.address = listeners_.emplace_back(std::move(*listener))->address();
  return port;
}

std::string to_string(const Port& port) {
  return fmt::format("{}://{}", scheme_of(port.transport), port.address.to_string());
}

}  // namespace farblock::target::nvmf
