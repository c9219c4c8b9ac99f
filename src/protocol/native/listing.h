// One page of the reply to Step::kList.
#pragma once

#include <string>
#include <vector>

#include "protocol/native/control.h"

namespace farblock::protocol {

struct ListEntry {
  std::string name;
  VolumeDescriptor descriptor;
};

/// To get the next page, send the last name on this one.
struct Listing {
  std::vector<ListEntry> volumes;  ///< In the byte order of their names.
  bool more = false;

  /// Returns false, and sets `more`, if the page is full.
  bool add(ListEntry volume);
  [[nodiscard]] Control reply() const;
  /// `after` is the request's text. Every name is valid and later than the one before it, and a
  /// page with `more` is not empty, so paging always advances. Errors: kProtocol.
  static Result<Listing> parse(const Control& reply, std::string_view after);
};

}  // namespace farblock::protocol
