// Reads what an image's header object says, without opening the image.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "client.h"
#include "objects.h"

namespace farblock::volume::rbd {

struct Header {
  struct Snapshot {
    std::uint64_t id = 0;
    std::string name;
    bool has_clones = false;
  };

  std::uint64_t size_bytes = 0;
  std::uint64_t features = 0;
  std::vector<Snapshot> snapshots;
  Entries metadata;

  [[nodiscard]] bool has_clones() const;
  /// farblock's snapshots that have no clone.
  [[nodiscard]] std::vector<Snapshot> unused_snapshots() const;
};

Header parse_header(const Entries& entries);
/// Errors: kNotFound.
Result<Header> read_header(const Client& client, const std::string& id);

/// An image at one of its snapshots, or at LIBRADOS_SNAP_HEAD.
struct LayerId {
  std::int64_t pool = 0;
  std::string name_space;
  std::string image;
  std::uint64_t snapshot = LIBRADOS_SNAP_HEAD;

  bool operator==(const LayerId&) const = default;
};

/// Where an image's bytes are. Where it has no object, it shows the start of its parent.
struct Layer {
  LayerId id;
  std::uint64_t features = 0;
  std::uint64_t size_bytes = 0;
  std::int64_t data_pool = 0;
  std::string object_prefix;
  std::uint64_t object_bytes = 0;
  /// So many objects share each range of `stripe_count * object_bytes`.
  std::uint64_t stripe_count = 1;
  bool has_valid_map = false;
  std::optional<LayerId> parent;
  std::uint64_t overlap_bytes = 0;  ///< How much of the parent it shows.
};

/// Of an image in the client's own pool.
LayerId layer_id(const Client& client, const std::string& image,
                 std::uint64_t snapshot = LIBRADOS_SNAP_HEAD);
bool is_in_own_pool(const Client& client, const LayerId& id);

/// Errors: kNotFound.
Result<Layer> read_layer(const Client& client, const LayerId& id);
/// That layer, and then all below it.
Result<std::vector<Layer>> read_layers(const Client& client, const LayerId& top);

/// The object that says which data objects exist.
std::string object_map_name(const std::string& image, std::uint64_t snapshot);

}  // namespace farblock::volume::rbd
