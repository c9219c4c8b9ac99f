// Checks a target's settings, opens its volumes and runs it.
#include <algorithm>
#include <set>

#include "fabric/address.h"
#include "os/error.h"
#include "os/folders.h"
#include "os/thread.h"
#include "os/units.h"
#include "protocol/control.h"
#include "service/daemons.h"
#include "service/lifecycle.h"
#include "service/log.h"
#include "target/target.h"

namespace farblock::service {
namespace {

// A name ends an address, and addresses are listed with commas.
Result<> check_name(const std::string& name) {
  if (protocol::is_volume_name(name) && name.find(',') == std::string::npos) return {};
  return fail(Errc::kInvalidArgument,
              "'{}' cannot name a volume; use 1 to {} bytes, with no slash, comma or control "
              "character",
              printable(name, 64), protocol::kMaxNameBytes);
}

Result<> check(const TargetSettings& settings) {
  for (const std::string& address : settings.listen) FARBLOCK_TRY(fabric::Address::parse(address));
  for (const unsigned cpu : settings.cpus) FARBLOCK_TRY(os::check_cpu(cpu));
  std::set<std::string_view> names;
  for (const VolumeSettings& volume : settings.volumes) {
    FARBLOCK_TRY(check_name(volume.name));
    if (!names.insert(volume.name).second) {
      return fail(Errc::kInvalidArgument, "two volumes are named {}; rename one", volume.name);
    }
  }
  return {};
}

Result<target::NamedVolume> open_volume(const VolumeSettings& settings, const LogCallback& sink) {
  const volume::Spec& spec = settings.spec;
  auto volume = volume::open(spec, sink);
  // Whatever the cause, it lies in the file and not in the settings' form.
  if (!volume) return fail(Errc::kIo, "volume {}: {}", settings.name, volume.error().message);
  const bool preloaded = spec.kind == volume::Kind::kRam && !spec.path.empty();
  log(sink, LogLevel::kInfo, "volume {}: {} ({}){}", settings.name, to_string(spec),
      format_size((*volume)->info().size_bytes), preloaded ? ", loaded from " + spec.path : "");
  return target::NamedVolume{settings.name, std::move(*volume)};
}

std::string find_state_folder(const LogCallback& sink) {
  const auto folder = os::state_folder();
  if (!folder) {
    log(sink, LogLevel::kWarning,
        "writers' generations and failed syncs will be forgotten at a restart: {}",
        folder.error().message);
    return "";
  }
  log(sink, LogLevel::kInfo, "state folder: {}", *folder);
  return *folder;
}

// A wildcard's listener names only one of its addresses, which hides how far it is open.
void log_listeners(const std::vector<std::string>& asked, const std::vector<std::string>& actual,
                   const LogCallback& sink) {
  for (std::size_t i = 0; i < actual.size(); ++i) {
    log(sink, LogLevel::kInfo, "listening on {}{}", actual[i],
        actual[i] == asked[i] ? "" : fmt::format(" (asked for {})", asked[i]));
  }
}

}  // namespace

Result<> run_target(const TargetSettings& settings) {
  FARBLOCK_TRY(check(settings));
  const LogCallback sink = open_log(settings.log_level);
  begin("target", settings.cpus, settings.fabric, sink);

  target::Settings resolved{
      .listen = settings.listen, .cpus = settings.cpus, .fabric = settings.fabric, .log = sink};
  for (const VolumeSettings& one : settings.volumes) {
    auto volume = open_volume(one, sink);
    FARBLOCK_TRY(volume);
    resolved.volumes.push_back(std::move(*volume));
  }
  const auto persists = [](const auto& named) { return !named.volume->info().is_ram; };
  if (std::any_of(resolved.volumes.begin(), resolved.volumes.end(), persists)) {
    resolved.state_folder = find_state_folder(sink);
  }

  hold_stop_signals();
  const auto started = target::Target::start(std::move(resolved));
  FARBLOCK_TRY(started);
  target::Target& target = **started;
  log_listeners(settings.listen, target.addresses(), sink);
  const auto stop = [&](Duration limit) { return target.stop(limit); };
  serve(target.addresses(), stop, sink);
  return {};
}

}  // namespace farblock::service
