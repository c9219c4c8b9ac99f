// An open RBD image: the interface of the plug-in, which alone links librbd.
#pragma once

#include <atomic>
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

class RbdRequester : public Volume {
 public:
  /// Called on any thread. `error` is 0 or an errno value; ESHUTDOWN means blocklisted.
  virtual void on_done(Request& request, int error) = 0;
};

/// Has its own RADOS client, with no cache. Thread: any. Every call, even start() and the
/// destructor, may block while the cluster does not answer. Errors: kDisconnected if blocklisted.
class RbdImage {
 public:
  /// The values at the time of opening.
  struct Properties {
    /// Differs from that of every other image and snapshot, in any cluster. Not zero.
    std::uint64_t identity = 0;
    std::string id;  ///< Ceph's id of the image.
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
  [[nodiscard]] virtual const Properties& properties() const = 0;

  /// Starts any request but a flush. The request's volume must be an RbdRequester.
  virtual void start(Request& request) = 0;

  /// Does not block. `changed` is called when the size may have changed, and must not block.
  virtual void watch(std::function<void()> changed) = 0;
  /// Errors: also kDisconnected if it is not watched and has changed, so it must be reopened.
  virtual Result<std::uint64_t> size_bytes() = 0;
  /// Covers the first `size_bytes`. A rollback changes it, and so do most writes; snapshots and
  /// growth do not. It takes a few hundred small requests at most.
  virtual Result<std::uint64_t> fingerprint(std::uint64_t size_bytes) = 0;
  /// Needs the lock. Sets the time of modification back by two minutes at most, so that librbd's
  /// next writer renews it, which changes the fingerprint.
  virtual Result<> backdate() = 0;
  /// Takes the lock, and keeps it, if nobody has it.
  virtual Result<> grow(std::uint64_t size_bytes) = 0;

  virtual Result<std::optional<LockOwner>> lock_owner() = 0;
  virtual Result<bool> has_lock() = 0;
  /// The lock is then not handed to other clients that ask for it. Errors: kBusy.
  virtual Result<> lock() = 0;
  virtual Result<> unlock() = 0;
  /// Blocklists that client first, for Ceph's default time.
  /// Errors: kBusy if it is not the owner any more.
  virtual Result<> break_lock(const std::string& address) = 0;

  /// Blocklists that client for years. Ceph's own entries last an hour, after which a target that
  /// was paused or cut off for all that time would deliver its old writes.
  /// Errors: kAccessDenied, with the remedy, if Ceph's user may not add the entry, or may not
  /// replace a short one that is there already.
  virtual Result<> fence(const std::string& address) = 0;
  /// Whether fence() has blocklisted that client, and not librbd or an operator.
  virtual Result<bool> is_fenced(const std::string& address) = 0;

  /// Returns an empty string if there is no such entry.
  virtual Result<std::string> metadata(const char* name) = 0;
  /// Needs the lock. Other clients are not notified.
  virtual Result<> set_metadata(const char* name, const std::string& value) = 0;
};

/// What the plug-in exports as kRbdPluginSymbol.
struct RbdPlugin {
  /// Sets `connected` once a monitor has answered.
  Result<std::unique_ptr<RbdImage>> (*open)(const Spec& spec, std::atomic<bool>& connected);
};
inline constexpr const char* kRbdPluginSymbol = "farblock_rbd_v3";

/// Loads the plug-in, and blocks no longer than the spec's timeout. Releasing the image never
/// blocks: it is closed in the background, and then `closed` is called.
Result<std::shared_ptr<RbdImage>> open_rbd_image(const Spec& spec, std::function<void()> closed);

}  // namespace farblock::volume
