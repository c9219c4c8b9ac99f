#include "service/config/volume_conflicts.h"

#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <tuple>

#include "os/error.h"
#include "volume/ram/ram_budget.h"

namespace farblock::service {
namespace {

Result<> refuse_shared_files(const std::vector<VolumeSettings>& volumes, FileMatch match) {
  std::map<std::string, const VolumeSettings*> users;
  for (const VolumeSettings& volume : volumes) {
    if (volume.spec.kind != volume::Kind::kFile) continue;
    const auto [entry, is_first] = users.emplace(file_identity(volume.spec.path, match), &volume);
    const VolumeSettings& first = *entry->second;
    if (is_first || (first.spec.read_only && volume.spec.read_only)) continue;
    return fail(
        Errc::kInvalidArgument,
        "{}: volumes {} and {} are the same file, {}; give each its own, or make both read-only",
        volume.location, first.name, volume.name, volume.spec.path);
  }
  return {};
}

Result<> refuse_shared_ids(const std::vector<VolumeSettings>& volumes) {
  std::map<std::string, std::string> names;
  for (const VolumeSettings& volume : volumes) {
    const auto [entry, is_first] = names.emplace(volume.spec.id, volume.name);
    if (is_first || volume.spec.id.empty()) continue;
    return fail(Errc::kInvalidArgument, "{}: volumes {} and {} have the same id; give each its own",
                volume.location, entry->second, volume.name);
  }
  return {};
}

}  // namespace

std::string file_identity(const std::string& path, FileMatch match) {
  std::error_code ignored;
  const std::filesystem::path absolute = std::filesystem::absolute(path, ignored);
  // A path with ".." is not normalised, because ".." after a symbolic link leads elsewhere.
  if (match == FileMatch::kByPath) {
    return path.find("..") == std::string::npos ? absolute.lexically_normal() : absolute;
  }
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) {
    const std::string resolved = std::filesystem::weakly_canonical(absolute, ignored);
    return resolved.empty() ? absolute.string() : resolved;
  }
  return S_ISBLK(status.st_mode) ? fmt::format("device {}", status.st_rdev)
                                 : fmt::format("file {} {}", status.st_dev, status.st_ino);
}

bool is_same_storage(const volume::Spec& one, const volume::Spec& other) {
  const auto storage = [](const volume::Spec& spec) {
    const volume::RbdSpec& rbd = spec.rbd;
    return std::tie(spec.kind, spec.path, rbd.conf, rbd.pool, rbd.name_space, rbd.image,
                    rbd.snapshot);
  };
  return storage(one) == storage(other);
}

Result<> check_conflicts(const std::vector<VolumeSettings>& volumes) {
  FARBLOCK_TRY(refuse_shared_files(volumes, FileMatch::kByPath));
  FARBLOCK_TRY(refuse_shared_ids(volumes));
  std::uint64_t ram_bytes = 0;
  for (const VolumeSettings& volume : volumes) {
    if (volume.spec.kind != volume::Kind::kRam) continue;
    ram_bytes += std::min(volume.spec.size_bytes.value_or(0), UINT64_MAX - ram_bytes);
  }
  return ram_bytes == 0 ? Result<>() : volume::check_ram_fits(ram_bytes);
}

Result<> check_files_differ(const std::vector<VolumeSettings>& volumes) {
  return refuse_shared_files(volumes, FileMatch::kByInode);
}

Result<> check_all_files(const std::vector<VolumeSettings>& volumes) {
  for (const VolumeSettings& volume : volumes) FARBLOCK_TRY(check_files(volume));
  return check_files_differ(volumes);
}

}  // namespace farblock::service
