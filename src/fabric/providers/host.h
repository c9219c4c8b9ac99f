// What providers ask about this machine.
#pragma once

#include "net/host.h"

namespace farblock::fabric {

using net::first_word_in;
using net::interface_addresses;
using net::interface_with;
using net::InterfaceAddress;
using net::local_address_of;
using net::local_address_towards;
using net::memlock_limit_bytes;
using net::with_port;

}  // namespace farblock::fabric
