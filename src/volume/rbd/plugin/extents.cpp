// Follows the rule of librbd's reads: an object that exists gives its bytes and then zeros, and one
// that does not gives the parent's. The object map tells which objects are worth asking about,
// since a writer marks an object there before it writes to it.
//
// librbd's own rbd_diff_iterate2() walks all of every parent in each call.
#include "extents.h"

#include <algorithm>
#include <vector>

#include "block/extent_builder.h"
#include "encoding.h"

namespace farblock::volume::rbd {
namespace {

constexpr std::uint64_t kLargestBlockBytes = 65536;
constexpr std::size_t kMaxQuestionsForEachLayer = 1024;

struct Range {
  std::uint64_t start = 0;
  std::uint64_t end = 0;
};
using Ranges = std::vector<Range>;  // In order, and not overlapping.

// Two bits for each object, from a byte's high end. Zero means that the object does not exist.
class ObjectMap {
 public:
  // If the layer has no usable map, every object may exist.
  static Result<ObjectMap> load(const Client& client, const Layer& layer) {
    ObjectMap map;
    if (!layer.has_valid_map) return map;
    const auto pool = open_pool_by_id(client, layer.id.pool, layer.id.name_space);
    FARBLOCK_TRY(pool);
    const auto answer = ask(pool->get(), object_map_name(layer.id.image, layer.id.snapshot),
                            {{"object_map_load", ""}});
    if (!answer) return map;
    Decoder fields(answer->front());
    fields.number32();
    fields.enter_structure();
    const std::uint64_t objects = fields.number64();
    map.states_ = fields.bytes((objects + 3) / 4);
    map.is_known_ = fields.ok();
    if (map.is_known_) map.objects_ = objects;
    return map;
  }

  [[nodiscard]] bool is_known() const { return is_known_; }

  [[nodiscard]] bool may_have_any(std::uint64_t first, std::uint64_t count) const {
    for (std::uint64_t object = first; object < first + count; ++object) {
      if (object >= objects_) return true;
      const auto four = static_cast<unsigned char>(states_[object / 4]);
      if ((four >> (6 - 2 * (object % 4)) & 3) != 0) return true;
    }
    return false;
  }

 private:
  bool is_known_ = false;
  std::uint64_t objects_ = 0;
  std::string states_;
};

// A set is the objects that are striped over one range. Without striping it is a single object.
std::uint64_t set_bytes(const Layer& layer) { return layer.object_bytes * layer.stripe_count; }

void cut_at(Ranges& ranges, std::uint64_t end) {
  while (!ranges.empty() && ranges.back().start >= end) ranges.pop_back();
  if (!ranges.empty()) ranges.back().end = std::min(ranges.back().end, end);
}

struct FoundSet {
  std::uint64_t number = 0;
  std::uint64_t data_bytes = 0;  // From its start.
};

// Goes down through the layers with the ranges that none above has decided.
struct Walk {
  Ranges undecided;
  std::uint64_t end = 0;
  std::vector<Range> data{};

  // Moves `end` forward if there are more than `limit`.
  std::vector<FoundSet> sets_that_may_exist(const Layer& layer, const ObjectMap& map,
                                            std::size_t limit) {
    const std::uint64_t unit = set_bytes(layer);
    std::vector<FoundSet> sets;
    for (const Range& range : undecided) {
      for (std::uint64_t number = range.start / unit; number * unit < range.end; ++number) {
        if (!sets.empty() && sets.back().number == number) continue;
        if (!map.may_have_any(number * layer.stripe_count, layer.stripe_count)) continue;
        if (sets.size() >= limit && number * unit % kLargestBlockBytes == 0) {
          end = number * unit;
          cut_at(undecided, end);
          return sets;
        }
        sets.push_back({number, unit});
      }
    }
    return sets;
  }

  void decide(const Layer& layer, const std::vector<FoundSet>& sets) {
    const std::uint64_t unit = set_bytes(layer);
    Ranges rest;
    for (Range range : undecided) {
      auto set = std::ranges::lower_bound(sets, range.start / unit, {}, &FoundSet::number);
      for (; set != sets.end() && set->number * unit < range.end; ++set) {
        const std::uint64_t start = set->number * unit;
        if (range.start < start) rest.push_back({range.start, start});
        const Range held{std::max(range.start, start),
                         std::min(range.end, start + set->data_bytes)};
        if (held.start < held.end) data.push_back(held);
        range.start = start + unit;
      }
      if (range.start < range.end) rest.push_back(range);
    }
    undecided = std::move(rest);
    cut_at(undecided, layer.overlap_bytes);
  }
};

// A discard shortens an object, and in a clone it leaves an empty one that hides the parent.
Result<std::vector<FoundSet>> keep_existing(const Client& client, const Layer& layer,
                                            const std::vector<FoundSet>& sets) {
  const auto pool = open_pool_by_id(client, layer.data_pool, layer.id.name_space);
  FARBLOCK_TRY(pool);
  rados_ioctx_snap_set_read(pool->get(), layer.id.snapshot);
  std::vector<std::string> names;
  for (const FoundSet& set : sets) {
    for (std::uint64_t i = 0; i < layer.stripe_count; ++i) {
      names.push_back(
          fmt::format("{}.{:016x}", layer.object_prefix, set.number * layer.stripe_count + i));
    }
  }
  const auto objects = stat_objects(pool->get(), names);
  FARBLOCK_TRY(objects);
  std::vector<FoundSet> existing;
  for (std::size_t i = 0; i < sets.size(); ++i) {
    const auto members = std::span(*objects).subspan(i * layer.stripe_count, layer.stripe_count);
    if (std::ranges::none_of(members, &ObjectStat::exists)) continue;
    FoundSet& set = existing.emplace_back(sets[i]);
    if (members.size() == 1) set.data_bytes = std::min(set.data_bytes, members[0].size_bytes);
  }
  return existing;
}

// The data of an image that is being migrated is in a place that its header does not name.
bool is_migrating(const Layer& layer) { return (layer.features & RBD_FEATURE_MIGRATING) != 0; }

bool is_same_layer(const Layer& one, const Layer& other) {
  return one.id == other.id && one.has_valid_map == other.has_valid_map &&
         one.overlap_bytes == other.overlap_bytes;
}

}  // namespace

Result<block::ExtentMap> extents_of(const Client& client, const std::string& id,
                                    std::uint64_t snapshot, block::Extent range,
                                    std::uint32_t block_size_bytes, std::size_t max_extents) {
  const std::uint64_t end = range.offset_bytes + range.length_bytes;
  const block::ExtentMap all_data{{range}, end};
  const LayerId top = layer_id(client, id, snapshot);
  const auto layers = read_layers(client, top);
  FARBLOCK_TRY(layers);
  if (end > layers->front().size_bytes || std::ranges::any_of(*layers, is_migrating))
    return all_data;

  Walk walk{{{range.offset_bytes, end}}, end};
  for (const Layer& layer : *layers) {
    if (walk.undecided.empty()) break;
    const auto map = ObjectMap::load(client, layer);
    FARBLOCK_TRY(map);
    const std::size_t limit =
        std::max<std::size_t>(kMaxQuestionsForEachLayer / layer.stripe_count, 1);
    const auto sets = keep_existing(client, layer, walk.sets_that_may_exist(layer, *map, limit));
    FARBLOCK_TRY(sets);
    walk.decide(layer, *sets);
  }

  // Meanwhile a flatten may have moved data up, or a removal may have emptied a layer.
  const auto afterwards = read_layers(client, top);
  FARBLOCK_TRY(afterwards);
  if (!std::ranges::equal(*layers, *afterwards, is_same_layer)) return all_data;
  std::ranges::sort(walk.data, {}, &Range::start);
  block::ExtentBuilder builder({range.offset_bytes, walk.end - range.offset_bytes},
                               block_size_bytes, max_extents);
  for (const Range& each : walk.data) builder.add_data(each.start, each.end);
  builder.add_zeros_until(walk.end);
  return builder.take();
}

Result<std::uint64_t> used_bytes_of(const Client& client, const std::string& id,
                                    std::uint64_t snapshot) {
  const auto layers = read_layers(client, layer_id(client, id, snapshot));
  FARBLOCK_TRY(layers);
  const std::uint64_t size_bytes = layers->front().size_bytes;
  Walk walk{{{0, size_bytes}}, size_bytes};
  for (const Layer& layer : *layers) {
    const auto map = ObjectMap::load(client, layer);
    FARBLOCK_TRY(map);
    if (!map->is_known() || is_migrating(layer)) {
      return fail(Errc::kUnsupported, "the image has no valid object map");
    }
    walk.decide(layer, walk.sets_that_may_exist(layer, *map, SIZE_MAX));
  }
  std::uint64_t used_bytes = 0;
  for (const Range& range : walk.data) used_bytes += range.end - range.start;
  return used_bytes;
}

Result<bool> may_have_objects(const Client& client, const Layer& layer) {
  const auto map = ObjectMap::load(client, layer);
  FARBLOCK_TRY(map);
  const std::uint64_t sets = round_up(layer.size_bytes, set_bytes(layer)) / set_bytes(layer);
  return is_migrating(layer) || map->may_have_any(0, sets * layer.stripe_count);
}

}  // namespace farblock::volume::rbd
