// Loads the optional parts of farblock, which depend on libraries that may be absent.
#pragma once

#include <string>

#include "farblock/result.h"

namespace farblock::os {

/// What an error tells the user to install.
struct PluginPackages {
  const char* to_build;
  const char* to_run;
};

/// Returns the address of `symbol` in libfarblock-NAME.so, which then stays loaded. Looks in
/// $FARBLOCK_PLUGIN_DIR if that is set; otherwise beside the running program or library, and in
/// the install folder. Errors: kUnsupported, with the loader's reason.
Result<void*> load_plugin(const std::string& name, const char* symbol, PluginPackages packages);

}  // namespace farblock::os
