#include "service/nvme_offer.h"

#include "os/text/lists.h"
#include "os/text/shell.h"

namespace farblock::service {

std::vector<std::string> NvmeOffer::connect_commands() const {
  return texts_of(addresses, [this](const target::nvmf::Address& address) {
    return fmt::format("nvme connect -t {} -a {} -s {} -n {}",
                       address.transport == target::nvmf::TransportType::kTcp ? "tcp" : "rdma",
                       os::shell_word(address.host), address.port, os::shell_word(nqn));
  });
}

Json NvmeOffer::json() const {
  if (nqn.empty() || addresses.empty()) return {};
  return Json::object(
      {{"nqn", nqn},
       {"addresses", Json::array(texts_of(addresses, &target::nvmf::Address::to_string))},
       {"connect", Json::array(connect_commands())},
       {"needs_secrets", needs_secrets}});
}

}  // namespace farblock::service
