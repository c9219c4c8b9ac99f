// Makes a blank image or a clone under a hidden name.
#pragma once

#include <memory>
#include <optional>

#include "client.h"
#include "volume/rbd/pool_client.h"

namespace farblock::volume::rbd {

/// As RbdPoolClient::begin().
Result<std::unique_ptr<RbdDraft>> begin_draft(const std::shared_ptr<const Client>& client,
                                              const RbdPoolClient::NewImage& image,
                                              const std::optional<RbdPoolClient::Origin>& origin,
                                              RbdCall& call);

}  // namespace farblock::volume::rbd
