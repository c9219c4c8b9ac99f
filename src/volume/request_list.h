// A first-in, first-out list of requests, linked through the requests themselves.
#pragma once

#include "os/intrusive_list.h"
#include "volume/volume.h"

namespace farblock::volume {

using RequestList = os::IntrusiveFifo<Request>;

}  // namespace farblock::volume
