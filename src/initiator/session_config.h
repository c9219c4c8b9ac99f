// A caller's addresses and options, checked and completed.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "farblock/fabric.h"
#include "initiator/address.h"
#include "initiator/session.h"

namespace farblock::initiator {

struct SessionConfig {
  std::vector<DiskAddress> addresses;
  DiskOptions disk;  ///< Its name is never empty.
  SessionOptions session;
  std::uint64_t instance = 0;  ///< A random id, which tells this session from others of its name.
  std::string host;            ///< The local host's name.
};

/// Errors: kInvalidArgument.
Result<SessionConfig> make_session_config(const std::vector<std::string>& addresses,
                                          DiskOptions options, SessionOptions session_options = {});
/// The same for addresses that need no parsing.
Result<SessionConfig> complete_session_config(std::vector<DiskAddress> paths, DiskOptions options,
                                              SessionOptions session_options);

/// Opens a fabric domain that reaches all of the addresses. `opened_for` gets the address or scheme
/// that has selected its devices.
Result<fabric::Domain> open_domain(const SessionConfig& config, std::string* opened_for = nullptr);

}  // namespace farblock::initiator
