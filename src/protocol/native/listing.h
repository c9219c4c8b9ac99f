// One page of the reply to Step::kList.
#pragma once

#include <string>
#include <vector>

#include "protocol/native/control.h"

namespace farblock::protocol {

/// The request's body. It may be left out, and release 0.1.0 ignores it.
struct ListRequest {
  static constexpr std::uint32_t kWithNvme = 1;  ///< Asks for the NVMe listeners and the NQNs.

  Le32 flags;
  Le32 reserved;
};
static_assert(sizeof(ListRequest) == 8);

struct ListEntry {
  std::string name;
  VolumeDescriptor descriptor;
  std::string nqn;  ///< Empty unless NVMe hosts can reach it.
};

struct NvmeListener {
  std::string address;       ///< Such as nvme+tcp://192.0.2.1:4420.
  bool is_wildcard = false;  ///< It also listens on the target's other addresses.
};

/// To get the next page, send the last name on this one.
struct Listing {
  /// This many leave room for a volume on every page.
  static constexpr std::size_t kMaxNvmeListeners = 32;

  std::vector<ListEntry> volumes;  ///< In the byte order of their names.
  bool more = false;
  /// Set it before add(). If it is empty, the NQNs are not sent.
  std::vector<NvmeListener> nvme_listeners;

  /// Returns false, and sets `more`, if the page is full.
  bool add(ListEntry volume);
  [[nodiscard]] Control reply() const;
  /// `after` is the request's text. Every name is valid and later than the one before it, and a
  /// page with `more` is not empty, so paging always advances. Errors: kProtocol.
  static Result<Listing> parse(const Control& reply, std::string_view after);
};

}  // namespace farblock::protocol
