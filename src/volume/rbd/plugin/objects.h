// Reads RADOS objects, many at a time.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "client.h"

namespace farblock::volume::rbd {

struct ObjectStat {
  bool exists = false;
  std::uint64_t size_bytes = 0;
  std::uint64_t version = 0;
};

Result<std::vector<ObjectStat>> stat_objects(rados_ioctx_t pool,
                                             std::span<const std::string> names);

/// Errors: kNotFound.
Result<std::string> read_object(rados_ioctx_t pool, const std::string& name);

/// An object's key-value pairs.
using Entries = std::map<std::string, std::string>;

/// Calls `found` with the index and the entries of each object that exists, in order.
Result<> read_entries(rados_ioctx_t pool, std::span<const std::string> names,
                      const std::function<void(std::size_t, const Entries&)>& found);

struct Method {
  const char* name;
  std::string input;
};

/// Runs read-only methods of the class "rbd" in one step, and returns their outputs.
/// Errors: kNotFound.
Result<std::vector<std::string>> ask(rados_ioctx_t pool, const std::string& object,
                                     const std::vector<Method>& methods);

}  // namespace farblock::volume::rbd
