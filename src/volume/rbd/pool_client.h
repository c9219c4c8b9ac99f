// The images of an RBD pool: the part of the plug-in's interface that a target's pool uses.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "farblock/result.h"
#include "os/bytes.h"
#include "volume/pool/pool.h"

namespace farblock::volume {

/// Connects a long call with the thread that waits for it. Thread: any.
struct RbdCall {
  /// Rises whenever the cluster has answered.
  std::atomic<std::uint64_t> steps{0};
  /// The caller has been told of a timeout, so no name may be given or taken any more.
  std::atomic<bool> abandoned{false};
};

/// The metadata entry with a volume's settings. Ceph copies all entries to clones and copies, so
/// its name holds the id of the one image that it is meant for.
inline std::string rbd_settings_key(const std::string& image_id) {
  return "farblock.settings." + image_id;
}

/// An image under a hidden name. Its destructor removes it, unless publish() has succeeded.
/// Thread: any. Every call blocks.
class RbdDraft {
 public:
  virtual ~RbdDraft() = default;

  /// Does not block.
  [[nodiscard]] virtual const std::string& id() const = 0;
  virtual Result<> write(std::uint64_t offset_bytes, Bytes data) = 0;
  /// As Draft::commit().
  virtual Result<> publish(RbdCall& call) = 0;
};

/// Has its own RADOS client. Thread: any. Every call, even the destructor, may block while the
/// cluster does not answer. Errors: kDisconnected if it is blocklisted.
class RbdPoolClient {
 public:
  struct Name {
    std::string name;
    std::string id;  ///< Empty for an image of format 1.
  };

  struct Facts {
    bool exists = false;
    std::uint64_t size_bytes = 0;
    std::optional<std::string> settings;
    bool can_fence = false;  ///< Its features allow a volume with one writer.
    bool has_clones = false;
    bool has_unused_snapshot = false;  ///< One of farblock's, with no clone.
  };

  struct NewImage {
    std::string name;
    std::uint64_t size_bytes = 0;
    std::string settings;
    bool shared = false;
    bool is_snapshot = false;
  };

  /// What a clone starts from: the first `size_bytes` of a snapshot.
  struct Origin {
    std::string image_id;
    std::string snapshot;
    std::uint64_t size_bytes = 0;
  };

  virtual ~RbdPoolClient() = default;

  /// See RbdImage::Properties. Does not block.
  [[nodiscard]] virtual const std::string& location() const = 0;

  /// Includes the hidden images.
  virtual Result<std::vector<Name>> list() = 0;
  /// Returns an empty string if there is no such image.
  virtual Result<std::string> id_of(const std::string& name) = 0;
  /// One small request for each, many at a time.
  virtual Result<std::vector<Facts>> describe(std::span<const std::string> ids, RbdCall& call) = 0;
  /// As RbdImage::used_bytes().
  virtual Result<std::uint64_t> used_bytes(const std::string& id) = 0;
  /// Errors: kUnsupported if the cluster has no statistics.
  virtual Result<PoolSpace> space() = 0;

  virtual Result<bool> can_be_cloned(const std::string& id) = 0;
  /// If the image is a clone of a snapshot of farblock's and was never written, that snapshot.
  virtual Result<std::optional<Origin>> origin_if_unchanged(const std::string& id) = 0;
  /// With no origin the image is blank.
  virtual Result<std::unique_ptr<RbdDraft>> begin(const NewImage& image,
                                                  const std::optional<Origin>& origin,
                                                  RbdCall& call) = 0;
  /// Takes the image's name away for good, and returns its id, for tidy().
  /// Errors: kNotFound; kBusy if a client has it open, or it has snapshots of an operator's.
  virtual Result<std::string> unlink(const std::string& name, RbdCall& call) = 0;
  /// Removes the image if it is deleted or an abandoned draft, and those snapshots of farblock's
  /// that nothing needs. Then does the same for its parent. Returns the id of an image for which
  /// that has to be tried again later, or an empty string.
  virtual Result<std::string> tidy(const std::string& id, RbdCall& call) = 0;
};

}  // namespace farblock::volume
