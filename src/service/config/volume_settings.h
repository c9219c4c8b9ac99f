// One volume as users give it: NAME=SPEC, or the keys of a table.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "service/config/setting_table.h"
#include "target/access_config.h"
#include "volume/spec.h"

namespace farblock::service {

struct VolumeSettings {
  std::string name;
  volume::Spec spec;
  exports::Rights rights;
  std::string location;  ///< Where it was given, for errors.
  target::NvmeAccess nvme;
};

/// What a daemon serves, and to whom. A bridge has no keys and no lists.
struct ServedVolumes {
  std::vector<VolumeSettings> volumes;
  target::AccessConfig access;
};

/// Whether `text` starts as a volume's spec does, such as with "file:".
bool is_volume_spec(std::string_view text);

/// Collects the keys of a table that make up a volume's spec. They may stand in any order.
class SpecKeys {
 public:
  /// Declares ram, file and rbd.
  void declare_sources(SettingTable& table);
  /// Declares the options, except those that `table` has already.
  void declare_options(SettingTable& table);

  [[nodiscard]] bool has_source() const { return !sources_.empty(); }
  /// Returns null if no option was given.
  [[nodiscard]] const Value* first_option() const {
    return options_.empty() ? nullptr : &options_.front().value;
  }

  // The errors of these two start with their location.

  /// Takes the source from the keys, which stand in `table`.
  [[nodiscard]] Result<volume::Spec> build(const Value& table) const;
  /// Adds the options to a spec that is written as on the command line.
  [[nodiscard]] Result<volume::Spec> build_on(const Value& spec_text) const;

 private:
  struct Given {
    std::string name;
    Value value;
  };

  static void declare(SettingTable& table, std::span<const volume::SpecPart> parts,
                      std::vector<Given>& into);
  [[nodiscard]] Result<volume::Spec> finish(volume::Spec spec, const Value& whole) const;

  std::vector<Given> sources_;
  std::vector<Given> options_;
};

/// Reads NAME=SPEC, where SPEC may also have the options readers=, writers=, nqn= and hosts=.
Result<VolumeSettings> read_volume(const Value& value);

/// Reads a [[volume]] table. An error starts with its location.
Result<VolumeSettings> read_volume_table(const Value& table, const SettingTable& outer);

/// Checks, without opening the volume, that its files are accessible or can be created.
Result<> check_files(const VolumeSettings& volume);

}  // namespace farblock::service
