#include "directory.h"

#include <thread>

#include "encoding.h"
#include "objects.h"
#include "volume/rbd/own_names.h"
#include "watchers.h"

namespace farblock::volume::rbd {
namespace {

// How long another command is given to finish with the name that it is giving or taking.
constexpr unsigned kNameAttempts = 10;
constexpr Duration kNameRetryInterval = std::chrono::milliseconds(50);

std::string id_object(const std::string& name) { return "rbd_id." + name; }

Result<std::string> look_up(const Client& client, const std::string& object, const Method& method) {
  const auto answer = ask(client.pool.get(), object, {method});
  if (!answer && answer.error().code == Errc::kNotFound) return std::string();
  FARBLOCK_TRY(answer);
  return Decoder(answer->front()).text();
}

int create_id_object(const Client& client, const std::string& name, const std::string& id) {
  return change_object(client, id_object(name), [&](rados_write_op_t write) {
    rados_write_op_create(write, LIBRADOS_CREATE_EXCLUSIVE, nullptr);
    call(write, "set_id", encoded(id));
  });
}

Failure name_is_taken() { return fail(Errc::kBusy, "another image has taken the name meanwhile"); }

Result<> rename_in_directory(const Client& client, const std::string& id, const std::string& from,
                             const std::string& to) {
  const int returned = change_object(client, kDirectory, [&](rados_write_op_t write) {
    call(write, "dir_rename_image", encoded(from) + encoded(to) + encoded(id));
  });
  if (returned == -EEXIST) return name_is_taken();
  if (returned == -ENOENT || returned == -ESTALE) {
    return fail(Errc::kNotFound, "another client has renamed or removed the image meanwhile");
  }
  return check(returned, "rename an image");
}

// Removes an id object that an interrupted command has left. Its draft is given up first, so that
// the command cannot list an image under this name if it does go on.
Result<> free_name(const Client& client, const std::string& name, bool from_draft) {
  const auto holder = look_up(client, id_object(name), {"get_id", ""});
  FARBLOCK_TRY(holder);
  if (holder->empty()) return {};
  const auto listed_as = name_of(client, *holder);
  FARBLOCK_TRY(listed_as);
  if (*listed_as == name) return name_is_taken();
  if (!parse_rbd_name(kRbdDraftPrefix, *listed_as)) {
    const bool is_stale = listed_as->empty() || parse_rbd_name(kRbdDeletedPrefix, *listed_as);
    return is_stale ? forget_name(client, name, *holder) : Result<>();
  }
  if (!from_draft) return {};
  const auto deleted = mark_deleted(client, *holder, *listed_as);
  if (!deleted && deleted.error().code != Errc::kNotFound) return fail(deleted.error());
  return {};
}

}  // namespace

Result<std::string> id_of(const Client& client, const std::string& name) {
  return look_up(client, kDirectory, {"dir_get_id", encoded(name)});
}

Result<std::string> name_of(const Client& client, const std::string& id) {
  return look_up(client, kDirectory, {"dir_get_name", encoded(id)});
}

Result<bool> leads_to(const Client& client, const std::string& name, const std::string& id) {
  const auto found = look_up(client, id_object(name), {"get_id", ""});
  FARBLOCK_TRY(found);
  return *found == id;
}

Result<> forget_name(const Client& client, const std::string& name, const std::string& id) {
  constexpr int kLowestErrno = -4095;  // A comparison that fails returns less.
  const std::string content = encoded(id);
  const int returned = change_object(client, id_object(name), [&](rados_write_op_t write) {
    rados_write_op_assert_exists(write);
    rados_write_op_cmpext(write, content.data(), content.size(), 0, nullptr);
    rados_write_op_remove(write);
  });
  if (returned == -ENOENT || returned <= kLowestErrno) return {};
  return check(returned, "remove an image's name");
}

Result<> publish(const Client& client, const std::string& id, const std::string& hidden,
                 const std::string& name) {
  FARBLOCK_TRY(forget_name(client, hidden, id));
  int created = create_id_object(client, name, id);
  for (unsigned attempt = 1; created == -EEXIST; ++attempt) {
    if (attempt > kNameAttempts) return name_is_taken();
    std::this_thread::sleep_for(kNameRetryInterval);
    FARBLOCK_TRY(free_name(client, name, attempt == kNameAttempts));
    created = create_id_object(client, name, id);
  }
  FARBLOCK_TRY(check(created, "name the image"));
  Result<> renamed = rename_in_directory(client, id, hidden, name);
  if (!renamed) static_cast<void>(forget_name(client, name, id));
  return renamed;
}

Result<> hide(const Client& client, const std::string& id, const std::string& name,
              const std::string& hidden) {
  FARBLOCK_TRY(rename_in_directory(client, id, name, hidden));
  return forget_name(client, name, id);
}

// The new id object is only for Ceph's tools. It comes last, so that none is left without an image.
Result<std::string> mark_deleted(const Client& client, const std::string& id,
                                 const std::string& draft) {
  const OwnRbdName parts = parse_rbd_name(kRbdDraftPrefix, draft).value_or(OwnRbdName());
  const std::string deleted = new_rbd_name(kRbdDeletedPrefix, parts);
  FARBLOCK_TRY(forget_name(client, draft, id));
  FARBLOCK_TRY(rename_in_directory(client, id, draft, deleted));
  FARBLOCK_TRY(forget_name(client, parts.volume, id));
  create_id_object(client, deleted, id);
  return deleted;
}

Result<std::unique_ptr<Presence>> Presence::announce(const Client& client) {
  const auto on_notice = [](void* pool, std::uint64_t id, std::uint64_t watch, std::uint64_t, void*,
                            std::size_t) { rados_notify_ack(pool, kDirectory, id, watch, "", 0); };
  const auto on_error = [](void*, std::uint64_t, int) {};
  rados_ioctx_t pool = client.pool.get();
  std::uint64_t watch = 0;
  int returned = rados_watch2(pool, kDirectory, &watch, on_notice, on_error, pool);
  if (returned == -ENOENT) {  // The pool has never had an image.
    returned = change_object(client, kDirectory, [](rados_write_op_t write) {
      rados_write_op_create(write, LIBRADOS_CREATE_IDEMPOTENT, nullptr);
    });
    if (returned >= 0) returned = rados_watch2(pool, kDirectory, &watch, on_notice, on_error, pool);
  }
  if (returned == -EPERM || returned == -EACCES) {
    return fail(Errc::kAccessDenied,
                "Ceph's user may not change the pool; it needs `profile rbd` there");
  }
  FARBLOCK_TRY(check(returned, "watch the pool's directory"));
  return std::make_unique<Presence>(client, watch);
}

Result<bool> Presence::of(const Client& asking, std::uint64_t client_id) {
  const auto answers = ping_watchers(asking, kDirectory);
  FARBLOCK_TRY(answers);
  return answers->all.contains(client_id);
}

Presence::~Presence() {
  rados_unwatch2(client_.pool.get(), watch_);
  rados_watch_flush(client_.rados.get());
}

}  // namespace farblock::volume::rbd
