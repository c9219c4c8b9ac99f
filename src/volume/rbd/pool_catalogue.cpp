#include "volume/rbd/pool_catalogue.h"

#include <algorithm>
#include <unordered_set>

#include "volume/pool/pool_spec.h"
#include "volume/pool/settings_text.h"
#include "volume/rbd/own_names.h"

namespace farblock::volume {
namespace {

constexpr std::size_t kImagesReadAgain = 256;
constexpr Duration kMeasureImagesFor = std::chrono::milliseconds(200);

PoolEntry rbd_entry_of(const RbdPoolClient::Facts& facts, const std::string& location,
                       const std::string& id) {
  PoolEntry entry;
  entry.has_settings = facts.settings.has_value();
  if (facts.settings) {
    const auto read = assign(entry.settings, parse_settings(*facts.settings));
    if (!read) {
      entry.problem = fmt::format(
          "its settings are damaged ({}); correct the entry {} with `rbd image-meta set`",
          read.error().message, printable(rbd_settings_key(id)));
    }
  }
  // It could not be opened otherwise, not even to be read or cloned.
  if (!facts.can_fence && !entry.settings.shared) entry.settings.read_only = true;
  if (entry.settings.id == 0) entry.settings.id = stable_hash(location + " " + id) | 1;
  entry.size_bytes = round_down(facts.size_bytes, entry.settings.block_size_bytes);
  if (entry.size_bytes == 0 && entry.problem.empty()) {
    entry.problem = "its image holds less than one block; lengthen it with `rbd resize`";
  }
  return entry;
}

bool may_need_tidying(const std::string& name, const RbdPoolClient::Facts& facts) {
  return facts.has_unused_snapshot || name.starts_with(kRbdDraftPrefix) ||
         (name.starts_with(kRbdDeletedPrefix) && !facts.has_clones);
}

}  // namespace

Result<> check_rbd_volume_name(const std::string& name) {
  FARBLOCK_TRY(check_pool_name(name));
  if (name.find('@') == std::string::npos) return {};
  return fail(Errc::kInvalidArgument, "'{}' cannot name a volume in Ceph; use no @",
              printable(name, 64));
}

Result<RbdCatalogue::Scan> RbdCatalogue::scan(RbdPoolClient& client, RbdCall& call) {
  const TimePoint start = os::now();
  auto names = client.list();
  FARBLOCK_TRY(names);
  ++call.steps;
  std::erase_if(*names, [](const RbdPoolClient::Name& each) { return each.id.empty(); });

  std::unique_lock lock(mutex_);
  const Names to_read = stalest(*names, &Known::read_at, kImagesReadAgain);
  lock.unlock();
  FARBLOCK_TRY(read(client, to_read, call));
  lock.lock();
  const Names to_measure = stalest(*names, &Known::measured_at, kImagesReadAgain);
  lock.unlock();
  const TimePoint until = os::now() + kMeasureImagesFor;
  for (const RbdPoolClient::Name& each : to_measure) {
    if (os::now() < until) measure(client, each.id);
  }

  lock.lock();
  Scan found;
  std::unordered_set<std::string_view> listed;
  for (const auto& [name, id] : *names) {
    const auto known = known_.find(id);
    if (known == known_.end() || !listed.insert(id).second) continue;
    if (may_need_tidying(name, known->second.facts)) found.untidy.push_back(id);
    if (!known->second.facts.exists || !check_rbd_volume_name(name)) continue;
    found.entries.emplace_back(known->second.entry).name = name;
  }
  std::erase_if(known_, [&](const auto& each) {
    return each.second.read_at < start && !listed.contains(each.first);
  });
  std::erase_if(ids_, [&](const auto& each) { return !known_.contains(each.second); });
  return found;
}

Result<std::optional<PoolEntry>> RbdCatalogue::find(RbdPoolClient& client, const std::string& name,
                                                    RbdCall& call) {
  const auto id = client.id_of(name);
  FARBLOCK_TRY(id);
  std::optional<PoolEntry> entry;
  if (id->empty()) return entry;
  FARBLOCK_TRY(read(client, {{name, *id}}, call));
  measure(client, *id);
  const std::lock_guard lock(mutex_);
  const auto known = known_.find(*id);
  if (known == known_.end() || !known->second.facts.exists) return entry;
  ids_[name] = *id;
  entry.emplace(known->second.entry).name = name;
  return entry;
}

void RbdCatalogue::forget() {
  const std::lock_guard lock(mutex_);
  for (auto& [id, known] : known_) known.is_outdated = true;
}

std::string RbdCatalogue::image_id(const std::string& name) const {
  const std::lock_guard lock(mutex_);
  const auto id = ids_.find(name);
  return id == ids_.end() ? "" : id->second;
}

Result<> RbdCatalogue::read(RbdPoolClient& client, const Names& names, RbdCall& call) {
  std::vector<std::string> ids(names.size());
  std::ranges::transform(names, ids.begin(), &RbdPoolClient::Name::id);
  const TimePoint asked_at = os::now();
  auto all = client.describe(ids, call);
  FARBLOCK_TRY(all);
  for (std::size_t i = 0; i < ids.size(); ++i) {
    RbdPoolClient::Facts& facts = (*all)[i];
    PoolEntry entry = rbd_entry_of(facts, client.location(), ids[i]);
    entry.name = names[i].name;
    facts.settings.reset();
    const std::lock_guard lock(mutex_);
    Known& known = known_[ids[i]];
    if (known.read_at > asked_at) continue;
    entry.used_bytes = known.entry.used_bytes;
    // An image gets its header after its name.
    known = {facts, std::move(entry), asked_at, known.measured_at, !facts.exists};
  }
  return {};
}

void RbdCatalogue::measure(RbdPoolClient& client, const std::string& id) {
  const auto bytes = client.used_bytes(id);
  const std::lock_guard lock(mutex_);
  const auto known = known_.find(id);
  if (known == known_.end()) return;
  known->second.entry.used_bytes = bytes ? std::optional(*bytes) : std::nullopt;
  known->second.measured_at = os::now();
}

RbdCatalogue::Names RbdCatalogue::stalest(const Names& names, TimePoint Known::*time,
                                          std::size_t count) const {
  Names chosen;
  std::vector<std::pair<TimePoint, const RbdPoolClient::Name*>> others;
  for (const RbdPoolClient::Name& each : names) {
    const auto known = known_.find(each.id);
    // A draft gets its settings just before its name.
    if (known == known_.end() || known->second.is_outdated ||
        known->second.entry.name != each.name) {
      chosen.push_back(each);
    } else {
      others.emplace_back(known->second.*time, &each);
    }
  }
  const auto end = others.begin() + static_cast<std::ptrdiff_t>(std::min(count, others.size()));
  std::partial_sort(others.begin(), end, others.end());
  for (auto each = others.begin(); each != end; ++each) chosen.push_back(*each->second);
  return chosen;
}

}  // namespace farblock::volume
