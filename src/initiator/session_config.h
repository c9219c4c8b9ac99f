// A caller's addresses and options, checked and completed.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "farblock/fabric.h"
#include "initiator/address.h"
#include "initiator/native/session.h"

namespace farblock::initiator {

/// What a session starts with.
struct Plan {
  std::vector<DiskAddress> addresses;
  DiskOptions disk;  ///< With a name.
  SessionOptions session;
  std::uint64_t instance = 0;
  std::string host;  ///< This one's name.
};

/// Errors: kInvalidArgument.
Result<Plan> make_plan(const std::vector<std::string>& addresses, DiskOptions options,
                       SessionOptions session_options = {});

/// One that reaches all of the plan's addresses.
Result<fabric::Domain> open_domain(const Plan& plan);

}  // namespace farblock::initiator
