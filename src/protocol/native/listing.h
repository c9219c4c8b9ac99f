// One page of the reply to Step::kList.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "protocol/native/control.h"

namespace farblock::protocol {

/// The request's body. It may be left out, and release 0.1.0 ignores it.
struct ListRequest {
  static constexpr std::uint32_t kWithNvme = 1;  ///< Asks for the NVMe listeners and the NQNs.
  // These two need kFeaturePools.
  static constexpr std::uint32_t kWithDetails = 2;  ///< Asks for large pages, with space and pool.
  static constexpr std::uint32_t kOnlyNamed = 4;    ///< The text names the one volume to list.

  Le32 flags;
  Le32 reserved;
};
static_assert(sizeof(ListRequest) == 8);

inline constexpr std::uint64_t kUnknownBytes = UINT64_MAX;

/// On a page with details, it follows each VolumeDescriptor.
struct VolumeDetails {
  static constexpr std::uint32_t kInPool = 1;
  static constexpr std::uint32_t kSnapshot = 2;
  static constexpr std::uint32_t kNoAccess = 4;  ///< The key may manage it, but not attach to it.

  Le64 used_bytes;
  Le64 free_bytes;
  Le32 flags;
  Le32 origin_bytes;
};
static_assert(sizeof(VolumeDetails) == 24);

/// On a page with details, it follows the volumes. The problem's text and the origins come next.
struct PoolDetails {
  static constexpr std::uint32_t kHasPool = 1;
  static constexpr std::uint32_t kMayManage = 2;

  Le64 used_bytes;
  Le64 free_bytes;
  Le32 flags;
  Le32 problem_bytes;
};
static_assert(sizeof(PoolDetails) == 24);

struct ListEntry {
  std::string name;
  VolumeDescriptor descriptor;
  std::string nqn;  ///< Empty unless NVMe hosts can reach it.

  // Only a page with details has the rest.
  std::optional<std::uint64_t> used_bytes;
  std::optional<std::uint64_t> free_bytes;
  bool in_pool = false;
  bool is_snapshot = false;
  bool may_attach = true;
  std::string origin;  ///< A volume's name, or empty.
};

struct ListedPool {
  std::optional<std::uint64_t> used_bytes;
  std::optional<std::uint64_t> free_bytes;
  bool may_manage = false;
  std::string problem;  ///< Why the pool cannot be read, or empty. It is cut to kMaxProblemBytes.
};

struct NvmeListener {
  std::string address;       ///< Such as nvme+tcp://192.0.2.1:4420.
  bool is_wildcard = false;  ///< It also listens on the target's other addresses.
};

/// To get the next page, send the last name on this one.
struct Listing {
  /// This many leave room for a volume on every page.
  static constexpr std::size_t kMaxNvmeListeners = 32;
  static constexpr std::size_t kMaxProblemBytes = 512;

  std::vector<ListEntry> volumes;  ///< In the byte order of their names.
  bool more = false;
  // Set these three before add().
  std::vector<NvmeListener> nvme_listeners;  ///< If it is empty, the NQNs are not sent.
  bool has_details = false;                  ///< Such a page is a large reply.
  std::optional<ListedPool> pool;            ///< Only with details.
  std::size_t size_bytes = 0;                ///< Of the reply, as add() has counted it.

  /// Returns false, and sets `more`, if the page is full.
  bool add(ListEntry volume);
  [[nodiscard]] Control reply() const;
  /// `after` is the request's text. Every name is valid and later than the one before it, and a
  /// page with `more` is not empty, so paging always advances. The problem's text is not checked.
  /// Errors: kProtocol.
  static Result<Listing> parse(const Control& reply, std::string_view after);
};

}  // namespace farblock::protocol
