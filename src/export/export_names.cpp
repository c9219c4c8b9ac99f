// The part of ExportTable that finds and lists volumes by name, whether configured or in the pool.
#include "export/export_table.h"
#include "export/on_demand/on_demand.h"
#include "os/error.h"
#include "os/text/lists.h"

namespace farblock::exports {
namespace {

constexpr std::size_t kMaxNamesInAnError = 8;

}  // namespace

const Offers& ExportTable::offers() const { return on_demand_->offers(); }

bool ExportTable::contains(const std::string& name) const {
  return names_.contains(name) || offers().find(name);
}

Right ExportTable::right_of(const Peer& peer, const std::string& name) const {
  if (!peer.writer_of.empty() && name == peer.writer_of) return Right::kWrite;
  if (const Offer offer = offers().find(name)) {
    return right_in_pool(acl, peer.key_name, offer->settings);
  }
  return acl.right_of(peer.key_name, name);
}

std::vector<VolumeStatus> ExportTable::status() const {
  std::vector<VolumeStatus> all;
  all.reserve(names_.size() + offers().all().size());
  auto offer = offers().all().begin();
  const auto add_offers_before = [&](const std::string* name) {
    for (; offer != offers().all().end() && (name == nullptr || offer->first < *name); ++offer) {
      all.push_back(on_demand_->status(*offer->second));
    }
  };
  for (const auto& [name, entry] : names_) {
    add_offers_before(&name);
    all.push_back(entry.state != nullptr ? entry.state->status(acl.has_keys)
                                         : VolumeStatus{name, "opening", entry.why_not_open});
  }
  add_offers_before(nullptr);
  return all;
}

void ExportTable::visit_names(
    const Peer& peer, const std::string& after, bool whole_pool,
    const std::function<bool(const std::string&, const volume::PoolEntry*)>& visit) const {
  const Acl no_keys;
  const auto offer_after = [&](const std::string& name) {
    return offers().next(whole_pool ? no_keys : acl, peer.key_name, name);
  };
  auto configured = names_.upper_bound(after);
  const volume::PoolEntry* entry = offer_after(after);
  while (configured != names_.end() || entry != nullptr) {
    if (entry == nullptr || (configured != names_.end() && configured->first < entry->name)) {
      const std::string& name = configured++->first;
      if (right_of(peer, name) != Right::kNone && !visit(name, nullptr)) return;
      continue;
    }
    const bool is_served = (entry->problem.empty() && entry->size_bytes != 0) ||
                           on_demand_->state_of(entry->name) != nullptr;
    if (is_served && !visit(entry->name, entry)) return;
    entry = offer_after(entry->name);
  }
}

Result<std::string> ExportTable::resolve(const Peer& peer, const std::string& asked) const {
  if (contains(asked) && right_of(peer, asked) != Right::kNone) return asked;
  std::vector<std::string> usable;
  visit_names(peer, "", false, [&](const std::string& name, const volume::PoolEntry* /*entry*/) {
    usable.push_back(usable.size() < kMaxNamesInAnError ? name : "more (see `farblock list`)");
    return usable.size() <= kMaxNamesInAnError;
  });
  if (usable.empty()) {
    return fail(
        Errc::kNotFound, "the target has no volume{}",
        peer.key_name.empty() ? "" : " for this key; add the key to one's readers or writers");
  }
  if (!asked.empty()) {
    return fail(Errc::kNotFound, "there is no volume '{}'; the target has: {}", printable(asked),
                join(usable, ", "));
  }
  if (usable.size() == 1) return usable.front();
  return fail(Errc::kInvalidArgument, "the address must end in /VOLUME, which is one of: {}",
              join(usable, ", "));
}

Result<ExportState*> ExportTable::find(const Peer& peer, const std::string& asked) {
  const auto name = resolve(peer, asked);
  FARBLOCK_TRY(name);
  return find_open(*name);
}

Result<ExportState*> ExportTable::find_open(const std::string& name) const {
  const auto configured = names_.find(name);
  const auto& [state, why_not_open] =
      configured != names_.end() ? configured->second : Name{on_demand_->state_of(name)};
  if (state == nullptr) {
    return fail(Errc::kRefused, "volume {} is not open yet{}{}", name,
                why_not_open.empty() ? "" : ": ", why_not_open);
  }
  if (!state->lost) return state;
  return fail(Errc::kRefused, "volume {} is being reopened: {}", name, *state->lost);
}

void ExportTable::list(const Peer& peer, const std::string& after, bool whole_pool,
                       const std::function<bool(const ListedVolume&)>& visit) const {
  visit_names(
      peer, after, whole_pool, [&](const std::string& name, const volume::PoolEntry* entry) {
        const ExportState* state =
            entry != nullptr ? on_demand_->state_of(name) : names_.at(name).state;
        if (state == nullptr && entry == nullptr) return true;
        ListedVolume listed{.name = name, .entry = entry};
        if (state != nullptr) {
          listed.volume = state->exported.get();
          listed.info = state->info();
          listed.info.size_bytes = state->exported->size().size_bytes;
        } else {
          listed.info = {.size_bytes = served_size_bytes(*entry),
                         .block_size_bytes = entry->settings.block_size_bytes,
                         .read_only = entry->settings.read_only,
                         .shared = entry->settings.shared,
                         .identity = entry->settings.id};
        }
        const Right right = entry != nullptr ? right_in_pool(acl, peer.key_name, entry->settings)
                                             : right_of(peer, name);
        listed.usable = right != Right::kNone;
        // A manager is shown a volume that it may not use as that volume is.
        listed.info.read_only |= right == Right::kRead;
        return visit(listed);
      });
}

}  // namespace farblock::exports
