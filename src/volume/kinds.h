// How each kind of volume is opened. Used through volume::open().
#pragma once

#include <memory>

#include "volume/spec.h"

namespace farblock::volume {

Result<std::shared_ptr<Volume>> open_ram(const Spec& spec);
Result<std::shared_ptr<Volume>> open_file(const Spec& spec, const LogCallback& log);

}  // namespace farblock::volume
