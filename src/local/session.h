// A session with a volume that is open in this process.
#pragma once

#include "local/host.h"
#include "local/router.h"

namespace farblock::local {

/// See Host::open_session(). `router` must outlive the session.
Result<std::shared_ptr<initiator::Session>> start_session(
    Router& router, Source source, const DiskOptions& options,
    initiator::SessionOptions session_options);

}  // namespace farblock::local
