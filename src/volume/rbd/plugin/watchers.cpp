#include "watchers.h"

#include "encoding.h"

namespace farblock::volume::rbd {

Result<std::vector<Watcher>> watchers_of(rbd_image_t image) {
  std::vector<rbd_image_watcher_t> listed;
  std::size_t count = 8;
  int returned = -ERANGE;
  while (returned == -ERANGE) {
    listed.resize(count);
    returned = rbd_watchers_list(image, listed.data(), &count);
  }
  FARBLOCK_TRY(check(returned, "list the image's clients"));
  std::vector<Watcher> watchers;
  for (const rbd_image_watcher_t& each : std::span(listed).first(count)) {
    watchers.push_back({each.addr, static_cast<std::uint64_t>(each.id)});
  }
  rbd_watchers_list_cleanup(listed.data(), count);
  return watchers;
}

Result<bool> has_features(rbd_image_t image, std::uint64_t features) {
  std::uint64_t present = 0;
  FARBLOCK_TRY(check(rbd_get_features(image, &present), "examine the image"));
  return (present & features) == features;
}

Result<std::optional<Watcher>> lock_owner_of(rbd_image_t image) {
  const auto lockable = has_features(image, RBD_FEATURE_EXCLUSIVE_LOCK);
  FARBLOCK_TRY(lockable);
  if (!*lockable) return std::optional<Watcher>();
  rbd_lock_mode_t mode{};
  char* address = nullptr;
  std::size_t count = 1;
  const int returned = rbd_lock_get_owners(image, &mode, &address, &count);
  if (returned == -ENOENT || (returned >= 0 && count == 0)) return std::optional<Watcher>();
  if (returned == -EBUSY) {
    return fail(Errc::kBusy, "the image has a lock made by hand; see `rbd lock ls`");
  }
  FARBLOCK_TRY(check(returned, "find the owner of the image's lock"));
  Watcher owner{address};
  rbd_lock_get_owners_cleanup(&address, count);
  const auto watchers = watchers_of(image);
  FARBLOCK_TRY(watchers);
  for (const Watcher& each : *watchers) {
    if (each.address == owner.address) owner.id = each.id;
  }
  return std::optional(owner);
}

Result<Answers> notify_watchers(const Client& client, const std::string& object, Notice notice,
                                std::uint64_t token) {
  constexpr std::uint64_t kTimeoutMilliseconds = 2000;
  const std::string message =
      encoded_structure(encoded32(static_cast<std::uint32_t>(notice)) + encoded64(token));
  char* buffer = nullptr;
  std::size_t size = 0;
  const int returned =
      rados_notify2(client.pool.get(), object.c_str(), message.data(),
                    static_cast<int>(message.size()), kTimeoutMilliseconds, &buffer, &size);
  const std::string reply(std::string_view(buffer, size));
  rados_buffer_free(buffer);
  if (returned != -ETIMEDOUT) FARBLOCK_TRY(check(returned, "notify the image's clients"));

  // A client has several watches. Each is named by the client's number and by one of its own.
  Answers answers;
  Decoder fields(reply);
  for (std::uint32_t left = fields.number32(); left > 0 && fields.ok(); --left) {
    const std::uint64_t id = fields.number64();
    fields.number64();
    const std::string answer = fields.text();
    answers.all.insert(id);
    if (answer == kAgreed) answers.agreed.insert(id);
    if (answer == kDeclined) answers.declined.insert(id);
  }
  for (std::uint32_t left = fields.number32(); left > 0 && fields.ok(); --left) {
    const std::uint64_t id = fields.number64();
    fields.number64();
    answers.all.insert(id);
    answers.silent.insert(id);
  }
  if (!fields.ok()) return fail(Errc::kTimedOut, "Ceph has not said which clients have answered");
  return answers;
}

}  // namespace farblock::volume::rbd
