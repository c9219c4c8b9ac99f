// One volume as users give it: NAME=SPEC, or a [[volume]] table.
#pragma once

#include "service/config/setting.h"
#include "service/daemon/daemons.h"

namespace farblock::service {

/// NAME=SPEC, where SPEC may also have the options readers=A+B and writers=A+B.
Result<VolumeSettings> read_volume(const Value& value);

/// Its error starts with the place.
Result<VolumeSettings> read_volume_table(const Value& table, const Table& outer);

/// What can be known without opening it: that its files are there, or can be made.
Result<> check_files(const VolumeSettings& volume);

}  // namespace farblock::service
