// Prints the structs and numbers that two processes must agree on, for tests/golden/layouts.txt.
// The labels are not C++ names, so that renaming a type or a field leaves the output as it is.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "fabric/auth/psk_authenticator.h"
#include "fabric/core/wire.h"
#include "fabric/providers/shm/layout.h"
#include "fabric/providers/shm/ring.h"
#include "fabric/providers/tcp/wire.h"
#include "fabric/providers/ucx/io/message.h"
#include "fabric/providers/verbs/wire.h"
#include "farblock/fabric.h"
#include "protocol/native/control.h"
#include "protocol/native/extents.h"
#include "protocol/native/history.h"
#include "protocol/native/io.h"
#include "protocol/native/listing.h"
#include "protocol/native/pool.h"
#include "protocol/native/view.h"

namespace farblock {
namespace {

template <typename T>
void print_bytes(std::string_view label, const T& value) {
  const auto* first = reinterpret_cast<const unsigned char*>(&value);
  fmt::print("{}: {:02x}\n", label, fmt::join(first, first + sizeof(T), ""));
}

template <typename... T>
void print_numbers(std::string_view label, T... values) {
  fmt::print("{}: {}\n", label, fmt::join(std::vector{static_cast<std::uint64_t>(values)...}, " "));
}

void print_block_control() {
  using namespace protocol;
  print_numbers("status", Errc::kOk, Errc::kInvalidArgument, Errc::kQueueFull, Errc::kTimedOut,
                Errc::kDisconnected, Errc::kCancelled, Errc::kRefused, Errc::kNotFound,
                Errc::kAccessDenied, Errc::kOutOfRange, Errc::kReadOnly, Errc::kNoSpace, Errc::kIo,
                Errc::kUnsupported, Errc::kProtocol, Errc::kBusy, Errc::kNoResources, Errc::kFenced,
                Errc::kDataLost, Errc::kTruncated);
  print_bytes("block hello", Hello{.role = 1, .features = 2, .session = 3, .depth = 4});
  print_numbers("block roles", Role::kControl, Role::kQueue);
  print_numbers("block features", kFeatureHistory);
  print_numbers("block steps", Step::kQuery, Step::kAttach, Step::kDrain, Step::kDetach,
                Step::kList, Step::kResize, Step::kGrown, Step::kMark);
  print_numbers("block control limits", kMaxNameBytes, kMaxControlBytes);
  print_bytes("block control header",
              ControlHeader{.step = 1, .status = 2, .sequence = 3, .body_bytes = 4});
  print_bytes("block list request", ListRequest{.flags = ListRequest::kWithNvme});
  print_bytes("block volume", VolumeDescriptor{.size_bytes = 1,
                                               .identity = 2,
                                               .block_size_bytes = 3,
                                               .flags = 4,
                                               .max_request_bytes = 5,
                                               .max_segments = 6,
                                               .max_queues = 7,
                                               .max_depth = 8,
                                               .max_regions = 9});
  print_numbers("block volume flags", VolumeDescriptor::kReadOnly, VolumeDescriptor::kShared,
                VolumeDescriptor::kInRam);
  print_bytes("block attach", Attach{.instance = 1, .generation = 2, .flags = 3});
  print_numbers("block attach flags", Attach::kWrite, Attach::kForce, Attach::kAgain);
  print_bytes("block attach reply",
              Attached{.session = 1, .generation = 2, .boot = 3, .failed_syncs = 4});
  print_bytes("block resize", Resize{.size_bytes = 1});
  print_bytes("block mark", MarkRequest{.flags = MarkRequest::kLasting});
  const WriteMark mark{
      .identity = 1, .counter = 2, .changes = 3, .generation = 4, .stamp = 5, .flags = 6};
  print_bytes("block mark reply", mark);
  print_numbers("block mark flags", WriteMark::kChanging, WriteMark::kClaimed);
  const WriterNote note{.guest = 1, .position = 2, .boot = 3, .failed_syncs = 4, .flags = 5};
  print_numbers("block writer flags", WriterNote::kUnflushed, WriterNote::kLost);
  print_bytes("block attach extension", AttachConditions{.note = note,
                                                         .started_at = 7,
                                                         .read_since = mark,
                                                         .flags = AttachConditions::kMigrated,
                                                         .host = {'h'}});
  print_bytes("block attach reply extension", InheritedState{.record = 1, .flags = 2});
  print_bytes("block detach", Detach{.note = note, .flags = Detach::kKeepClaim});
}

void print_block_extents_and_views() {
  using namespace protocol;
  print_numbers("extents feature, step and limit", kFeatureExtents, Step::kExtents, kMaxExtents);
  print_bytes("extents request",
              ExtentsRequest{.offset_bytes = 1, .length_bytes = 2, .max_extents = 3});
  print_bytes("extents reply", ExtentsReply{.end_bytes = 1, .count = 2});
  print_bytes("extent", DataExtent{.offset_bytes = 1, .length_bytes = 2});
  print_numbers("view feature, attach flag and flags", kFeatureViews, Attach::kSnapshot,
                ViewState::kLive);
  print_bytes("view", ViewState{.moment = 1, .size_bytes = 2, .flags = 3});
}

void print_block_pools() {
  using namespace protocol;
  print_numbers("pool feature", kFeaturePools);
  print_numbers("pool steps", Step::kCreate, Step::kSnapshot, Step::kDelete, Step::kProgress);
  print_numbers("large replies", kMaxLargeReplyBytes, kMaxLargeReplies);
  print_numbers("list flags", ListRequest::kWithDetails, ListRequest::kOnlyNamed);
  print_bytes(
      "list volume details",
      VolumeDetails{.used_bytes = 1, .free_bytes = kUnknownBytes, .flags = 3, .origin_bytes = 4});
  print_numbers("list volume flags", VolumeDetails::kInPool, VolumeDetails::kSnapshot,
                VolumeDetails::kNoAccess);
  print_bytes("list pool details",
              PoolDetails{.used_bytes = 1, .free_bytes = 2, .flags = 3, .problem_bytes = 4});
  print_numbers("list pool flags", PoolDetails::kHasPool, PoolDetails::kMayManage);
  print_bytes("pool request", PoolRequestBody{.size_bytes = 1,
                                              .iops = 2,
                                              .bytes_per_second = 3,
                                              .block_size_bytes = 4,
                                              .flags = 5,
                                              .readers = 6,
                                              .writers = 7,
                                              .hosts = 8});
  print_numbers("pool request flags", PoolRequestBody::kShared, PoolRequestBody::kDirect,
                PoolRequestBody::kForce);
  print_bytes("pool progress", ProgressNotice{.done_bytes = 1, .total_bytes = 2});
  print_bytes("pool reply",
              PoolOutcomeBody{.flags = PoolOutcomeBody::kChanged, .listing_offset_bytes = 2});
}

void print_block_io() {
  using namespace protocol;
  print_numbers("block operations", block::Op::kRead, block::Op::kWrite, block::Op::kFlush,
                block::Op::kDiscard, block::Op::kWriteZeroes);
  print_numbers("block request limits", kMaxRequestBytes, kMaxSegments, kMaxQueues, kMaxDepth,
                kMaxRegions, kHeaderSegments);
  print_bytes("block request", Request{.opcode = block::Op::kWrite,
                                       .flags = 2,
                                       .segment_count = 3,
                                       .id = 4,
                                       .offset_bytes = 5,
                                       .length_bytes = 6});
  print_numbers("block request flags", Request::kForceUnitAccess, Request::kUnmap);
  print_bytes("block segment", Segment{.region = 1, .length_bytes = 2, .offset_bytes = 3});
  print_bytes("block region", RegionBinding{.index = 1, .descriptor = {std::byte{2}}});
  print_bytes("block response", Response{.id = 1, .status = 2, .failed_syncs = 3});
}

void print_fabric_frames() {
  using namespace fabric::wire;
  print_numbers("fabric connection frames", Type::kHello, Type::kWelcome, Type::kFailure,
                Type::kBye, Type::kPing, Type::kPong, Type::kProof);
  print_numbers("fabric message frames", Type::kSend, Type::kTagged, Type::kActive, Type::kCredit,
                Type::kPull, Type::kTaken, Type::kPulled, Type::kPause);
  print_numbers("fabric rkey frames", Type::kAsk, Type::kGrant, Type::kDeny, Type::kRevoke,
                Type::kDropped);
  print_numbers("fabric one-sided frames", Type::kWrite, Type::kWriteWord, Type::kImmediate,
                Type::kRead, Type::kReadData, Type::kFlush, Type::kSync, Type::kFlushed,
                Type::kSettle, Type::kSettled, Type::kDenied);
  print_numbers("fabric frame flags", kLarge, kPlaced, kDirect, kWithdrawn, kForRead,
                kDroppedWrite);
  print_numbers("fabric write flags", kUnfenced);
  print_numbers("fabric pause flags", kImmediatesToo);
  print_numbers("fabric read flags", kLookAhead);
  print_numbers("fabric features", kDenials, kPauses);
  print_numbers("fabric atomic frames", Type::kCompareSwap, Type::kFetchAdd, Type::kOldValue);
  print_numbers("fabric atomic feature", kAtomics);
  print_numbers("fabric atomic flags", kSilent);
  print_bytes("fabric word change",
              WordChange{.region = 1, .offset_bytes = 2, .operand = 3, .expected = 4});
  print_bytes("fabric old value", OldValue{.word = 1});
  print_numbers("fabric message overhead", kMessageOverheadBytes);
  print_bytes("fabric prefix", Prefix{.type = Type::kHello, .flags = 2, .value = 3});
  print_bytes("fabric greeting", Greeting{.magic = kMagic,
                                          .version = kVersion,
                                          .features = 1,
                                          .instance = 2,
                                          .client_id = 3,
                                          .unexpected_bytes = 4});
  print_bytes("fabric offer", Offer{.size_bytes = 1, .region = 2, .secret = 3, .offset_bytes = 4});
  print_bytes("fabric pull", Pull{.size_bytes = 1, .receive = 2});
  print_bytes("fabric id", Named{.id = 1});
  print_bytes("fabric rkey request", Ask{.region = 1, .secret = 2});
  print_bytes("fabric rkey reply", Grant{.region = 1, .size_bytes = 2});
  print_bytes("fabric write", Target{.region = 1, .offset_bytes = 2});
  print_bytes("fabric range", Range{.region = 1, .offset_bytes = 2, .size_bytes = 3});
}

void print_fabric_setup() {
  using namespace fabric;
  print_numbers("fabric frame limits", kMaxFrameHeadBytes, kMinFramePayloadBytes);
  print_bytes("fabric region descriptor", RemoteRegion{.key = {.id = 1, .secret = 2},
                                                       .size_bytes = 3,
                                                       .access = Access::kReadWrite,
                                                       .persistent = true}
                                              .serialize());
  print_bytes("key proof", ProofMessage{.step = ProofMessage::Step::kRefusal,
                                        .mismatch = Mismatch::kKeyNeeded,
                                        .digest = {std::byte{4}}});
  print_numbers("key proof steps", ProofMessage::Step::kChallenge, ProofMessage::Step::kProof,
                ProofMessage::Step::kRefusal);
  print_numbers("key refusals", Mismatch::kKeyNeeded, Mismatch::kKeyUnwanted, Mismatch::kWrongKey);
}

void print_tcp() {
  using namespace fabric::tcp;
  fmt::print("tcp greeting: {}\n", kGreeting.substr(0, kGreeting.find('\r')));
  fmt::print("tcp refusal: {}\n", kKeyNeededLine.substr(0, kKeyNeededLine.find('\r')));
  print_bytes("tcp prefix", FramePrefix{.head_bytes = 1, .payload_bytes = 2});
  print_numbers("tcp batch", kBatchMarker, kMaxBatchHeadBytes);
  print_numbers("tcp payload limits", kFramePayloadBytes, kPlacedPayloadBytes);
}

void print_shm() {
  using namespace fabric::shm;
  print_numbers("shm version", kVersion);
  print_numbers("shm limits", kFramePayloadBytes, kCellBytes, kRingCells, kMaxGrants);
  print_numbers("shm memory", offsetof(Layout, connector), offsetof(Layout, acceptor),
                sizeof(Layout));
  print_numbers("shm half", offsetof(Side, wake_for), offsetof(Side, closed),
                offsetof(Side, grants), offsetof(Side, outgoing));
  print_numbers("shm ring", offsetof(Ring, consumed), offsetof(Ring, cells), sizeof(Ring));
  print_numbers("shm grant", offsetof(Grant, id), offsetof(Grant, hazard), sizeof(Grant));
  print_numbers("shm wake reasons", kWakeForFrames, kWakeForRoom, kWakeForHazards);
  const RecordHeader small{RecordHeader::sequence_at(1), 3, 256};
  const RecordHeader large{RecordHeader::sequence_at(1), 3, 257};
  print_bytes("shm record", small);
  print_numbers("shm payload offsets", small.payload_offset_bytes(), large.payload_offset_bytes());
  print_bytes("shm packet", ControlMessage{.kind = 1, .value = 2});
  print_numbers("shm packet kinds", ControlMessage::kHello, ControlMessage::kDoorbell,
                ControlMessage::kRegion, ControlMessage::kProof);
  print_bytes("shm rkey", PackedRkey{.id = 1, .grant_index = 2, .fd_offset_bytes = 3});
}

void print_verbs() {
  using namespace fabric::verbs;
  print_bytes(
      "verbs private data",
      PrivateData{{.reject_reason = 1, .capabilities = 2, .credits = 3, .mtu = 4, .read_depth = 5},
                  {.request = 6, .answer = 7}});
  print_numbers("verbs capabilities", kHasImmediates, kHasRoceV2, kSupportsCookies, kIsIsolated);
  print_numbers("verbs refusals", RejectReason::kUnstated, RejectReason::kDevice,
                RejectReason::kNoResources);
  print_numbers("verbs message kinds", MessageKind::kFrame, MessageKind::kImmediate,
                MessageKind::kCredits);
  print_bytes("verbs header", MessageHeader{.kind = 1, .credits = 2, .head_bytes = 3});
  print_bytes("verbs immediate", ImmediateBody{.size_bytes = 1, .immediate = 2});
  print_bytes("verbs rkey", PackedRkey{.address = 1, .rkey = 2});
  print_numbers("verbs atomic capability", kHasAtomics);
  print_bytes("verbs rkey for atomics", PackedRkey{.flags = PackedRkey::kTakesAtomics});
  print_numbers("verbs receive buffer", kMessageBytes);
}

void print_ucx() {
  using namespace fabric::ucx;
  print_bytes("ucx message header", MessageHeader{.label = 1, .sequence = 2});
  print_bytes("ucx frame header", FrameHeader{.head_bytes = 1, .payload_bytes = 2});
  print_numbers("ucx limits", kRdmaMessageBytes, kMessageBytes, kFramePayloadBytes);
}

}  // namespace
}  // namespace farblock

int main() {
  farblock::print_block_control();
  farblock::print_block_extents_and_views();
  farblock::print_block_pools();
  farblock::print_block_io();
  farblock::print_fabric_frames();
  farblock::print_fabric_setup();
  farblock::print_tcp();
  farblock::print_shm();
  farblock::print_verbs();
  farblock::print_ucx();
}
