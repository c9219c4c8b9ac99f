// Hashes the image's time of modification and the versions of a sample of its objects.
//
// librbd keeps no count of changes. A rollback gives every object that exists a new version, so a
// sample shows it. librbd's writers renew the time of modification if it is a minute old. Neither
// changes when a snapshot is made or removed, or when the image grows.
#include "fingerprint.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <vector>

#include "objects.h"
#include "os/bytes.h"

namespace farblock::volume::rbd {
namespace {

// Partition tables and superblocks are near the start, so half of the sample is taken there.
std::vector<std::uint64_t> sample_of(std::uint64_t objects) {
  constexpr std::uint64_t kHalf = 128;
  const std::uint64_t first = std::min(objects, kHalf);
  const std::uint64_t spread = std::min(objects - first, kHalf);
  std::vector<std::uint64_t> numbers;
  for (std::uint64_t i = 0; i < first; ++i) numbers.push_back(i);
  for (std::uint64_t i = 1; i <= spread; ++i) {
    numbers.push_back(first - 1 + (objects - first) * i / spread);
  }
  return numbers;
}

// As Ceph encodes a time.
struct Timestamp {
  Le32 seconds;
  Le32 nanoseconds;
};
static_assert(sizeof(Timestamp) == 8);

// librbd would answer with the time that it read when it opened the image.
Result<Timestamp> modification_time(const Client& client, const std::string& id) {
  Timestamp time{};
  FARBLOCK_TRY(
      check(rados_exec(client.pool.get(), header_object(id).c_str(), "rbd", "get_modify_timestamp",
                       "", 0, reinterpret_cast<char*>(&time), sizeof(time)),
            "read when the image was modified"));
  return time;
}

}  // namespace

Result<std::uint64_t> fingerprint_of(const Client& client, const std::string& id,
                                     std::uint64_t size_bytes) {
  rbd_image_t image = client.image.get();
  rbd_image_info_t info{};
  FARBLOCK_TRY(check(rbd_stat(image, &info, sizeof(info)), "examine the image"));
  std::array<char, 256> prefix{};
  FARBLOCK_TRY(check(rbd_get_block_name_prefix(image, prefix.data(), prefix.size()),
                     "read the names of the image's objects"));
  std::vector<std::string> objects;
  for (const std::uint64_t number : sample_of((size_bytes + info.obj_size - 1) / info.obj_size)) {
    objects.push_back(fmt::format("{}.{:016x}", prefix.data(), number));
  }

  const auto data_pool = open_pool_by_id(client, rbd_get_data_pool_id(image), client.name_space);
  FARBLOCK_TRY(data_pool);
  const auto found = stat_objects(data_pool->get(), objects);
  FARBLOCK_TRY(found);
  std::string versions;
  for (const ObjectStat& object : *found) versions += fmt::format(" {}", object.version);
  const auto modified = modification_time(client, id);
  FARBLOCK_TRY(modified);
  return XXH64(versions.data(), versions.size(), XXH64(&*modified, sizeof(*modified), 0));
}

// Ceph has no call that sets another time than the present, so this writes the header's entry.
Result<> backdate_modification(const Client& client, const std::string& id) {
  // librbd's minute, and another for a clock that is behind.
  constexpr std::time_t kAgeSeconds = 120;
  const auto modified = modification_time(client, id);
  FARBLOCK_TRY(modified);
  const auto latest = static_cast<std::uint32_t>(std::time(nullptr) - kAgeSeconds);
  if (modified->seconds <= latest) return {};
  const Timestamp earlier{latest, 0};
  const char* const name = "modify_timestamp";
  const char* const value = reinterpret_cast<const char*>(&earlier);
  const std::size_t size = sizeof(earlier);
  return change_header(
      client, id, "set the image's time of modification",
      [&](rados_write_op_t write) { rados_write_op_omap_set(write, &name, &value, &size, 1); });
}

}  // namespace farblock::volume::rbd
