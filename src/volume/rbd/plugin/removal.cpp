#include "removal.h"

#include <algorithm>
#include <thread>

#include "directory.h"
#include "encoding.h"
#include "header.h"
#include "pool.h"
#include "snapshots.h"
#include "volume/rbd/image.h"
#include "volume/rbd/own_names.h"
#include "watchers.h"

namespace farblock::volume::rbd {
namespace {

// This target closes its own handle in the background, and another's clean-up has one for a moment.
constexpr Duration kWaitForClose = std::chrono::seconds(2);
constexpr Duration kCloseRetryInterval = std::chrono::milliseconds(50);

Result<> check_nothing_depends_on_it(rbd_image_t image, const Header& header,
                                     const std::string& name) {
  for (const Header::Snapshot& snapshot : header.snapshots) {
    rbd_snap_namespace_type_t type{};
    if (creator_of_snapshot(snapshot.name) ||
        (rbd_snap_get_namespace_type(image, snapshot.id, &type) == 0 &&
         (type == RBD_SNAP_NAMESPACE_TYPE_TRASH || type == RBD_SNAP_NAMESPACE_TYPE_MIRROR))) {
      continue;
    }
    return fail(Errc::kBusy,
                "its image has the Ceph snapshot '{}', which farblock did not make; remove that "
                "first, with `rbd snap rm`",
                printable(snapshot.name));
  }
  rbd_group_info_t group{};
  FARBLOCK_TRY(check(rbd_get_group(image, &group, sizeof(group)), "examine the image"));
  const std::string group_name = group.name;
  rbd_group_info_cleanup(&group, sizeof(group));
  if (!group_name.empty()) {
    return fail(Errc::kBusy,
                "its image is in the Ceph group '{}'; take {} out with `rbd group image rm`",
                printable(group_name), name);
  }
  if ((header.features & RBD_FEATURE_MIGRATING) != 0) {
    return fail(Errc::kBusy, "its image is being migrated; see `rbd status`");
  }
  return {};
}

Failure in_use_by(const Watcher& watcher) {
  return fail(Errc::kBusy,
              "it is open on another target or in another Ceph client, at {}; stop its users "
              "there, and wait a few seconds",
              printable(watcher.address));
}

Result<> wait_until_unused(const Client& client, rbd_image_t image, const std::string& id,
                           RbdCall& call) {
  const TimePoint start = os::now();
  for (;; std::this_thread::sleep_for(kCloseRetryInterval)) {
    const auto watchers = watchers_of(image);
    FARBLOCK_TRY(watchers);
    ++call.steps;
    if (watchers->empty()) return {};
    if (os::now() < start + kWaitForClose) continue;
    const auto answers = ping_watchers(client, header_object(id));
    FARBLOCK_TRY(answers);
    if (answers->silent != answers->all || os::now() > start + kRbdSilentClientWait) {
      return in_use_by(watchers->front());
    }
  }
}

// librbd removes an image by way of the trash, where an interrupted removal stays.
Result<> finish_removal(const Client& client, const std::string& id, RbdCall& call) {
  rbd_trash_image_info_t entry{};
  const int found = rbd_trash_get(client.pool.get(), id.c_str(), &entry);
  if (found == -ENOENT) return {};
  FARBLOCK_TRY(check(found, "read Ceph's trash"));
  const bool is_ours = entry.source == RBD_TRASH_IMAGE_SOURCE_REMOVING &&
                       parse_rbd_name(kRbdDeletedPrefix, entry.name);
  rbd_trash_get_cleanup(&entry);
  if (!is_ours) return {};
  // From "moving", in which librbd would not touch it, to "normal". Any other state stays.
  change_object(client, "rbd_trash", [&](rados_write_op_t write) {
    rbd::call(write, "trash_state_set", encoded(id) + '\0' + '\1');
  });
  return check(
      rbd_trash_remove_with_progress(client.pool.get(), id.c_str(), false, count_step, &call),
      "remove an image");
}

bool is_in_claim(const Header& header, const std::string& address) {
  const auto record = header.metadata.find(kRbdClaimKey);
  return record != header.metadata.end() && record->second.find(address) != std::string::npos;
}

// Errors: kBusy if one has to stay for now. `freed` has just lost its last clone.
Result<> remove_unused_snapshots(const Client& client, const std::string& id, const Header& header,
                                 bool is_deleted, std::uint64_t freed, RbdCall& call) {
  const std::vector<Header::Snapshot> unused = header.unused_snapshots();
  if (unused.empty()) return {};
  const auto clients = ping_watchers(client, header_object(id));
  FARBLOCK_TRY(clients);
  if (!clients->silent.empty()) return fail(Errc::kBusy, "a client of the image does not answer");
  ImageHandle image(nullptr, rbd_close);
  for (const Header::Snapshot& snapshot : unused) {
    // A client that is still there removes its own.
    if (snapshot.id != freed &&
        clients->all.contains(creator_of_snapshot(snapshot.name).value_or(0)))
      continue;
    if (!image) FARBLOCK_TRY(assign(image, open_by_id(client, id, false)));
    // librbd would break the lock of a dead target, whose writer then could not go on.
    const auto owner = lock_owner_of(image.get());
    FARBLOCK_TRY(owner);
    if (*owner && (*owner)->id == 0 && !is_deleted && is_in_claim(header, (*owner)->address)) {
      return fail(Errc::kBusy, "the image's lock has a dead owner");
    }
    FARBLOCK_TRY(remove_snapshot(client, image.get(), id, snapshot.name));
    ++call.steps;
  }
  return {};
}

// Its clones need only its snapshots. If it has a parent, Ceph would first copy that into them.
Result<> drop_present_content(const Client& client, const Layer& layer, RbdCall& call) {
  if (layer.parent || layer.size_bytes == 0) return {};
  const auto image = open_by_id(client, layer.id.image, false);
  FARBLOCK_TRY(image);
  return check(rbd_resize2(image->get(), 0, true, count_step, &call), "empty a deleted image");
}

// Returns the parent, if that has lost a clone. Errors: kBusy if the image needs another try.
Result<std::optional<LayerId>> tidy_one(const Client& client, const LayerId& which, RbdCall& call) {
  const std::optional<LayerId> none;
  const std::string& id = which.image;
  auto name = name_of(client, id);
  FARBLOCK_TRY(name);
  if (const auto draft = parse_rbd_name(kRbdDraftPrefix, *name)) {
    const auto present = Presence::of(client, draft->client_id);
    FARBLOCK_TRY(present);
    if (*present) return fail(Errc::kBusy, "a command is working on it");
    name = mark_deleted(client, id, *name);
    FARBLOCK_TRY(name);
  }
  const auto deleted = parse_rbd_name(kRbdDeletedPrefix, *name);
  if (deleted) FARBLOCK_TRY(forget_name(client, deleted->volume, id));

  // An interrupted creation or removal leaves a name with no header.
  const auto header = read_header(client, id);
  if (!header && header.error().code != Errc::kNotFound) return fail(header.error());
  Layer layer;
  if (header) {
    FARBLOCK_TRY(
        remove_unused_snapshots(client, id, *header, deleted.has_value(), which.snapshot, call));
    if (!deleted && !name->empty()) return none;
    const auto clients = ping_watchers(client, header_object(id));
    FARBLOCK_TRY(clients);
    if (!clients->all.empty()) return fail(Errc::kBusy, "a client has it open");
    FARBLOCK_TRY(assign(layer, read_layer(client, layer_id(client, id))));
    if (header->has_clones()) {
      if (deleted) FARBLOCK_TRY(drop_present_content(client, layer, call));
      return none;
    }
  }
  if (deleted) {
    FARBLOCK_TRY(
        check(rbd_remove_with_progress(client.pool.get(), name->c_str(), count_step, &call),
              "remove an image"));
    FARBLOCK_TRY(forget_name(client, *name, id));
  } else {
    FARBLOCK_TRY(finish_removal(client, id, call));
  }
  return layer.parent && is_in_own_pool(client, *layer.parent) ? layer.parent : none;
}

}  // namespace

// The image is a draft between the two looks at its watchers. So no clean-up has touched it if it
// has to get its name back.
Result<std::string> unlink_image(const Client& client, const std::string& name, RbdCall& call) {
  auto id = id_of(client, name);
  FARBLOCK_TRY(id);
  if (id->empty()) return fail(Errc::kNotFound, "there is no such image");
  const auto presence = Presence::announce(client);
  FARBLOCK_TRY(presence);
  const auto image = open_by_id(client, *id, true);
  FARBLOCK_TRY(image);
  FARBLOCK_TRY(wait_until_unused(client, image->get(), *id, call));
  const auto header = read_header(client, *id);
  FARBLOCK_TRY(header);
  FARBLOCK_TRY(check_nothing_depends_on_it(image->get(), *header, name));
  if (call.abandoned) return fail(Errc::kCancelled, "it has timed out");

  const std::string draft =
      new_rbd_name(kRbdDraftPrefix, {rados_get_instance_id(client.rados.get()), name});
  FARBLOCK_TRY(hide(client, *id, name, draft));
  const auto latecomers = watchers_of(image->get());
  if (!latecomers || !latecomers->empty()) {
    FARBLOCK_TRY(publish(client, *id, draft, name));
    return latecomers ? in_use_by(latecomers->front()) : fail(latecomers.error());
  }
  FARBLOCK_TRY(mark_deleted(client, *id, draft));
  return id;
}

Result<std::string> tidy_image(const Client& client, const std::string& id, RbdCall& call) {
  for (LayerId next = layer_id(client, id);;) {
    const auto parent = tidy_one(client, next, call);
    ++call.steps;
    if (!parent) {
      // With kNotFound, another target has been at work on it.
      const Errc code = parent.error().code;
      if (code == Errc::kBusy || code == Errc::kNotFound) return next.image;
      return fail(parent.error());
    }
    if (!*parent) return std::string();
    next = **parent;
  }
}

}  // namespace farblock::volume::rbd
