// What a pool knows of its images, so that a scan need not read each of them again.
#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "os/clock.h"
#include "volume/rbd/pool_client.h"

namespace farblock::volume {

/// Errors: kInvalidArgument, with the rule.
Result<> check_rbd_volume_name(const std::string& name);

/// Thread: any. The calls that take a client block.
class RbdCatalogue {
 public:
  struct Scan {
    std::vector<PoolEntry> entries;
    std::vector<std::string> untidy;  ///< The ids of images that may need RbdPoolClient::tidy().
  };

  /// Lists all names, and reads the new images and a few hundred of the others, in turn.
  Result<Scan> scan(RbdPoolClient& client, RbdCall& call);
  /// Always asks the cluster.
  Result<std::optional<PoolEntry>> find(RbdPoolClient& client, const std::string& name,
                                        RbdCall& call);
  /// The next scan reads every image.
  void forget();
  /// Of the image that find() last gave for this name, or empty.
  [[nodiscard]] std::string image_id(const std::string& name) const;

 private:
  using Names = std::vector<RbdPoolClient::Name>;

  struct Known {
    RbdPoolClient::Facts facts;
    PoolEntry entry;
    TimePoint read_at;
    TimePoint measured_at;
    bool is_outdated = false;
  };

  Result<> read(RbdPoolClient& client, const Names& names, RbdCall& call);
  void measure(RbdPoolClient& client, const std::string& id);
  // With `mutex_` held. All that are unknown or outdated, and `count` more, earliest `time` first.
  [[nodiscard]] Names stalest(const Names& names, TimePoint Known::*time, std::size_t count) const;

  mutable std::mutex mutex_;
  std::unordered_map<std::string, Known> known_;      // By the image's id.
  std::unordered_map<std::string, std::string> ids_;  // By name, as find() last saw them.
};

}  // namespace farblock::volume
