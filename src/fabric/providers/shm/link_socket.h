// Lets a borrower start I/O that can outlive its process.
#pragma once

#include "farblock/fabric.h"

namespace farblock::fabric::shm {

/// The socket of an endpoint that has not closed, or -1 if it is not on shm. The peer leaves memory
/// that was borrowed alone until it is given back or this socket is closed. So I/O on that memory
/// may outlive this process, if the kernel keeps the socket open until the I/O has ended.
int socket_of(const Endpoint& endpoint);

}  // namespace farblock::fabric::shm
