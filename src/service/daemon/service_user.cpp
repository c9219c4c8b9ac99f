#include "service/daemon/service_user.h"

#include <grp.h>
#include <pwd.h>
#include <unistd.h>

#include <climits>
#include <cstdlib>
#include <filesystem>
#include <vector>

#include "os/error.h"

namespace farblock::service {
namespace {

constexpr const char* kServiceUser = "farblock";
constexpr const char* kServiceFolder = "/etc/farblock";

std::vector<gid_t> groups_of(const passwd& user) {
  int count = NGROUPS_MAX;
  std::vector<gid_t> groups(count);
  getgrouplist(user.pw_name, user.pw_gid, groups.data(), &count);
  groups.resize(count);
  // A unit that serves block devices adds this one by SupplementaryGroups=.
  if (const group* const disk = getgrnam("disk")) groups.push_back(disk->gr_gid);
  return groups;
}

}  // namespace

Result<std::string> become_service_user_for(const std::string& config_file) {
  namespace fs = std::filesystem;
  // systemd reads credentials as root, before it hands them to the service.
  if (geteuid() != 0 || config_file.empty() || secure_getenv("CREDENTIALS_DIRECTORY") != nullptr) {
    return "";
  }
  std::error_code ignored;
  if (!fs::equivalent(fs::absolute(config_file, ignored).parent_path(), kServiceFolder, ignored)) {
    return "";
  }
  const passwd* const user = getpwnam(kServiceUser);
  if (user == nullptr) return "";
  const uid_t uid = user->pw_uid;
  const gid_t gid = user->pw_gid;
  const std::vector<gid_t> groups = groups_of(*user);
  if (setgroups(groups.size(), groups.data()) != 0 || setgid(gid) != 0 || setuid(uid) != 0) {
    return fail_errno("cannot check {} as the user {}", config_file, kServiceUser);
  }
  return kServiceUser;
}

}  // namespace farblock::service
