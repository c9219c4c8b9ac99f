// Takes and removes farblock's own snapshots of an image.
#pragma once

#include <string>
#include <vector>

#include "client.h"
#include "volume/rbd/image.h"

namespace farblock::volume::rbd {

// As in RbdImage. `id` is that of the client's image, or of the handle's.
Result<RbdImage::Snapshot> snapshot_during_pause(const Client& client, const std::string& id,
                                                 const std::string& name);
Result<std::vector<std::string>> unused_snapshots(const Client& client, const std::string& id);
/// Succeeds if there is no such snapshot.
Result<> remove_snapshot(const Client& client, rbd_image_t image, const std::string& id,
                         const std::string& name);

}  // namespace farblock::volume::rbd
