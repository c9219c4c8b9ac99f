// Makes long entries in Ceph's blocklist, and tells them from short ones.
#include "volume/rbd/fence.h"

#include "os/error.h"

namespace farblock::volume {
namespace {

constexpr std::chrono::seconds kFenceFor = std::chrono::years(5);
// An entry that has this much left is not replaced.
constexpr std::chrono::seconds kLongEnough = std::chrono::weeks(1);

}  // namespace

Result<> fence_rbd_client(RbdImage& image, const std::string& address) {
  // The monitors keep the first entry for an address, and say nothing of it.
  FARBLOCK_TRY(image.blocklist(address, kFenceFor));
  const auto left = image.blocklisted_for(address);
  FARBLOCK_TRY(left);
  if (*left >= kLongEnough) return {};
  // A write that lands between these two steps comes before those of the next writer.
  const Result<> removed = image.unblocklist(address);
  if (!removed && removed.error().code == Errc::kAccessDenied) {
    return fail(
        Errc::kAccessDenied,
        "its last target, the Ceph client {0}, is blocklisted for only {1} s more and could "
        "then write again; wait that long, or run `ceph osd blocklist rm {0}`, so that it "
        "can be blocklisted anew",
        address, left->count());
  }
  FARBLOCK_TRY(removed);
  return image.blocklist(address, kFenceFor);
}

Result<bool> is_fenced_by_target(RbdImage& image, const std::string& address) {
  const auto left = image.blocklisted_for(address);
  FARBLOCK_TRY(left);
  return *left > kFenceFor / 5;
}

}  // namespace farblock::volume
