#include "target/pool/pool_action.h"

#include "os/error.h"
#include "os/random.h"
#include "os/text/lists.h"
#include "os/text/units.h"
#include "volume/pool/settings_text.h"

namespace farblock::target {
namespace {

std::string describe_new_volume(const volume::PoolEntry& entry) {
  const volume::PoolSettings& settings = entry.settings;
  std::string text = fmt::format("{} {}", settings.is_snapshot ? "snapshot" : "volume", entry.name);
  if (!settings.origin.empty())
    text += (settings.is_snapshot ? " of " : " from ") + settings.origin;
  text += ": " + format_size(entry.size_bytes);
  if (!settings.readers.empty()) text += ", readers " + printable(join(settings.readers, "+"));
  if (!settings.writers.empty()) text += ", writers " + printable(join(settings.writers, "+"));
  if (!settings.hosts.empty()) text += ", hosts " + printable(join(settings.hosts, "+"));
  return text;
}

// A volume in RAM has a new identity after each start, and a repeat must outlast that.
std::uint64_t lasting_identity(const exports::ExportedVolume& configured) {
  const auto& info = configured.volume->info();
  return info.is_ram ? 0 : info.identity;
}

}  // namespace

Result<PoolReply> PoolAction::run() {
  if (is_configured()) {
    return fail(
        Errc::kBusy, "volume {} is not in the pool, but in the target's configuration; {}",
        command.name,
        command.kind == PoolCommand::Kind::kDelete ? "remove it there" : "choose another name");
  }
  return command.kind == PoolCommand::Kind::kDelete ? remove() : make();
}

Result<PoolReply> PoolAction::make() {
  auto earlier = find_earlier();
  FARBLOCK_TRY(earlier);
  if (const std::optional<PoolReply>& reply = *earlier) return *reply;
  if (volumes.find(command.name)) {
    return fail(Errc::kBusy,
                "the storage of volume {} is gone, but that volume is still in use; stop its "
                "clients, or choose another name",
                command.name);
  }
  auto source = hold_source();
  FARBLOCK_TRY(source);
  auto entry = catalog.policy()->plan(command, source->facts);
  FARBLOCK_TRY(entry);
  entry->settings.id = os::random_id();
  FARBLOCK_TRY(volume::check_storable(entry->settings));

  const Result<> filled = fill(*entry, *source);
  source->volume.reset();
  if (!filled && filled.error().code == Errc::kBusy) {
    // Another target may have run the same command.
    earlier = find_earlier();
    FARBLOCK_TRY(earlier);
    if (const std::optional<PoolReply>& reply = *earlier) return *reply;
  }
  if (!filled && progress.total_bytes != 0) {
    // The client may have left during a long copy.
    log(sink, LogLevel::kWarning, "gave up copying {} to {} for {}: {}", command.source,
        command.name, asker(), filled.error().message);
  }
  FARBLOCK_TRY(filled);
  log(sink, LogLevel::kInfo, "{} created {}", asker(), describe_new_volume(*entry));
  const auto made = catalog.look_up(command.name);
  if (!made)
    return fail(made.error(), "volume {} was made, but cannot be served yet", command.name);
  const std::optional<volume::PoolEntry>& stored = *made;
  if (!stored) {
    return fail(Errc::kBusy, "volume {} was made, and something has deleted it since",
                command.name);
  }
  if (!stored->problem.empty()) {
    return fail(Errc::kIo, "volume {} was made, but {}", command.name, stored->problem);
  }
  return PoolReply{true, stored};
}

Result<std::optional<PoolReply>> PoolAction::find_earlier() {
  const auto found = catalog.look_up(command.name);
  FARBLOCK_TRY(found);
  const std::optional<volume::PoolEntry>& stored = *found;
  if (!stored) return std::nullopt;
  const auto source_id = identify_source();
  FARBLOCK_TRY(source_id);
  FARBLOCK_TRY(check_repeat(command, *stored, *source_id));
  return PoolReply{false, stored};
}

Result<std::optional<OnDemandVolumes::Served>> PoolAction::find_source() {
  const std::string& name = command.source;
  if (name.empty()) return std::nullopt;
  if (pool.check_name(name)) FARBLOCK_TRY(catalog.look_up(name));
  auto served = volumes.find(name, command.key_name);
  // A manager may copy any volume of the pool.
  if (served && !served->entry && served->right == exports::Right::kNone) served.reset();
  return served;
}

Result<std::optional<std::uint64_t>> PoolAction::identify_source() {
  const auto found = find_source();
  FARBLOCK_TRY(found);
  const std::optional<OnDemandVolumes::Served>& served = *found;
  if (!served) return std::nullopt;
  if (served->entry) return std::optional(served->entry->settings.id);
  const auto held = volumes.hold(command.source, stop);
  if (!held) return fail(held.error(), "cannot open the source {}", printable(command.source));
  return std::optional(lasting_identity(**held));
}

Result<PoolAction::HeldSource> PoolAction::hold_source() {
  const std::string& name = command.source;
  if (name.empty()) return HeldSource();
  const auto found = find_source();
  FARBLOCK_TRY(found);
  const std::optional<OnDemandVolumes::Served>& served = *found;
  if (!served) {
    return fail(Errc::kNotFound, "there is no volume '{}'{}", printable(name),
                command.key_name.empty() ? "" : " in the pool, or outside it for this key");
  }
  auto held = volumes.hold(name, stop);
  if (!held) return fail(held.error(), "cannot open the source {}", printable(name));
  PoolPolicy::Source facts{(*held)->size().size_bytes, (*held)->volume->info().block_size_bytes,
                           served->rights};
  if (served->entry) {
    facts.id = served->entry->settings.id;
    facts.hosts = served->entry->settings.hosts;
  } else {
    facts.id = lasting_identity(**held);
    const auto policy = catalog.policy();
    const auto listed = policy->configured_hosts.find(name);
    if (listed != policy->configured_hosts.end()) facts.hosts = listed->second;
  }
  return HeldSource{std::move(*held), std::move(facts)};
}

Result<> PoolAction::fill(const volume::PoolEntry& entry, const HeldSource& source) {
  if (source.volume) {
    const auto cloned = pool.clone(*source.volume->volume, entry);
    FARBLOCK_TRY(cloned);
    if (*cloned) return {};
  }
  const auto draft = pool.begin(entry);
  FARBLOCK_TRY(draft);
  if (source.facts) {
    FARBLOCK_TRY(exports::copy_moment(source.volume, source.facts->size_bytes, **draft, progress,
                                      stop, sink));
  }
  return (*draft)->commit();
}

Result<PoolReply> PoolAction::remove() {
  const auto found = catalog.look_up(command.name);
  FARBLOCK_TRY(found);
  bool changed = false;
  const auto from_storage = [&] {
    Result<> removed = pool.remove(command.name);
    changed = removed.has_value();
    if (removed || removed.error().code == Errc::kNotFound) catalog.note_deleted(command.name);
    return removed;
  };
  Result<> withdrawn = volumes.withdraw(command.name, command.force, from_storage, stop);
  // A volume whose file was removed under a client was still served.
  changed |= withdrawn.has_value() && !found->has_value();
  // The storage may still have something of a volume that is gone.
  if (!withdrawn && withdrawn.error().code == Errc::kNotFound) withdrawn = from_storage();
  if (!withdrawn && withdrawn.error().code != Errc::kNotFound) return fail(withdrawn.error());
  if (changed) {
    log(sink, LogLevel::kInfo, "{} deleted volume {}{}", asker(), command.name,
        command.force ? ", with force" : "");
  }
  // Another target may have made a new one of the name meanwhile.
  static_cast<void>(catalog.look_up(command.name));
  return PoolReply{changed};
}

bool PoolAction::is_configured() const {
  if (catalog.policy()->config.excluded_names.contains(command.name)) return true;
  const auto served = volumes.find(command.name);
  return served && !served->entry;
}

std::string PoolAction::asker() const {
  const std::string& key = command.key_name;
  return fmt::format("{} ({})", key.empty() ? "a client" : "key " + key, printable(command.client));
}

}  // namespace farblock::target
