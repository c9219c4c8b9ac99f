// librbd blocks an image's writes while the monitors give a snapshot its number, which takes from
// 50 ms to a second. And it blocks only one client's, so an image with no lock gets no one moment.
//
// So this takes librbd's steps in another order. It gets the number first. Only then does it pause
// all clients, enter the snapshot in the header, copy the object map, and have them read the
// header. Unlike librbd it marks no object as clean, so `rbd du` and `rbd diff --whole-object`
// count more than has changed.
#include "snapshots.h"

#include "encoding.h"
#include "header.h"
#include "os/random.h"
#include "volume/rbd/own_names.h"
#include "watchers.h"

namespace farblock::volume::rbd {
namespace {

using Outcome = RbdImage::Snapshot;

// Whether every client that could write is one that pauses.
Result<Outcome> judge_clients(const Client& client, const Answers& answers) {
  if (!answers.silent.empty()) return Outcome::kSilentClient;
  if (answers.agreed.size() + answers.declined.size() != answers.all.size())
    return Outcome::kOtherClient;
  const auto owner = lock_owner_of(client.image.get());
  FARBLOCK_TRY(owner);
  if (*owner && !answers.all.contains((*owner)->id)) return Outcome::kOtherClient;
  return answers.all_agreed() ? Outcome::kTaken : Outcome::kSpoiled;
}

// Returns false if another snapshot was quicker, or if a writer has come and gone.
Result<bool> add_snapshot(const Client& client, const Layer& head, const std::string& name,
                          std::uint64_t number) {
  const std::string& id = head.id.image;
  rados_ioctx_t pool = client.pool.get();
  const std::string head_map = object_map_name(id, LIBRADOS_SNAP_HEAD);
  const bool has_map = (head.features & RBD_FEATURE_OBJECT_MAP) != 0;
  std::string map;
  if (has_map) FARBLOCK_TRY(assign(map, read_object(pool, head_map)));

  const int added = change_object(client, header_object(id), [&](rados_write_op_t write) {
    rados_write_op_assert_exists(write);
    call(write, "snapshot_add", encoded(name) + encoded64(number));
  });
  if (added == -ESTALE) return false;
  if (added == -EDQUOT) {
    return fail(
        Errc::kNoResources,
        "the image has as many snapshots as `rbd snap limit set` allows, or its pool is full");
  }
  FARBLOCK_TRY(check(added, "take a snapshot"));

  if (has_map) {
    FARBLOCK_TRY(
        check(rados_write_full(pool, object_map_name(id, number).c_str(), map.data(), map.size()),
              "copy the image's object map"));
    const auto again = read_object(pool, head_map);
    FARBLOCK_TRY(again);
    if (*again != map) return false;
  }
  const auto told = notify_watchers(client, header_object(id), Notice::kHeaderChanged);
  FARBLOCK_TRY(told);
  return told->silent.empty();
}

}  // namespace

Result<Outcome> snapshot_during_pause(const Client& client, const std::string& id,
                                      const std::string& name) {
  const auto head = read_layer(client, layer_id(client, id));
  FARBLOCK_TRY(head);
  constexpr std::uint64_t kKnownFeatures = RBD_FEATURE_LAYERING | RBD_FEATURE_STRIPINGV2 |
                                           RBD_FEATURE_EXCLUSIVE_LOCK | RBD_FEATURE_OBJECT_MAP |
                                           RBD_FEATURE_FAST_DIFF | RBD_FEATURE_DEEP_FLATTEN |
                                           RBD_FEATURE_DATA_POOL | RBD_FEATURE_OPERATIONS;
  if ((head->features & ~kKnownFeatures) != 0) return Outcome::kOtherClient;

  // A silent client would prolong the pause of all others, so it is looked for beforehand.
  const std::string header = header_object(id);
  const auto present = ping_watchers(client, header);
  FARBLOCK_TRY(present);
  auto outcome = judge_clients(client, *present);
  if (!outcome || *outcome != Outcome::kTaken) return outcome;

  const auto data_pool = open_pool_by_id(client, head->data_pool, client.name_space);
  FARBLOCK_TRY(data_pool);
  std::uint64_t number = 0;
  FARBLOCK_TRY(
      check(rados_ioctx_selfmanaged_snap_create(data_pool->get(), &number), "take a snapshot"));

  const std::uint64_t token = os::random_id();
  const auto paused = notify_watchers(client, header, Notice::kPause, token);
  const auto added = paused && paused->all_agreed() ? add_snapshot(client, *head, name, number)
                                                    : Result<bool>(false);
  const auto resumed = notify_watchers(client, header, Notice::kResume, token);
  FARBLOCK_TRY(paused);
  FARBLOCK_TRY(added);
  FARBLOCK_TRY(resumed);
  if (!*added) return Outcome::kSpoiled;
  outcome = judge_clients(client, *resumed);
  FARBLOCK_TRY(outcome);
  return *outcome == Outcome::kTaken ? Outcome::kTaken : Outcome::kSpoiled;
}

Result<std::vector<std::string>> unused_snapshots(const Client& client, const std::string& id) {
  const auto header = read_header(client, id);
  FARBLOCK_TRY(header);
  const std::vector<Header::Snapshot> candidates = header->unused_snapshots();
  std::vector<std::string> unused;
  if (candidates.empty()) return unused;
  const auto clients = ping_watchers(client, header_object(id));
  FARBLOCK_TRY(clients);
  if (!clients->silent.empty()) return fail(Errc::kBusy, "a client of the image does not answer");
  for (const Header::Snapshot& each : candidates) {
    const std::uint64_t creator = creator_of_snapshot(each.name).value_or(0);
    if (creator == rados_get_instance_id(client.rados.get()) || !clients->all.contains(creator)) {
      unused.push_back(each.name);
    }
  }
  return unused;
}

Result<> remove_snapshot(const Client& client, rbd_image_t image, const std::string& id,
                         const std::string& name) {
  // If its maker was killed, the lock's owner may not have heard of it.
  FARBLOCK_TRY(notify_watchers(client, header_object(id), Notice::kHeaderChanged));
  const int returned = rbd_snap_remove(image, name.c_str());
  return returned == -ENOENT ? Result<>() : check(returned, "remove a snapshot");
}

}  // namespace farblock::volume::rbd
