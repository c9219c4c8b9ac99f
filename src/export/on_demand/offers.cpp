#include "export/on_demand/offers.h"

#include <algorithm>

#include "os/bytes.h"

namespace farblock::exports {
namespace {

bool lists_nobody(const volume::PoolSettings& settings) {
  return settings.readers.empty() && settings.writers.empty();
}

bool has_same_access(const volume::PoolEntry& one, const volume::PoolEntry& other) {
  return one.settings.id == other.settings.id && one.problem.empty() == other.problem.empty() &&
         one.settings.readers == other.settings.readers &&
         one.settings.writers == other.settings.writers &&
         one.settings.hosts == other.settings.hosts;
}

}  // namespace

Right right_in_pool(const Acl& acl, const std::string& key_name,
                    const volume::PoolSettings& settings) {
  if (!acl.has_keys || (!acl.has_several_names && lists_nobody(settings))) return Right::kWrite;
  if (std::ranges::count(settings.writers, key_name) != 0) return Right::kWrite;
  return std::ranges::count(settings.readers, key_name) != 0 ? Right::kRead : Right::kNone;
}

std::uint64_t served_size_bytes(const volume::PoolEntry& entry) {
  return round_up(entry.size_bytes, std::uint64_t{entry.settings.block_size_bytes});
}

void Offers::set(const std::string& name, Offer offer) {
  const Offer before = find(name);
  if (!before && !offer) return;
  if (!before || !offer || !has_same_access(*before, *offer)) {
    if (before) index(*before, false);
    if (offer) index(*offer, true);
    changes_.push_back({before, offer});
  }
  if (offer) {
    by_name_[name] = std::move(offer);
  } else {
    by_name_.erase(name);
  }
}

void Offers::index(const volume::PoolEntry& entry, bool adds) {
  const auto update = [&](auto& index, const auto& key) {
    if (adds) {
      index.emplace(key, entry.name);
    } else {
      index.erase({key, entry.name});
    }
  };
  const volume::PoolSettings& settings = entry.settings;
  update(by_id_, settings.id);
  if (lists_nobody(settings)) update(by_key_, std::string());
  for (const std::string& key_name : settings.readers) update(by_key_, key_name);
  for (const std::string& key_name : settings.writers) update(by_key_, key_name);
  for (const std::string& host : settings.hosts) {
    if (adds) {
      ++hosts_[host];
    } else if (--hosts_[host] == 0) {
      hosts_.erase(host);
    }
  }
}

Offer Offers::find(const std::string& name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : found->second;
}

const volume::PoolEntry* Offers::with_id(std::uint64_t id) const {
  const auto found = by_id_.lower_bound({id, ""});
  return found == by_id_.end() || found->first != id ? nullptr : by_name_.at(found->second).get();
}

const volume::PoolEntry* Offers::next(const Acl& acl, const std::string& key_name,
                                      const std::string& after) const {
  if (!acl.has_keys) {
    const auto found = by_name_.upper_bound(after);
    return found == by_name_.end() ? nullptr : found->second.get();
  }
  const auto next_under = [&](const std::string& key) -> const std::string* {
    const auto found = by_key_.upper_bound({key, after});
    return found == by_key_.end() || found->first != key ? nullptr : &found->second;
  };
  const std::string* name = key_name.empty() ? nullptr : next_under(key_name);
  const std::string* const unlisted = acl.has_several_names ? nullptr : next_under("");
  if (name == nullptr || (unlisted != nullptr && *unlisted < *name)) name = unlisted;
  return name == nullptr ? nullptr : by_name_.at(*name).get();
}

}  // namespace farblock::exports
