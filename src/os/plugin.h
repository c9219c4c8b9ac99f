// Loads the optional parts of farblock, which depend on libraries that may be absent.
#pragma once

#include <string>

#include "farblock/result.h"

namespace farblock::os {

/// The address of `symbol` in libfarblock-NAME.so, which then stays loaded. Looks in
/// $FARBLOCK_PLUGIN_DIR if that is set; otherwise beside our own program or library, and where
/// installing puts it. Errors: kUnsupported, with the loader's reason.
Result<void*> load_plugin(const std::string& name, const char* symbol);

}  // namespace farblock::os
