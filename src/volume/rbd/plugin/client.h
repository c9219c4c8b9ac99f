// A RADOS client for one image or pool, configured so that a lock can fence and a write is durable.
#pragma once

#include <rados/librados.h>
#include <rbd/librbd.h>

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "os/error.h"
#include "os/fd.h"
#include "volume/spec.h"

namespace farblock::volume::rbd {

using ImageHandle = std::unique_ptr<void, int (*)(rbd_image_t)>;
using PoolHandle = std::unique_ptr<void, void (*)(rados_ioctx_t)>;

struct Client {
  std::vector<os::Fd> files;  ///< Files that Ceph was given as /proc/self/fd/N.
  std::unique_ptr<void, void (*)(rados_t)> rados{nullptr, rados_shutdown};
  PoolHandle pool{nullptr, rados_ioctx_destroy};
  std::string name_space;
  ImageHandle image{nullptr, rbd_close};
  /// A second handle, for reads, if `image` may take the lock. The lock's owner answers a read
  /// of an absent object from its own object map, which is out of date once it has been fenced.
  /// This handle never has the lock, so it always asks an OSD, and that refuses a fenced client.
  ImageHandle reader{nullptr, rbd_close};
  bool watches = true;  ///< If false, it is not notified of changes to the image.
};

/// Blocks. Sets `connected` once a monitor has answered.
Result<Client> connect(const Spec& spec, std::atomic<bool>& connected);

/// The same, with no image.
Result<Client> connect_to_pool(const RbdSpec& spec, std::atomic<bool>& connected);

/// See RbdImage::Properties.
Result<std::string> location_of(const Client& client);

/// Another pool of the client's cluster, or another context for its own.
Result<PoolHandle> open_pool_by_id(const Client& client, std::int64_t id,
                                   const std::string& name_space);

/// Returns the command's output.
Result<std::string> monitor_command(rados_t rados, const std::string& json, const char* action);

/// Errors: kNotFound.
Result<ImageHandle> open_by_id(const Client& client, const std::string& id, bool read_only);

/// Opens a handle, which watches the image if the client does. Errors: kNotFound, kAccessDenied.
Result<ImageHandle> open_handle(const Client& client, const RbdSpec& spec);

/// The object that holds the metadata of the image with that id.
inline std::string header_object(const std::string& id) { return "rbd_header." + id; }

/// Runs the operation that `describe` fills, and returns what Ceph returns.
int change_object(const Client& client, const std::string& object,
                  const std::function<void(rados_write_op_t)>& describe);

/// Makes the change that `describe` adds to an operation, unless the image is gone.
Result<> change_header(const Client& client, const std::string& id, const char* action,
                       const std::function<void(rados_write_op_t)>& describe);

/// Converts the return value of a Ceph call. The error is kDisconnected only if we are blocklisted.
Result<> check(int returned, const char* action);

}  // namespace farblock::volume::rbd
