// Lists and resizes volumes, with control steps that need no session.
#include <algorithm>
#include <iterator>

#include "farblock/disk.h"
#include "initiator/native/command_client.h"
#include "initiator/native/volume_list.h"
#include "os/error.h"

namespace farblock {
namespace {

using initiator::VolumeList;
using initiator::native::CommandClient;
using protocol::Control;
using protocol::ListEntry;
using protocol::Listing;
using protocol::ListRequest;
using protocol::Step;
using protocol::VolumeDescriptor;

// A faulty target could otherwise keep a listing going for ever.
constexpr std::size_t kMaxListedVolumes = std::size_t{1} << 20;

Result<ListEntry> volume_in(const Result<Control>& reply) {
  FARBLOCK_TRY(reply);
  const auto descriptor = reply->body_as<VolumeDescriptor>().value_or(VolumeDescriptor{});
  FARBLOCK_TRY(protocol::check(descriptor));
  return ListEntry{protocol::is_volume_name(reply->text) ? reply->text : "", descriptor};
}

Result<Listing> list_all(CommandClient& client, std::uint32_t flags) {
  auto all = client.list(flags, "");
  while (all && all->more) {
    if (all->volumes.size() >= kMaxListedVolumes) {
      return fail(Errc::kProtocol, "the target lists more than {} volumes", kMaxListedVolumes);
    }
    auto page = client.list(flags, all->volumes.back().name);
    FARBLOCK_TRY(page);
    all->more = page->more;
    std::ranges::move(page->volumes, std::back_inserter(all->volumes));
  }
  return all;
}

Result<Listing> list_one(CommandClient& client, std::uint32_t flags, const std::string& name) {
  Listing page;
  if (client.has_feature(protocol::kFeaturePools)) {
    FARBLOCK_TRY(assign(page, client.list(flags | ListRequest::kOnlyNamed, name)));
    page.volumes.resize(std::min<std::size_t>(page.volumes.size(), 1));
    // A query would open it, and a manager may have no right to that.
    if (!page.volumes.empty() && page.volumes.front().in_pool) return page;
  }
  // Only a query says why a volume cannot be used.
  auto queried = volume_in(client.call({.step = Step::kQuery, .text = name}));
  FARBLOCK_TRY(queried);
  if (page.volumes.empty()) page.volumes.push_back(std::move(*queried));
  return page;
}

Result<VolumeList> run_list(const std::vector<std::string>& addresses, const DiskOptions& options,
                            std::uint32_t flags) {
  VolumeList list;
  const auto steps = [&](CommandClient& client, const initiator::DiskAddress& address) {
    const bool has_details = client.has_feature(protocol::kFeaturePools);
    const std::uint32_t asked = flags | (has_details ? ListRequest::kWithDetails : 0);
    list.target = address.target;
    return assign(list.listing, address.volume.empty() ? list_all(client, asked)
                                                       : list_one(client, asked, address.volume));
  };
  FARBLOCK_TRY(initiator::native::run_command(addresses, options, "list", steps));
  if (auto& pool = list.listing.pool; pool && !pool->problem.empty()) {
    pool->problem = printable(pool->problem);
    log(options.log, LogLevel::kWarning, "the list of {} may be out of date: {}", list.target,
        pool->problem);
  }
  return list;
}

}  // namespace

VolumeInfo initiator::volume_info(const ListEntry& entry) {
  const auto has = [&](std::uint32_t flag) { return (entry.descriptor.flags & flag) != 0; };
  return {.name = entry.name,
          .size_bytes = entry.descriptor.size_bytes,
          .block_size_bytes = entry.descriptor.block_size_bytes,
          .read_only = has(VolumeDescriptor::kReadOnly),
          .shared = has(VolumeDescriptor::kShared),
          .in_ram = has(VolumeDescriptor::kInRam),
          .used_bytes = entry.used_bytes,
          .in_pool = entry.in_pool,
          .is_snapshot = entry.is_snapshot,
          .origin = entry.origin};
}

Result<VolumeList> initiator::list_volumes_with_nvme(const std::vector<std::string>& addresses,
                                                     const DiskOptions& options) {
  return run_list(addresses, options, ListRequest::kWithNvme);
}

Result<std::vector<VolumeInfo>> list_volumes(const std::vector<std::string>& addresses,
                                             const DiskOptions& options) {
  const auto list = run_list(addresses, options, 0);
  FARBLOCK_TRY(list);
  std::vector<VolumeInfo> volumes(list->listing.volumes.size());
  std::ranges::transform(list->listing.volumes, volumes.begin(), initiator::volume_info);
  return volumes;
}

Result<VolumeInfo> resize_volume(const std::vector<std::string>& addresses,
                                 std::uint64_t size_bytes, const DiskOptions& options) {
  const Duration timeout =
      options.io_timeout.count() == 0
          ? Duration::max()
          : std::min<std::chrono::milliseconds>(options.io_timeout, std::chrono::years(10));
  ListEntry volume;
  const auto resize = [&](CommandClient& client,
                          const initiator::DiskAddress& address) -> Result<> {
    FARBLOCK_TRY(
        assign(volume, volume_in(client.call({.step = Step::kQuery, .text = address.volume}))));
    Control request{.step = Step::kResize};
    request.set_body(protocol::Resize{size_bytes});
    const auto grown = volume_in(client.call(request, timeout));
    FARBLOCK_TRY(grown);
    if (client.has_feature(protocol::kFeaturePools)) {
      // The volume has grown, whether its details come or not.
      const auto page =
          client.list(ListRequest::kWithDetails | ListRequest::kOnlyNamed, volume.name);
      if (page && !page->volumes.empty()) volume = page->volumes.front();
    }
    volume.descriptor = grown->descriptor;
    return {};
  };
  FARBLOCK_TRY(initiator::native::run_command(addresses, options, "resize", resize));
  return initiator::volume_info(volume);
}

}  // namespace farblock
