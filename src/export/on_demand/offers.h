// What is known of a pool's volumes while none of them is open.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "export/acl.h"
#include "volume/pool/pool.h"

namespace farblock::exports {

/// A volume of the pool. Its settings include the pool's defaults.
using Offer = std::shared_ptr<const volume::PoolEntry>;

/// Unlike a configured volume, one that lists nobody is closed whenever the keys have several
/// names.
Right right_in_pool(const Acl& acl, const std::string& key_name,
                    const volume::PoolSettings& settings);

/// The size of the entry's volume once it is open.
std::uint64_t served_size_bytes(const volume::PoolEntry& entry);

/// No call but all() takes time that grows with the number of volumes. Thread: one.
class Offers {
 public:
  /// One of the two may be null.
  struct Change {
    Offer before;
    Offer after;
  };

  /// A null `offer` removes the name.
  void set(const std::string& name, Offer offer);

  // These three return null if there is no such volume.
  [[nodiscard]] Offer find(const std::string& name) const;
  /// If a copied file has given several volumes one id, it means the first of them by name.
  [[nodiscard]] const volume::PoolEntry* with_id(std::uint64_t id) const;
  /// The first after the name `after` that the key may use.
  [[nodiscard]] const volume::PoolEntry* next(const Acl& acl, const std::string& key_name,
                                              const std::string& after) const;
  [[nodiscard]] const std::map<std::string, Offer>& all() const { return by_name_; }
  /// Whether some volume has this NQN among its hosts.
  [[nodiscard]] bool lists_host(const std::string& nqn) const { return hosts_.contains(nqn); }

  /// The volumes that have come or gone, or have changed their id, their problem or who may use
  /// them, since clear_changes().
  [[nodiscard]] const std::vector<Change>& changes() const { return changes_; }
  void clear_changes() { changes_ = std::vector<Change>(); }

 private:
  void index(const volume::PoolEntry& entry, bool adds);

  std::map<std::string, Offer> by_name_;
  std::set<std::pair<std::uint64_t, std::string>> by_id_;
  // A key's name and a volume's. A volume that lists nobody is under the empty name.
  std::set<std::pair<std::string, std::string>> by_key_;
  std::map<std::string, std::size_t> hosts_;  // How often each is listed.
  std::vector<Change> changes_;
};

}  // namespace farblock::exports
