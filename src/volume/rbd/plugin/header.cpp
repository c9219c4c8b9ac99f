#include "header.h"

#include <algorithm>

#include "encoding.h"
#include "volume/rbd/own_names.h"

namespace farblock::volume::rbd {
namespace {

constexpr std::size_t kMaxLayers = 1024;

// Calls `visit` with the rest of each key that starts with `prefix`, and with its value.
template <typename Visit>
void for_each_entry(const Entries& entries, const std::string& prefix, const Visit& visit) {
  for (auto at = entries.lower_bound(prefix); at != entries.end() && at->first.starts_with(prefix);
       ++at) {
    visit(at->first.substr(prefix.size()), at->second);
  }
}

std::uint64_t number_at(const Entries& entries, const char* key) {
  const auto found = entries.find(key);
  return found == entries.end() ? 0 : Decoder(found->second).number64();
}

Failure damaged_header() { return fail(Errc::kProtocol, "cannot understand an image's header"); }

}  // namespace

bool Header::has_clones() const { return std::ranges::any_of(snapshots, &Snapshot::has_clones); }

std::vector<Header::Snapshot> Header::unused_snapshots() const {
  std::vector<Snapshot> unused;
  for (const Snapshot& each : snapshots) {
    if (!each.has_clones && creator_of_snapshot(each.name)) unused.push_back(each);
  }
  return unused;
}

Header parse_header(const Entries& entries) {
  Header header;
  header.size_bytes = number_at(entries, "size");
  header.features = number_at(entries, "features");
  for_each_entry(entries, "snapshot_", [&](const std::string& number, const std::string& value) {
    Decoder fields(value);
    fields.enter_structure();
    header.snapshots.push_back(
        {fields.number64(), fields.text(), entries.contains("snap_children_" + number)});
  });
  for_each_entry(entries, "metadata_", [&](const std::string& key, const std::string& value) {
    header.metadata[key] = value;
  });
  return header;
}

Result<Header> read_header(const Client& client, const std::string& id) {
  const std::string object = header_object(id);
  Result<Header> header = fail(Errc::kNotFound, "the image has been removed");
  FARBLOCK_TRY(read_entries(client.pool.get(), {&object, 1},
                            [&](std::size_t, const Entries& all) { header = parse_header(all); }));
  return header;
}

LayerId layer_id(const Client& client, const std::string& image, std::uint64_t snapshot) {
  return {rados_ioctx_get_id(client.pool.get()), client.name_space, image, snapshot};
}

bool is_in_own_pool(const Client& client, const LayerId& id) {
  return id == layer_id(client, id.image, id.snapshot);
}

Result<Layer> read_layer(const Client& client, const LayerId& id) {
  const auto pool = open_pool_by_id(client, id.pool, id.name_space);
  FARBLOCK_TRY(pool);
  const std::string object = header_object(id.image);
  const std::string snapshot = encoded64(id.snapshot);
  const auto answers = ask(pool->get(), object,
                           {{"get_features", encoded64(LIBRADOS_SNAP_HEAD) + '\1'},
                            {"get_size", snapshot},
                            {"get_flags", snapshot},
                            {"get_data_pool", ""},
                            {"get_object_prefix", ""},
                            {"parent_overlap_get", snapshot},
                            {"parent_get", ""}});
  FARBLOCK_TRY(answers);
  std::string all;
  for (const std::string& answer : *answers) all += answer;
  Decoder fields(all);
  Layer layer;
  layer.id = id;
  layer.features = fields.number64();
  fields.number64();  // The features that a client must know.
  const unsigned order = fields.byte();
  layer.size_bytes = fields.number64();
  const bool invalid = (fields.number64() & RBD_FLAG_OBJECT_MAP_INVALID) != 0;
  layer.has_valid_map = (layer.features & RBD_FEATURE_OBJECT_MAP) != 0 && !invalid;
  const auto data_pool = static_cast<std::int64_t>(fields.number64());
  layer.data_pool = data_pool < 0 ? id.pool : data_pool;
  layer.object_prefix = fields.text();
  if (fields.byte() != 0) {
    layer.overlap_bytes = fields.number64();
    fields.enter_structure();
    layer.parent = LayerId{static_cast<std::int64_t>(fields.number64()), fields.text(),
                           fields.text(), fields.number64()};
  }
  if ((layer.features & RBD_FEATURE_STRIPINGV2) != 0) {
    const auto striping = ask(pool->get(), object, {{"get_stripe_unit_count", ""}});
    FARBLOCK_TRY(striping);
    Decoder unit_and_count(striping->front());
    unit_and_count.number64();
    layer.stripe_count = unit_and_count.number64();
  }
  if (!fields.ok() || order > 31 || layer.stripe_count == 0 || layer.stripe_count >> 20 != 0) {
    return damaged_header();
  }
  layer.object_bytes = std::uint64_t{1} << order;
  return layer;
}

Result<std::vector<Layer>> read_layers(const Client& client, const LayerId& top) {
  std::vector<Layer> layers;
  for (LayerId next = top; layers.size() < kMaxLayers;) {
    FARBLOCK_TRY(assign(layers.emplace_back(), read_layer(client, next)));
    const std::optional<LayerId>& parent = layers.back().parent;
    if (!parent) return layers;
    next = *parent;
  }
  return damaged_header();
}

std::string object_map_name(const std::string& image, std::uint64_t snapshot) {
  const std::string head = "rbd_object_map." + image;
  return snapshot == LIBRADOS_SNAP_HEAD ? head : fmt::format("{}.{:016x}", head, snapshot);
}

}  // namespace farblock::volume::rbd
