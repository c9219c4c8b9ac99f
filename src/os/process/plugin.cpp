#include "os/process/plugin.h"

#include <dlfcn.h>
#include <link.h>

#include <cstdlib>
#include <filesystem>
#include <vector>

#include "os/error.h"

namespace farblock::os {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> plugin_folders() {
  if (const char* chosen = secure_getenv("FARBLOCK_PLUGIN_DIR")) return {chosen};
  Dl_info info{};
  link_map* object = nullptr;
  dladdr1(reinterpret_cast<void*>(&plugin_folders), &info, reinterpret_cast<void**>(&object),
          RTLD_DL_LINKMAP);
  const bool in_library = object != nullptr && object->l_name[0] != '\0';
  std::error_code ignored;
  const fs::path own =
      fs::canonical(in_library ? object->l_name : "/proc/self/exe", ignored).parent_path();
  return {own, own / "farblock", own.parent_path() / FARBLOCK_LIBDIR / "farblock"};
}

}  // namespace

Result<void*> load_plugin(const std::string& name, const char* symbol, PluginPackages packages) {
  const std::string file = fmt::format("libfarblock-{}.so", name);
  const std::vector<fs::path> folders = plugin_folders();
  for (const fs::path& folder : folders) {
    std::error_code ignored;
    if (!fs::exists(folder / file, ignored)) continue;
    void* plugin = dlopen((folder / file).c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (plugin == nullptr) {
      return fail(Errc::kUnsupported, "cannot load {}: {}; install {}", file, dlerror(),
                  packages.to_run);
    }
    if (void* address = dlsym(plugin, symbol)) return address;
    return fail(Errc::kUnsupported,
                "the plug-in {} is of another version of farblock; restart this program after an "
                "upgrade, or install farblock again",
                file);
  }
  return fail(Errc::kUnsupported,
              "the plug-in {} is not in {}; install {} and build farblock again", file,
              folders.front().string(), packages.to_build);
}

}  // namespace farblock::os
