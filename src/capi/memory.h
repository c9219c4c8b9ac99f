// What is behind the handles of domains and regions, and the C++ forms of ranges of memory.
#pragma once

#include "capi/arguments.h"
#include "farblock/fabric.h"

struct farblock_domain {
  farblock::fabric::Domain domain;
  std::string scheme{domain.scheme()};
};

struct farblock_region {
  farblock::fabric::Region region;
};

namespace farblock::capi {

fabric::DomainOptions to_domain_options(const farblock_domain_options* given, const char* name);

/// The two types have one layout, so that a post or a batch copies no descriptor.
inline const fabric::RemoteRegion* to_remote(const farblock_remote_region* remote) {
  return reinterpret_cast<const fabric::RemoteRegion*>(remote);
}

[[gnu::always_inline]] inline const fabric::RemoteRegion& need_remote(
    const farblock_remote_region* remote) {
  return need(to_remote(remote), "remote");
}

[[gnu::always_inline]] inline fabric::Slice to_slice(const farblock_slice& slice) {
  if (slice.region == nullptr) return {slice.data, slice.size_bytes};
  const fabric::Region& region = slice.region->region;
  return region.slice(offset_of(slice.data, region.data()), slice.size_bytes);
}

/// The slices of one call.
class SliceList {
 public:
  [[gnu::always_inline]] SliceList(const farblock_slice* slices, std::size_t count)
      : count_(count) {
    if (count == 1 && slices != nullptr) [[likely]] {
      new (room_.slices) fabric::Slice(to_slice(*slices));
    } else {
      convert(slices);
    }
  }

  [[nodiscard]] fabric::Slices get() const { return {room_.slices, count_}; }

 private:
  void convert(const farblock_slice* slices);

  union Room {
    Room() {}  // Left uninitialised: one is made for every post.
    fabric::Slice slices[fabric::kMaxSlices];
  } room_;
  std::size_t count_;
};

/// Converts a batch into the start of `room`, which only ever grows.
std::span<const fabric::BatchRange> to_batch(const farblock_batch_range* ranges, std::size_t count,
                                             std::vector<fabric::BatchRange>& room);

}  // namespace farblock::capi
