// One volume as users give it: NAME=SPEC, or a [[volume]] table.
#pragma once

#include <string>

#include "service/config/setting_table.h"
#include "target/access_config.h"
#include "volume/spec.h"

namespace farblock::service {

struct VolumeSettings {
  std::string name;
  volume::Spec spec;
  exports::Rights rights;
  std::string location;  ///< Where it was given, for errors.
};

/// Reads NAME=SPEC, where SPEC may also have the options readers=A+B and writers=A+B.
Result<VolumeSettings> read_volume(const Value& value);

/// Reads a [[volume]] table. An error starts with its location.
Result<VolumeSettings> read_volume_table(const Value& table, const SettingTable& outer);

/// Checks, without opening the volume, that its files are accessible or can be created.
Result<> check_files(const VolumeSettings& volume);

}  // namespace farblock::service
