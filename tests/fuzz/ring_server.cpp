// What must hold of each chain and request, whatever the guest wrote.
#include "fuzz/ring_server.h"

#include <algorithm>

#include "fuzz/targets.h"
#include "virtio/blk/request.h"

namespace farblock::fuzz {
namespace {

os::Signaller& signaller() {
  static const auto one = must(os::Signaller::create());
  return *one;
}

void check_list(block::ScatterList list, const virtio::GuestMemory& memory) {
  while (!list.empty()) {
    const block::ScatterEntry piece = list.take_piece();
    const virtio::GuestRegion* region = memory.find(piece.guest_address);
    require(region != nullptr && piece.size_bytes != 0, "an entry is in guest memory");
    const std::uint64_t offset_bytes = piece.guest_address - region->guest_address;
    require(within(offset_bytes, piece.size_bytes, region->bytes.size()) &&
                piece.data == region->bytes.data() + offset_bytes && piece.slot == region->slot,
            "an entry lies within its region");
    touch({piece.data, piece.size_bytes});
  }
}

void check_request(const virtio::Chain& chain, const virtio::GuestMemory& memory) {
  using virtio::blk::Type;
  check_list(chain.readable(), memory);
  check_list(chain.writable(), memory);
  auto request = virtio::blk::Request::parse(chain);
  if (chain.last_writable() != nullptr) *chain.last_writable() = std::byte{1};
  if (request.fault != nullptr) return reach("bad chain");
  require(chain.last_writable() != nullptr, "a sound request has a status");
  require(request.size_bytes <= UINT64_MAX - request.offset_bytes, "a range does not wrap");
  check_list(request.data, memory);
  if (request.type == Type::kRead || request.type == Type::kWrite) {
    require(request.size_bytes == request.data.size_bytes(), "a transfer is as long as its data");
    reach("transfer");
  } else if (request.type == Type::kGetSerial) {
    request.data.write(bytes_of_text("twenty bytes of text"));
  } else if (request.size_bytes != 0) {
    reach("range");
  }
}

}  // namespace

RingServer::RingServer(const virtio::RingSetup& setup)
    : ring(setup, signaller()), size_(setup.ring.size) {}

void RingServer::take() {
  static virtio::Chain chain;
  for (int count = 0; count < 8; ++count) {
    const auto head = ring.take(chain);
    if (!head) break;
    require(*head < size_ && std::count(taken_.begin(), taken_.end(), *head) == 0,
            "a head is in the table, and is taken once");
    taken_.push_back(*head);
    check_request(chain, ring.resources().memory);
  }
  if (ring.take_fault() != nullptr) reach("bad ring");
  ring.arm();
}

void RingServer::complete_one(Input& input) {
  if (taken_.empty()) return;
  std::swap(input.among(taken_), taken_.back());
  ring.complete(taken_.back(), 1);
  taken_.pop_back();
  ring.publish();
}

void RingServer::complete_all() {
  for (const std::uint16_t head : std::exchange(taken_, {})) ring.complete(head, 1);
  ring.publish();
}

std::uint16_t RingServer::halt() {
  ring.stop_taking();
  for (complete_all(); !ring.drained(); complete_all()) {
    take();
    require(!taken_.empty(), "a ring that is stopped drains");
  }
  return ring.close();
}

}  // namespace farblock::fuzz
