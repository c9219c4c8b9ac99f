// An open RBD image: the interface of the plug-in, which alone links librbd.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "farblock/result.h"
#include "volume/spec.h"
#include "volume/volume.h"

namespace farblock::volume {

inline constexpr const char* kBlocklisted = "Ceph has blocklisted this target's client";
/// The metadata entry that record.h describes.
inline constexpr const char* kRbdClaimKey = "farblock.claim";
/// How long a command waits for Ceph to give up on a client that was killed, which takes 30 s.
inline constexpr Duration kRbdSilentClientWait = std::chrono::seconds(45);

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
    std::string id;               ///< Ceph's id of the image.
    std::string location;         ///< The same for all images of one cluster, pool and namespace.
    std::uint64_t client_id = 0;  ///< Ceph's number for this RADOS client.
    std::uint64_t size_bytes = 0;
    /// Without a watch, nothing keeps the image from being removed, and it then reads as zeros.
    bool watched = true;
  };

  struct LockOwner {
    std::string address;
    bool alive = false;  ///< The cluster has heard from it within its watch timeout.
  };

  /// The outcome of snapshot_during_pause().
  enum class Snapshot : std::uint8_t {
    kTaken,
    kSpoiled,       ///< A snapshot may exist, but may not hold one moment. Try another name.
    kOtherClient,   ///< A client that cannot pause has the image open, or has its lock.
    kSilentClient,  ///< A client that has the image open does not answer.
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

  /// As Volume::extents().
  virtual Result<block::ExtentMap> extents(block::Extent range, std::uint32_t block_size_bytes,
                                           std::size_t max_extents) = 0;
  /// In whole objects, with those of its parents. Errors: kUnsupported without an object map.
  virtual Result<std::uint64_t> used_bytes() = 0;
  /// Errors: kUnsupported if the cluster has no statistics.
  virtual Result<std::uint64_t> free_bytes() = 0;

  /// Whether the image has the feature exclusive-lock.
  virtual Result<bool> is_lockable() = 0;
  /// Whether the lock's owner is alive for Ceph, but does not answer within a few seconds.
  virtual Result<bool> lock_owner_is_silent() = 0;
  /// Takes a snapshot while all farblock clients of the image hold their writes back. It does not
  /// touch the lock.
  virtual Result<Snapshot> snapshot_during_pause(const std::string& name) = 0;
  /// Leaves that to librbd, which blocks the writer for longer. It needs a lockable image, and like
  /// remove_snapshot() it treats the lock as grow() does.
  virtual Result<> snapshot_under_lock(const std::string& name) = 0;
  virtual Result<> remove_snapshot(const std::string& name) = 0;
  /// farblock's snapshots that have no clone, and that are this client's or whose client has gone.
  /// Errors: kBusy if there are some, but a silent client would delay their removal.
  virtual Result<std::vector<std::string>> unused_snapshots() = 0;
};

class RbdPoolClient;

/// What the plug-in exports as kRbdPluginSymbol.
struct RbdPlugin {
  /// Sets `connected` once a monitor has answered.
  Result<std::unique_ptr<RbdImage>> (*open)(const Spec& spec, std::atomic<bool>& connected);
  Result<std::shared_ptr<RbdPoolClient>> (*open_pool)(const RbdSpec& spec,
                                                      std::atomic<bool>& connected);
};
inline constexpr const char* kRbdPluginSymbol = "farblock_rbd_v3";

Result<const RbdPlugin*> load_rbd_plugin();
/// The error for a cluster that has not answered within `timeout`.
Error rbd_timeout_error(Duration timeout, bool connected);

/// Loads the plug-in, and blocks no longer than the spec's timeout. Releasing the image never
/// blocks: it is closed in the background, and then `closed` is called.
Result<std::shared_ptr<RbdImage>> open_rbd_image(const Spec& spec, std::function<void()> closed);

}  // namespace farblock::volume
