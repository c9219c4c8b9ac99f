#include "target/pool/pool_catalog.h"

#include "os/bytes.h"
#include "os/error.h"

namespace farblock::target {

void PoolCatalog::offer_to(OnDemandVolumes* volumes) {
  const std::lock_guard lock(mutex_);
  volumes_ = volumes;
}

void PoolCatalog::set_policy(PoolPolicy policy) {
  const std::lock_guard lock(mutex_);
  {
    const std::lock_guard facts(facts_mutex_);
    policy_ = std::make_shared<PoolPolicy>(std::move(policy));
  }
  offer_changed();
}

Result<> PoolCatalog::scan() {
  const std::uint64_t reading = begin_reading();
  auto entries = pool_->scan();
  {
    const std::lock_guard lock(mutex_);
    if (entries) {
      const auto rules = policy();
      for (volume::PoolEntry& entry : *entries) {
        if (!rules->config.excluded_names.contains(entry.name)) store(std::move(entry), reading);
      }
      std::vector<std::string> gone;
      for (auto known = known_.begin(); known != known_.end();) {
        const bool is_gone = known->second.reading < reading;
        if (is_gone) gone.push_back(known->first);
        known = is_gone ? forget(known, reading) : std::next(known);
      }
      if (volumes_ != nullptr && !gone.empty()) volumes_->drop(gone);
      pass_on_ids();
      offer_changed();
    }
    end_reading(reading);
  }
  Result<> outcome = entries ? Result<>() : fail(entries.error());
  note_outcome(outcome);
  if (outcome) static_cast<void>(measure());
  return outcome;
}

Result<std::optional<volume::PoolEntry>> PoolCatalog::look_up(const std::string& name) {
  const std::uint64_t reading = begin_reading();
  auto found = pool_->find(name);
  if (!found) note_outcome(fail(found.error()));
  bool needs_scan = found && !problem().empty();
  {
    const std::lock_guard lock(mutex_);
    const auto rules = policy();
    if (found && rules->config.excluded_names.contains(name)) found->reset();
    const auto old = known_.find(name);
    const std::optional<volume::PoolEntry> entry = found.value_or(std::nullopt);
    if (Known* const known = entry ? store(*entry, reading) : nullptr) {
      // If another name has its id, the volume may have been renamed.
      needs_scan |= update_offer(*known, *rules) && known->offered.problem != entry->problem;
      if (volumes_ != nullptr) volumes_->offer({known->offered});
    } else if (found && !entry && old != known_.end() && old->second.reading < reading) {
      forget(old, reading);
      if (volumes_ != nullptr) volumes_->drop({name});
    }
    end_reading(reading);
  }
  if (needs_scan) static_cast<void>(scan());
  return found;
}

Result<> PoolCatalog::measure() {
  const auto measured = pool_->space();
  const std::lock_guard lock(facts_mutex_);
  space_.reset();
  return assign(space_, measured);
}

void PoolCatalog::note_deleted(const std::string& name) {
  const std::lock_guard lock(mutex_);
  const std::uint64_t reading = ++last_reading_;
  absent_[name] = reading;
  if (const auto known = known_.find(name); known != known_.end()) forget(known, reading);
  end_reading(reading);
}

PoolCatalog::Summary PoolCatalog::take_summary() {
  const std::lock_guard lock(mutex_);
  Summary summary;
  for (auto& [name, known] : known_) {
    summary.names.push_back(name);
    if (std::exchange(known.is_edited, false)) summary.edited.push_back(name);
    if (!known.is_damaged) continue;
    summary.damaged.push_back(fmt::format("volume {}: {}", name, known.stored.problem));
  }
  return summary;
}

std::shared_ptr<const PoolPolicy> PoolCatalog::policy() const {
  const std::lock_guard lock(facts_mutex_);
  return policy_;
}

std::optional<volume::PoolSpace> PoolCatalog::space() const {
  const std::lock_guard lock(facts_mutex_);
  return space_;
}

std::string PoolCatalog::problem() const {
  const std::lock_guard lock(facts_mutex_);
  return problem_;
}

std::uint64_t PoolCatalog::begin_reading() {
  const std::lock_guard lock(mutex_);
  readings_.insert(++last_reading_);
  return last_reading_;
}

void PoolCatalog::end_reading(std::uint64_t reading) {
  readings_.erase(reading);
  if (readings_.empty()) absent_.clear();
}

void PoolCatalog::note_outcome(const Result<>& outcome) {
  const std::lock_guard lock(facts_mutex_);
  const bool had_problem = !problem_.empty();
  problem_ = outcome ? "" : outcome.error().message;
  if (!outcome) space_.reset();
  // Not for each new text, which may hold the name that a peer has asked for.
  if (had_problem == !outcome) return;
  if (outcome) return log(log_, LogLevel::kInfo, "pool {} can be read again", pool_->name());
  log(log_, LogLevel::kWarning, "cannot read pool {}: {}", pool_->name(), problem_);
}

PoolCatalog::Known* PoolCatalog::store(volume::PoolEntry entry, std::uint64_t reading) {
  if (const auto gone = absent_.find(entry.name); gone != absent_.end() && gone->second > reading) {
    return nullptr;
  }
  const auto [at, is_new] = known_.try_emplace(entry.name);
  Known& known = at->second;
  if (known.reading > reading) return nullptr;
  known.reading = reading;
  known.is_damaged = entry.has_settings && !entry.problem.empty();
  if (!is_new && !entry.problem.empty()) {
    // These hold while it is in use, so that a slip in an edit does not cut off a running machine.
    entry.settings = known.stored.settings;
    entry.has_settings = known.stored.has_settings;
  } else if (!is_new) {
    known.is_edited |= !known.stored.problem.empty() && entry.has_settings;
    known.is_edited |=
        entry.settings.id == known.stored.settings.id && entry.settings != known.stored.settings;
    if (entry.settings.id != known.stored.settings.id) release_id(known);
  }
  known.stored = std::move(entry);
  return &known;
}

PoolCatalog::KnownMap::iterator PoolCatalog::forget(KnownMap::iterator known,
                                                    std::uint64_t reading) {
  release_id(known->second);
  absent_[known->first] = reading;
  return known_.erase(known);
}

void PoolCatalog::release_id(const Known& known) {
  const auto owner = name_of_id_.find(known.stored.settings.id);
  if (owner != name_of_id_.end() && owner->second == known.stored.name) name_of_id_.erase(owner);
}

// A volume that was renamed keeps its id, even if a file that is not served has its old name.
void PoolCatalog::pass_on_ids() {
  for (const auto& [name, known] : known_) {
    const auto owner = name_of_id_.find(known.stored.settings.id);
    if (!known.stored.problem.empty() || owner == name_of_id_.end() || owner->second == name)
      continue;
    const auto old = known_.find(owner->second);
    if (old == known_.end() || old->second.stored.problem.empty() || old->second.is_damaged)
      continue;
    old->second.stored.settings.id = stable_hash(old->first) | 1U;
    owner->second = name;
  }
}

bool PoolCatalog::update_offer(Known& known, const PoolPolicy& policy) {
  volume::PoolEntry entry = known.stored;
  entry.settings = policy.settings_of(known.stored);
  const std::uint32_t block_bytes = entry.settings.block_size_bytes;
  if (entry.size_bytes % block_bytes != 0) {
    // A file's last block is padded, and an image's is left out.
    const bool is_file = pool_->spec_of(entry).kind == volume::Kind::kFile;
    entry.size_bytes = (is_file ? round_up : round_down)(entry.size_bytes, block_bytes);
  }
  // The id gives the NQN, by which a host could reach the wrong volume.
  if (entry.problem.empty() &&
      name_of_id_.try_emplace(entry.settings.id, entry.name).first->second != entry.name) {
    entry.problem = "its settings have the id of another volume; remove the id from the copy's";
  }
  if (entry == known.offered) return false;
  if (!entry.problem.empty() && entry.problem != known.offered.problem) {
    log(log_, LogLevel::kWarning, "volume {} is not served: {}", entry.name, entry.problem);
  }
  known.offered = std::move(entry);
  return true;
}

void PoolCatalog::offer_changed() {
  const auto rules = policy();
  std::vector<volume::PoolEntry> changed;
  for (auto& [name, known] : known_) {
    if (update_offer(known, *rules)) changed.push_back(known.offered);
  }
  if (volumes_ != nullptr && !changed.empty()) volumes_->offer(std::move(changed));
}

}  // namespace farblock::target
