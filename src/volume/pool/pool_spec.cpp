#include "volume/pool/pool_spec.h"

#include <climits>

#include "os/error.h"
#include "os/text/utf8.h"
#include "volume/pool/folder/folder_pool.h"
#include "volume/rbd/rbd_pool.h"

namespace farblock::volume {
namespace {

// Returns null if the name is good.
const char* broken_name_rule(std::string_view name) {
  if (name.empty() || name.size() > NAME_MAX) return "use 1 to 255 bytes";
  // A comma separates addresses.
  if (name.find_first_of("/,") != std::string_view::npos) return "use no slash or comma";
  if (name.starts_with('.') || name.starts_with('-') || name.starts_with(' ')) {
    return "do not start it with a dot, a dash or a space";
  }
  // Some filesystems drop these.
  if (name.ends_with('.') || name.ends_with(' ')) return "do not end it with a dot or a space";
  while (!name.empty()) {
    const std::size_t length = printable_length(name);
    if (length == 0) return "use UTF-8, with no control character";
    name.remove_prefix(length);
  }
  return nullptr;
}

}  // namespace

Result<PoolSpec> parse_pool_source(std::string_view text) {
  const std::string place(text.substr(std::min<std::size_t>(text.size(), 4)));
  if (text.starts_with("dir:") && !place.empty()) return PoolSpec{.path = place};
  if (!text.starts_with("rbd:")) {
    return fail(Errc::kInvalidArgument, "'{}' is not a pool; write dir:PATH or rbd:POOL",
                printable(text));
  }
  PoolSpec spec{.kind = Kind::kRbd};
  const std::size_t slash = place.find('/');
  spec.rbd.pool = place.substr(0, slash);
  if (slash != std::string::npos) spec.rbd.name_space = place.substr(slash + 1);
  if (spec.rbd.pool.empty() || place.ends_with('/') || place.find('@') != std::string::npos ||
      spec.rbd.name_space.find('/') != std::string::npos) {
    return fail(Errc::kInvalidArgument, "'{}' names no pool; write rbd:POOL or rbd:POOL/NAMESPACE",
                printable(text));
  }
  return spec;
}

std::string name_of(const PoolSpec& spec) {
  if (spec.kind != Kind::kRbd) return "dir:" + spec.path;
  return "rbd:" + spec.rbd.pool + (spec.rbd.name_space.empty() ? "" : "/") + spec.rbd.name_space;
}

Result<> check_pool_name(std::string_view name) {
  const char* const rule = broken_name_rule(name);
  if (rule == nullptr) return {};
  return fail(Errc::kInvalidArgument, "'{}' cannot name a volume in a pool; {}",
              printable(name, 64), rule);
}

Result<std::unique_ptr<Pool>> open_pool(const PoolSpec& spec, const std::string& state_folder,
                                        const LogCallback& log) {
  if (spec.kind == Kind::kRbd) return open_rbd_pool(spec.rbd, log);
  return open_folder_pool(spec.path, state_folder, log);
}

}  // namespace farblock::volume
