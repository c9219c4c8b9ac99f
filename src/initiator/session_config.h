// A caller's addresses and options, checked and completed.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "farblock/fabric.h"
#include "initiator/address.h"
#include "initiator/session.h"

namespace farblock::initiator {

/// What a session starts with.
struct SessionConfig {
  std::vector<DiskAddress> addresses;
  DiskOptions disk;  ///< With a name.
  SessionOptions session;
  std::uint64_t instance = 0;
  std::string host;  ///< This one's name.
};

/// Errors: kInvalidArgument.
Result<SessionConfig> make_session_config(const std::vector<std::string>& addresses,
                                          DiskOptions options, SessionOptions session_options = {});

/// One that reaches all of the config's addresses.
Result<fabric::Domain> open_domain(const SessionConfig& config);

}  // namespace farblock::initiator
