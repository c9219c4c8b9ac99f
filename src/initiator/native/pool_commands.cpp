// The calls of farblock/volumes.h.
#include <algorithm>

#include "farblock/volumes.h"
#include "initiator/native/command_client.h"
#include "initiator/native/volume_list.h"
#include "os/error.h"

namespace farblock {
namespace {

using initiator::DiskAddress;
using initiator::PoolCommandResult;
using initiator::native::CommandClient;
using protocol::PoolRequest;

Result<> check_for_pools(const CommandClient& client) {
  if (client.has_feature(protocol::kFeaturePools)) return {};
  return fail(Errc::kUnsupported,
              "the target's version has no pools; upgrade it, and start it with --pool dir:PATH");
}

// Unlike a disk's address, this one never stands for the target's only volume.
Result<std::string> volume_of(const std::vector<DiskAddress>& paths, protocol::Step step) {
  for (const DiskAddress& path : paths) {
    if (path.volume.empty()) {
      return fail(Errc::kInvalidArgument, "the address must name the volume to {}; write {}/NAME",
                  protocol::name_of(step), printable(path.target));
    }
    if (path.volume != paths.front().volume) {
      return fail(Errc::kInvalidArgument,
                  "the addresses name the volumes '{}' and '{}'; give one volume at a time",
                  printable(paths.front().volume), printable(path.volume));
    }
  }
  return paths.front().volume;
}

// `text` is a snapshot's name or a clone's source, for which people also write an address or a
// path.
Result<std::string> name_on_target(const std::string& text, const std::vector<DiskAddress>& paths,
                                   protocol::Step step) {
  if (text.find('/') == std::string::npos) return text;
  const bool is_address = initiator::is_disk_address(text);
  if (const auto address = DiskAddress::parse(text);
      address && !address->volume.empty() &&
      std::ranges::count(paths, address->target, &DiskAddress::target) != 0) {
    return address->volume;
  }
  return fail(Errc::kInvalidArgument, "'{}' is {} {}; give only a name, or {}", printable(text),
              is_address ? "not a volume of" : "a path, not the name of a volume of",
              printable(paths.front().target),
              step == protocol::Step::kSnapshot
                  ? "use `farblock copy` to save the volume elsewhere"
                  : "create a volume with --size and fill it with `farblock copy`");
}

Result<> fill_in_names(PoolRequest& request, const std::vector<std::string>& addresses) {
  const auto paths = initiator::parse_paths(addresses);
  FARBLOCK_TRY(paths);
  const bool is_snapshot = request.step == protocol::Step::kSnapshot;
  std::string& addressed = is_snapshot ? request.source : request.name;
  std::string& other = is_snapshot ? request.name : request.source;
  FARBLOCK_TRY(assign(addressed, volume_of(*paths, request.step)));
  FARBLOCK_TRY(assign(other, name_on_target(other, *paths, request.step)));
  if (request.name != request.source) return {};
  return fail(Errc::kInvalidArgument, "'{}' names both the source and its {}; choose a new name",
              printable(request.name), is_snapshot ? "snapshot" : "clone");
}

Result<CreatedVolume> created_volume(const Result<PoolCommandResult>& result) {
  FARBLOCK_TRY(result);
  const protocol::ListEntry& entry = result->list.listing.volumes.front();
  return CreatedVolume{initiator::volume_info(entry), entry.nqn, result->changed};
}

}  // namespace

Result<PoolCommandResult> initiator::run_pool_command(const std::vector<std::string>& addresses,
                                                      PoolRequest request,
                                                      const ProgressCallback& progress,
                                                      const DiskOptions& options) {
  FARBLOCK_TRY(fill_in_names(request, addresses));
  const auto message = request.encode();
  FARBLOCK_TRY(message);
  PoolCommandResult result{.name = request.name};
  const auto steps = [&](CommandClient& client, const DiskAddress& address) -> Result<> {
    FARBLOCK_TRY(check_for_pools(client));
    auto reply =
        client.call(*message, client.control_timeout() + protocol::kProgressInterval, progress);
    if (!reply && client.awaits_reply()) {
      return fail(
          reply.error().code,
          "{}; the target may have done it or still be at it, so run the same command again",
          reply.error().message);
    }
    FARBLOCK_TRY(reply);
    auto outcome = protocol::PoolOutcome::parse(std::move(*reply));
    FARBLOCK_TRY(outcome);
    result.changed = outcome->changed;
    result.list = {address.target, std::move(outcome->listing)};
    return {};
  };
  FARBLOCK_TRY(native::run_command(addresses, options, protocol::name_of(request.step), steps,
                                   native::NextTarget::kIfRefused));
  return result;
}

Result<CreatedVolume> create_volume(const std::vector<std::string>& addresses,
                                    const CreateOptions& options, const DiskOptions& connection) {
  if (options.size_bytes == 0 && options.from.empty()) {
    return fail(Errc::kInvalidArgument,
                "a new volume needs a size or a source; set size_bytes or from");
  }
  return created_volume(
      initiator::run_pool_command(addresses,
                                  {.step = protocol::Step::kCreate,
                                   .source = options.from,
                                   .size_bytes = options.size_bytes,
                                   .block_size_bytes = options.block_size_bytes,
                                   .shared = options.shared,
                                   .direct = options.direct,
                                   .limits = {options.iops, options.bytes_per_second},
                                   .readers = options.readers,
                                   .writers = options.writers,
                                   .hosts = options.hosts},
                                  options.progress, connection));
}

Result<CreatedVolume> snapshot_volume(const std::vector<std::string>& addresses,
                                      const std::string& name, const SnapshotOptions& options,
                                      const DiskOptions& connection) {
  return created_volume(
      initiator::run_pool_command(addresses,
                                  {.step = protocol::Step::kSnapshot,
                                   .name = name,
                                   .direct = options.direct,
                                   .limits = {options.iops, options.bytes_per_second},
                                   .readers = options.readers,
                                   .hosts = options.hosts},
                                  options.progress, connection));
}

Result<DeletedVolume> delete_volume(const std::vector<std::string>& addresses,
                                    const DeleteOptions& options, const DiskOptions& connection) {
  const auto result = initiator::run_pool_command(
      addresses, {.step = protocol::Step::kDelete, .force = options.force}, options.progress,
      connection);
  FARBLOCK_TRY(result);
  return DeletedVolume{result->changed};
}

Result<PoolInfo> pool_info(const std::vector<std::string>& addresses,
                           const DiskOptions& connection) {
  using protocol::ListRequest;
  PoolInfo info;
  const auto steps = [&info](CommandClient& client, const DiskAddress& /*address*/) -> Result<> {
    FARBLOCK_TRY(check_for_pools(client));
    // No volume has the empty name.
    const auto page = client.list(ListRequest::kWithDetails | ListRequest::kOnlyNamed, "");
    FARBLOCK_TRY(page);
    const std::optional<protocol::ListedPool>& pool = page->pool;
    if (!pool) return fail(protocol::no_pool());
    if (!pool->problem.empty()) return fail(Errc::kIo, "{}", printable(pool->problem));
    info = {pool->used_bytes, pool->free_bytes, pool->may_manage};
    return {};
  };
  FARBLOCK_TRY(
      initiator::native::run_command(addresses, connection, "describe the pool of", steps));
  return info;
}

}  // namespace farblock
