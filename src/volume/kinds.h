// The functions that volume::open() calls for each kind of volume, and the checks they share.
#pragma once

#include <memory>

#include "volume/spec.h"

namespace farblock::volume {

Result<std::shared_ptr<Volume>> open_ram(const Spec& spec);
Result<std::shared_ptr<Volume>> open_file(const Spec& spec, const LogCallback& log,
                                          const StateLocation& location);
Result<std::shared_ptr<Volume>> open_rbd(const Spec& spec, const LogCallback& log);

/// "rbd:POOL/IMAGE", with its namespace and snapshot.
std::string name_of(const RbdSpec& spec);

/// Errors: kUnsupported, with the command that converts `path`, unless `format` is null.
Result<> check_raw(const char* format, const std::string& path);

/// The checks of Volume::grow() that apply to every kind.
Result<> check_growth(const Info& info, std::uint64_t present_bytes, std::uint64_t wanted_bytes);

}  // namespace farblock::volume
