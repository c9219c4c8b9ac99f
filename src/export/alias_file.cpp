#include "export/alias_file.h"

#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "os/bytes.h"
#include "os/error.h"
#include "os/fd.h"
#include "os/file.h"

namespace farblock::exports {
namespace {

// The names are hashed.
struct AliasEntry {
  Le32 holder = 0;
  Le32 path = 0;
  Le64 identity = 0;  // 0 if the entry is free.
};

// All zeros is a file with no client. No entry crosses a sector, so a power cut tears none.
struct AliasBlock {
  Le64 forgotten = 0;  // How many entries have been replaced by those of other paths.
  Le64 reserved = 0;
  std::array<AliasEntry, kMaxAliasPaths> entries{};
};
static_assert(sizeof(AliasBlock) == 4096);

std::uint32_t short_hash(const std::string& name) {
  const std::uint64_t hash = stable_hash(name);
  return static_cast<std::uint32_t>(hash ^ (hash >> 32));
}

bool has_used_another(const AliasBlock& block, const AliasEntry& wanted) {
  return block.forgotten != 0 || std::ranges::any_of(block.entries, [&](const AliasEntry& each) {
           return each.holder == wanted.holder && each.identity != 0 &&
                  each.identity != wanted.identity;
         });
}

Result<bool> update_alias(const std::string& state_folder, const AliasUse& use,
                          std::uint64_t identity, bool confirmed) {
  const std::string path = alias_path(state_folder, use.alias);
  const os::Fd file = os::open_for_overwriting(path);
  const os::Fd reader(file ? open(path.c_str(), O_RDONLY | O_CLOEXEC) : -1);
  AliasBlock block;
  const ssize_t got =
      reader && flock(file.get(), LOCK_EX) == 0 ? read(reader.get(), &block, sizeof(block)) : -1;
  if (got < 0) return fail_errno("cannot open the state file {}", path);

  const AliasEntry wanted{short_hash(use.holder), short_hash(use.path), identity};
  auto* entry = std::ranges::find_if(block.entries, [&](const AliasEntry& each) {
    return each.identity == 0 || (each.holder == wanted.holder && each.path == wanted.path);
  });
  const bool full = entry == block.entries.end();
  if (!full && entry->identity == identity) return false;
  if (!confirmed && has_used_another(block, wanted)) return true;
  if (full) {
    entry = &block.entries[block.forgotten % block.entries.size()];
    block.forgotten = block.forgotten + 1;
  }
  *entry = wanted;

  const auto sync_folder = [&] {
    const os::Fd folder = os::open_folder_of(path);
    return folder && fsync(folder.get()) == 0;
  };
  errno = ENOSPC;  // What a short write means.
  if (std::cmp_not_equal(pwrite(file.get(), &block, sizeof(block), 0), sizeof(block)) ||
      fdatasync(file.get()) != 0 || (got == 0 && !sync_folder())) {
    return fail_errno("cannot write the state file {}", path);
  }
  return false;
}

}  // namespace

std::string alias_path(const std::string& state_folder, const std::string& alias) {
  return fmt::format("{}/name-{:016x}", state_folder, stable_hash(alias));
}

Result<bool> check_alias(const std::string& state_folder, const AliasUse& use,
                         std::uint64_t identity) {
  return update_alias(state_folder, use, identity, false);
}

Result<> confirm_alias(const std::string& state_folder, const AliasUse& use,
                       std::uint64_t identity) {
  FARBLOCK_TRY(update_alias(state_folder, use, identity, true));
  return {};
}

}  // namespace farblock::exports
