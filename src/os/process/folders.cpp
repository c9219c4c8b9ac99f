#include "os/process/folders.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>

#include "os/error.h"

namespace farblock::os {
namespace {

std::optional<std::string> variable(const char* name) {
  const char* value = secure_getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

Result<std::string> ensure(const std::string& path, const char* remedy) {
  std::error_code ignored;
  std::filesystem::create_directories(std::filesystem::path(path).parent_path(), ignored);
  if (mkdir(path.c_str(), S_IRWXU) != 0 && errno != EEXIST) {
    const Error cause = errno_error(errno);
    return fail(cause.code, "cannot create {}: {}; set {} to a folder that you can write", path,
                cause.message, remedy);
  }
  return path;
}

// In a folder that everyone can write, another user may have made it first.
Result<std::string> ensure_own(const char* parent, const char* remedy) {
  auto path = ensure(fmt::format("{}/farblock-{}", parent, geteuid()), remedy);
  struct stat status {};
  if (path && (lstat(path->c_str(), &status) != 0 || !S_ISDIR(status.st_mode) ||
               status.st_uid != geteuid() || (status.st_mode & (S_IWGRP | S_IWOTH)) != 0)) {
    return fail(Errc::kAccessDenied, "others control {}; remove it, or set {}", *path, remedy);
  }
  return path;
}

}  // namespace

std::optional<std::string> systemd_folder(const char* name) {
  const auto list = variable(name);
  return list ? list->substr(0, list->find(':')) : list;
}

Result<std::string> runtime_folder() {
  if (const auto own = systemd_folder("RUNTIME_DIRECTORY"))
    return ensure(*own, "RUNTIME_DIRECTORY");
  if (const auto base = variable("XDG_RUNTIME_DIR"))
    return ensure(*base + "/farblock", "XDG_RUNTIME_DIR");
  return ensure_own("/tmp", "XDG_RUNTIME_DIR");
}

std::vector<std::string> runtime_folders() {
  if (const auto own = systemd_folder("RUNTIME_DIRECTORY")) return {*own};
  const std::string xdg = variable("XDG_RUNTIME_DIR").value_or("");
  const bool is_usual = std::filesystem::path(xdg).parent_path() == "/run/user";
  if (!xdg.empty() && !is_usual) return {xdg + "/farblock"};

  std::vector<std::string> folders{"/run/farblock",
                                   fmt::format("/run/user/{}/farblock", geteuid())};
  if (is_usual) folders.push_back(xdg + "/farblock");
  const std::string fallback = fmt::format("/tmp/farblock-{}", geteuid());
  struct stat status {};
  if (lstat(fallback.c_str(), &status) == 0 && status.st_uid == geteuid()) {
    folders.push_back(fallback);
  }
  return folders;
}

Result<std::string> channel_socket(const std::string& name) {
  if (name.find('/') != std::string::npos || name == "." || name == "..") {
    return fail(Errc::kInvalidArgument,
                "'{}' cannot name a channel; give a plain name with no slash, such as disk0",
                printable(name));
  }
  const auto folder = runtime_folder();
  FARBLOCK_TRY(folder);
  return *folder + "/" + (name.empty() ? "doca_storage_comch" : name);
}

Result<std::string> state_folder() {
  if (const auto own = systemd_folder("STATE_DIRECTORY")) return ensure(*own, "STATE_DIRECTORY");
  if (const auto base = variable("XDG_STATE_HOME"))
    return ensure(*base + "/farblock", "XDG_STATE_HOME");
  if (const auto home = variable("HOME"))
    return ensure(*home + "/.local/state/farblock", "XDG_STATE_HOME");
  return fail(Errc::kNotFound, "there is no home folder; set HOME or XDG_STATE_HOME");
}

Result<std::string> fallback_state_folder() { return ensure_own("/var/tmp", "XDG_STATE_HOME"); }

std::vector<std::filesystem::path> paths_in(const std::string& folder) {
  std::vector<std::filesystem::path> paths;
  std::error_code error;
  for (std::filesystem::directory_iterator at(folder, error), end; at != end; at.increment(error)) {
    paths.push_back(at->path());
  }
  return paths;
}

}  // namespace farblock::os
