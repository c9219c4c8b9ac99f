#include "client.h"

#include <fcntl.h>

#include <array>

#include "os/file.h"
#include "volume/rbd/image.h"
#include "volume/rbd/own_names.h"

namespace farblock::volume::rbd {
namespace {

struct Setting {
  const char* name;
  const char* value;
  bool required;  // Refuse to serve an image whose own or whose pool's settings override it.
};

constexpr std::array kSettings = {
    Setting{"rbd_cache", "false", true},
    Setting{"rbd_persistent_cache_mode", "disabled", true},
    Setting{"rbd_blocklist_on_break_lock", "true", true},
    // With any other value, librados 16 sends a command that the monitors reject.
    Setting{"rbd_blocklist_expire_seconds", "0", true},
    // A write that has timed out can still land.
    Setting{"rados_osd_op_timeout", "0", false},
    // It makes readers take the lock.
    Setting{"rbd_clone_copy_on_read", "false", true},
    // The calls come from a thread that may block; librbd need not pass them to yet another.
    Setting{"rbd_non_blocking_aio", "false", false},
};

std::string setting_of(rados_t rados, const char* name) {
  std::array<char, 4096> value{};
  rados_conf_get(rados, name, value.data(), value.size());
  return value.data();
}

// Ceph takes a path for a list, and expands $ in it. Such a path is given by its descriptor.
Result<std::string> path_for_ceph(const std::string& path, std::vector<os::Fd>& kept) {
  if (path.empty()) return path;
  os::Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) return fail_errno("cannot read {}", path);
  if (path.find_first_of(",;= \t$") == std::string::npos) return path;
  return os::path_of_descriptor(kept.emplace_back(std::move(file)).get());
}

Result<> configure(Client& client, const RbdSpec& spec) {
  rados_t rados = client.rados.get();
  const auto conf = path_for_ceph(spec.conf, client.files);
  FARBLOCK_TRY(conf);
  const auto keyring = path_for_ceph(spec.keyring, client.files);
  FARBLOCK_TRY(keyring);
  const int read = rados_conf_read_file(rados, conf->empty() ? nullptr : conf->c_str());
  FARBLOCK_TRY(check(rados_conf_parse_env(rados, nullptr), "use CEPH_ARGS"));
  if (read != -ENOENT) {
    FARBLOCK_TRY(check(read, "read Ceph's configuration file"));
  } else if (setting_of(rados, "mon_host").empty()) {
    return fail(Errc::kNotFound, "there is no ceph.conf; name it with ,conf=PATH or CEPH_CONF");
  }
  if (!spec.keyring.empty()) {
    FARBLOCK_TRY(check(rados_conf_set(rados, "keyring", keyring->c_str()), "set the keyring"));
  }
  for (const Setting& setting : kSettings) {
    if (const int set = rados_conf_set(rados, setting.name, setting.value); set != -ENOENT) {
      FARBLOCK_TRY(check(set, "configure Ceph's client"));
    }
  }
  return {};
}

Result<> reach_monitors(rados_t rados, const std::string& user) {
  const int returned = rados_connect(rados);
  switch (-returned) {
    case ETIMEDOUT:
      return fail(Errc::kTimedOut, "timed out: no Ceph monitor answers at {}",
                  setting_of(rados, "mon_host"));
    case EPERM:
    case EACCES:
    case EOPNOTSUPP:
      return fail(Errc::kAccessDenied, "Ceph refuses {}; check ,user= and ,keyring=", user);
    case ENOENT:
      return fail(Errc::kNotFound,
                  "Ceph finds no monitor's address, or no key for {}; check `mon host` in "
                  "ceph.conf, and ,keyring=",
                  user);
    default: return check(returned, "connect to Ceph");
  }
}

Result<> open_pool(Client& client, const RbdSpec& spec) {
  rados_ioctx_t pool = nullptr;
  const int returned = rados_ioctx_create(client.rados.get(), spec.pool.c_str(), &pool);
  if (returned == -ENOENT) {
    return fail(Errc::kNotFound, "there is no pool {}; see `ceph osd pool ls`", spec.pool);
  }
  FARBLOCK_TRY(check(returned, "open its pool"));
  client.pool.reset(pool);
  client.name_space = spec.name_space;
  rados_ioctx_set_namespace(pool, spec.name_space.c_str());
  return {};
}

// By its id, since the name may have passed to another image meanwhile.
Result<> open_reader(Client& client) {
  std::array<char, 256> id{};
  FARBLOCK_TRY(check(rbd_get_id(client.image.get(), id.data(), id.size()), "read its id"));
  return assign(client.reader, open_by_id(client, id.data(), false));
}

Result<> check_overrides(rbd_image_t image) {
  std::vector<rbd_config_option_t> options;
  int count = 0;
  int listed = -ERANGE;
  while (listed == -ERANGE) {
    options.resize(count);
    listed = rbd_config_image_list(image, options.data(), &count);
  }
  FARBLOCK_TRY(check(listed, "read its settings"));
  Result<> result;
  for (const rbd_config_option_t& option : std::span(options).first(count)) {
    for (const Setting& setting : kSettings) {
      if (!setting.required || option.source == RBD_CONFIG_SOURCE_CONFIG ||
          std::string_view(option.name) != setting.name ||
          std::string_view(option.value) == setting.value) {
        continue;
      }
      result = fail(Errc::kUnsupported,
                    "its {0} sets {1} to {2}, which is not safe here; undo that with `rbd config "
                    "{0} remove`",
                    option.source == RBD_CONFIG_SOURCE_POOL ? "pool" : "image", option.name,
                    printable(option.value));
    }
  }
  rbd_config_image_list_cleanup(options.data(), count);
  return result;
}

Result<> check_features(std::uint64_t features) {
  if ((features & RBD_FEATURE_EXCLUSIVE_LOCK) == 0) {
    return fail(Errc::kUnsupported,
                "a writer cannot be fenced without the exclusive-lock feature; run `rbd feature "
                "enable IMAGE exclusive-lock`, or add ,read-only or ,shared");
  }
  if ((features & RBD_FEATURE_JOURNALING) != 0) {
    return fail(Errc::kUnsupported,
                "with the journaling feature even a reader takes the lock; run `rbd feature "
                "disable IMAGE journaling`, or add ,read-only or ,shared");
  }
  return {};
}

Result<> open_checked(Client& client, const Spec& spec) {
  const bool only_reads = spec.read_only || !spec.rbd.snapshot.empty();
  Result<> opened = assign(client.image, open_handle(client, spec.rbd));
  std::uint64_t features = 0;
  if (opened) FARBLOCK_TRY(check(rbd_get_features(client.image.get(), &features), "examine it"));
  if (only_reads && (opened ? (features & RBD_FEATURE_JOURNALING) != 0
                            : opened.error().code == Errc::kAccessDenied)) {
    client.watches = false;
    client.image.reset();
    opened = assign(client.image, open_handle(client, spec.rbd));
  }
  FARBLOCK_TRY(opened);
  if (!only_reads && !spec.shared) FARBLOCK_TRY(check_features(features));
  if (spec.rbd.snapshot.empty()) FARBLOCK_TRY(check_overrides(client.image.get()));
  // With journaling every handle takes the lock, even to read.
  const bool needs_reader = !only_reads && (features & RBD_FEATURE_EXCLUSIVE_LOCK) != 0 &&
                            (features & RBD_FEATURE_JOURNALING) == 0;
  return needs_reader ? open_reader(client) : Result<>();
}

}  // namespace

Result<> check(int returned, const char* action) {
  if (returned >= 0) return {};
  if (returned == -ESHUTDOWN) return fail(Errc::kDisconnected, "{}", kBlocklisted);
  Error cause = errno_error(-returned);
  if (cause.code == Errc::kDisconnected) cause.code = Errc::kIo;
  return fail(cause, "cannot {}", action);
}

Result<ImageHandle> open_handle(const Client& client, const RbdSpec& spec) {
  rbd_image_t image = nullptr;
  const int returned = (client.watches ? rbd_open : rbd_open_read_only)(
      client.pool.get(), spec.image.c_str(), &image,
      spec.snapshot.empty() ? nullptr : spec.snapshot.c_str());
  if (returned == -ENOENT) {
    return fail(Errc::kNotFound, "there is no such {}; see `rbd ls --long`",
                spec.snapshot.empty() ? "image" : "image or snapshot");
  }
  if (returned == -EPERM || returned == -EACCES) {
    return fail(Errc::kAccessDenied, "Ceph's user may not use it; it needs `profile rbd` there");
  }
  FARBLOCK_TRY(check(returned, "open it"));
  return ImageHandle(image, rbd_close);
}

Result<ImageHandle> open_by_id(const Client& client, const std::string& id, bool read_only) {
  rbd_image_t image = nullptr;
  FARBLOCK_TRY(check((read_only ? rbd_open_by_id_read_only : rbd_open_by_id)(
                         client.pool.get(), id.c_str(), &image, nullptr),
                     "open it"));
  return ImageHandle(image, rbd_close);
}

int change_object(const Client& client, const std::string& object,
                  const std::function<void(rados_write_op_t)>& describe) {
  const std::unique_ptr<void, void (*)(rados_write_op_t)> write(rados_create_write_op(),
                                                                rados_release_write_op);
  describe(write.get());
  return rados_write_op_operate(write.get(), client.pool.get(), object.c_str(), nullptr, 0);
}

Result<> change_header(const Client& client, const std::string& id, const char* action,
                       const std::function<void(rados_write_op_t)>& describe) {
  const auto if_it_exists = [&](rados_write_op_t write) {
    rados_write_op_assert_exists(write);
    describe(write);
  };
  return check(change_object(client, header_object(id), if_it_exists), action);
}

Result<std::string> monitor_command(rados_t rados, const std::string& json, const char* action) {
  const char* command = json.c_str();
  char* output = nullptr;
  std::size_t size = 0;
  const int returned =
      rados_mon_command(rados, &command, 1, "", 0, &output, &size, nullptr, nullptr);
  std::string answer = output != nullptr ? std::string(output, size) : std::string();
  rados_buffer_free(output);
  if (returned == -EACCES || returned == -EPERM) {
    return fail(Errc::kAccessDenied, "Ceph's user may not {}; it needs mon 'profile rbd'", action);
  }
  FARBLOCK_TRY(check(returned, action));
  return answer;
}

Result<std::string> location_of(const Client& client) {
  std::array<char, 64> cluster{};
  FARBLOCK_TRY(check(rados_cluster_fsid(client.rados.get(), cluster.data(), cluster.size()),
                     "read the cluster's id"));
  return fmt::format("rbd {} {} {}", cluster.data(), rados_ioctx_get_id(client.pool.get()),
                     client.name_space);
}

Result<PoolHandle> open_pool_by_id(const Client& client, std::int64_t id,
                                   const std::string& name_space) {
  rados_ioctx_t pool = nullptr;
  FARBLOCK_TRY(
      check(rados_ioctx_create2(client.rados.get(), id, &pool), "open a pool of the image"));
  rados_ioctx_set_namespace(pool, name_space.c_str());
  return PoolHandle(pool, rados_ioctx_destroy);
}

Result<Client> connect_to_pool(const RbdSpec& spec, std::atomic<bool>& connected) {
  std::string user = spec.user.empty() ? "admin" : spec.user;
  if (!user.starts_with("client.")) user = "client." + user;
  Client client;
  rados_t rados = nullptr;
  FARBLOCK_TRY(check(rados_create2(&rados, "ceph", user.c_str(), 0), "create a Ceph client"));
  client.rados.reset(rados);
  FARBLOCK_TRY(configure(client, spec));
  FARBLOCK_TRY(reach_monitors(rados, user));
  connected = true;
  FARBLOCK_TRY(open_pool(client, spec));
  return client;
}

Result<Client> connect(const Spec& spec, std::atomic<bool>& connected) {
  auto client = connect_to_pool(spec.rbd, connected);
  FARBLOCK_TRY(client);
  // Such a snapshot is removed if its target falls silent, which a watch would then not report.
  client->watches = !creator_of_snapshot(spec.rbd.snapshot);
  FARBLOCK_TRY(open_checked(*client, spec));
  return client;
}

}  // namespace farblock::volume::rbd
