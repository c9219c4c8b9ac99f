// Deletes a pool's images, and removes what deletions and interrupted commands leave behind.
#pragma once

#include <string>

#include "client.h"
#include "volume/rbd/pool_client.h"

namespace farblock::volume::rbd {

/// As RbdPoolClient::unlink() and RbdPoolClient::tidy().
Result<std::string> unlink_image(const Client& client, const std::string& name, RbdCall& call);
Result<std::string> tidy_image(const Client& client, const std::string& id, RbdCall& call);

}  // namespace farblock::volume::rbd
