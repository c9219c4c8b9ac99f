// An open RBD image: all that the plug-in, which alone links librbd, offers.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "farblock/result.h"
#include "volume/spec.h"
#include "volume/volume.h"

namespace farblock::volume {

inline constexpr const char* kBlocklisted = "Ceph has blocklisted this target's client";

/// A volume whose requests go to an RbdImage.
class RbdRequester : public Volume {
 public:
  /// On any thread. `error` is 0 or an errno value; ESHUTDOWN means blocklisted.
  virtual void on_done(Request& request, int error) = 0;
};

/// Has its own RADOS client, with no cache. Thread: any. Every call, start() and the destructor
/// too, may block for as long as the cluster is silent. Errors: kDisconnected if blocklisted.
class RbdImage {
 public:
  /// As they were when it was opened.
  struct Facts {
    /// Tells it from every other image and snapshot, in any cluster. Not zero.
    std::uint64_t identity = 0;
    std::uint64_t size_bytes = 0;
    /// Without a watch, nothing keeps the image from being removed, and it then reads as zeros.
    bool watched = true;
  };

  struct LockOwner {
    std::string address;
    bool alive = false;  ///< The cluster has heard from it within its watch timeout.
  };

  virtual ~RbdImage() = default;

  /// Does not block.
  [[nodiscard]] virtual const Facts& facts() const = 0;

  /// Not a flush. The request's volume is an RbdRequester.
  virtual void start(Request& request) = 0;

  /// Does not block, nor may `changed`, after which size_bytes() may give another answer.
  virtual void watch(std::function<void()> changed) = 0;
  /// Errors: also kDisconnected if it hears of no changes, and has to be opened anew to see one.
  virtual Result<std::uint64_t> size_bytes() = 0;
  /// Of the first `size_bytes`. A rollback changes it, and so do most writes; snapshots and growth
  /// do not. It takes a few hundred small requests at most.
  virtual Result<std::uint64_t> fingerprint(std::uint64_t size_bytes) = 0;
  /// With the lock. Sets the time of modification back by two minutes at most, so that librbd's
  /// next writer renews it, which changes the fingerprint.
  virtual Result<> backdate() = 0;
  /// Takes the lock, and keeps it, if nobody has it.
  virtual Result<> grow(std::uint64_t size_bytes) = 0;

  virtual Result<std::optional<LockOwner>> lock_owner() = 0;
  virtual Result<bool> has_lock() = 0;
  /// From then on it is given to nobody who asks. Errors: kBusy.
  virtual Result<> lock() = 0;
  virtual Result<> unlock() = 0;
  /// Blocklists that client first, for Ceph's default time.
  /// Errors: kBusy if it is not the owner any more.
  virtual Result<> break_lock(const std::string& address) = 0;

  // Errors, of these three: kAccessDenied if Ceph's user may not.

  /// Changes nothing if that client has an entry already.
  virtual Result<> blocklist(const std::string& address, std::chrono::seconds time) = 0;
  virtual Result<> unblocklist(const std::string& address) = 0;
  /// Zero if it has no entry.
  virtual Result<std::chrono::seconds> blocklisted_for(const std::string& address) = 0;

  /// Empty if there is none.
  virtual Result<std::string> metadata(const char* key) = 0;
  /// Only with the lock. Other clients are not notified.
  virtual Result<> set_metadata(const char* key, const std::string& value) = 0;
};

/// What the plug-in exports as kRbdPluginSymbol.
struct RbdPlugin {
  /// Sets `connected` once a monitor has answered.
  Result<std::unique_ptr<RbdImage>> (*open)(const Spec& spec, std::atomic<bool>& connected);
};
inline constexpr const char* kRbdPluginSymbol = "farblock_rbd_v2";

/// Loads the plug-in, and blocks no longer than the spec's timeout. Letting go of the image never
/// blocks: it is closed in the background, and then `closed` is called.
Result<std::shared_ptr<RbdImage>> open_rbd_image(const Spec& spec, std::function<void()> closed);

}  // namespace farblock::volume
