// The parts of net/rdma that the provider is built on.
#pragma once

#include "net/rdma/cm/cm_listener.h"
#include "net/rdma/event_loop.h"
#include "net/rdma/queues/queue_pair.h"
#include "net/rdma/queues/send_queue_accounting.h"

namespace farblock::fabric::verbs {

using net::rdma::ByteRing;
using net::rdma::check_region_size;
using net::rdma::CmEvent;
using net::rdma::CmId;
using net::rdma::CmListener;
using net::rdma::CompletionQueue;
using net::rdma::CqReservation;
using net::rdma::describe_gid;
using net::rdma::Device;
using net::rdma::DeviceSet;
using net::rdma::EpollRegistration;
using net::rdma::kLastWqeWait;
using net::rdma::mtu_bytes;
using net::rdma::Owned;
using net::rdma::PinnedBuffer;
using net::rdma::pinning_error;
using net::rdma::ProtectionDomain;
using net::rdma::QueuePair;
using net::rdma::ReadDepths;
using net::rdma::ReceivePool;
using net::rdma::RemoteAccess;
using net::rdma::send_depth_for;
using net::rdma::SendCost;
using net::rdma::SendLimits;
using net::rdma::SendQueueAccounting;
using net::rdma::WorkTag;

}  // namespace farblock::fabric::verbs
