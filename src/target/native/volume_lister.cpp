#include "target/native/volume_lister.h"

#include "protocol/native/io.h"
#include "target/pool/commands.h"

namespace farblock::target::native {
namespace {

using protocol::ListRequest;

// Returns a text that sorts before `name`, with no volume's name between the two.
std::string just_before(std::string name) {
  --name.back();
  return name.append(protocol::kMaxNameBytes, '\xff');
}

protocol::ListEntry entry_of(const exports::ListedVolume& listed,
                             const std::optional<protocol::ListedPool>& pool) {
  protocol::ListEntry entry{listed.name, descriptor_of(listed.info)};
  entry.may_attach = listed.usable;
  if (listed.volume != nullptr) {
    entry.used_bytes = listed.volume->space->used_bytes();
    entry.free_bytes = listed.volume->space->free_bytes();
  }
  if (listed.entry == nullptr) return entry;
  entry.in_pool = true;
  entry.is_snapshot = listed.entry->settings.is_snapshot;
  entry.origin = listed.entry->settings.origin;
  if (!entry.used_bytes) entry.used_bytes = listed.entry->used_bytes;
  if (pool && pool->free_bytes) entry.free_bytes = pool->free_bytes;
  return entry;
}

}  // namespace

protocol::VolumeDescriptor descriptor_of(const volume::Info& info) {
  using protocol::VolumeDescriptor;
  return {.size_bytes = info.size_bytes,
          .identity = info.identity,
          .block_size_bytes = info.block_size_bytes,
          .flags = (info.read_only ? VolumeDescriptor::kReadOnly : 0) |
                   (info.shared ? VolumeDescriptor::kShared : 0) |
                   (info.is_ram ? VolumeDescriptor::kInRam : 0),
          .max_request_bytes = protocol::kMaxRequestBytes,
          .max_segments = protocol::kMaxSegments,
          .max_queues = protocol::kMaxQueues,
          .max_depth = protocol::kMaxDepth,
          .max_regions = protocol::kMaxRegions,
          .reserved = 0};
}

void VolumeLister::add_nvme_listener(protocol::NvmeListener listener, NqnSource nqn_of) {
  if (nvme_listeners_.size() == protocol::Listing::kMaxNvmeListeners) return;
  nvme_listeners_.push_back(std::move(listener));
  nqn_of_ = std::move(nqn_of);
}

protocol::ListedPool VolumeLister::describe_pool(const exports::Peer& peer) const {
  protocol::ListedPool described{.may_manage = pool_->is_manager(peer.key_name),
                                 .problem = pool_->problem()};
  if (const auto space = pool_->space()) {
    described.used_bytes = space->used_bytes;
    described.free_bytes = space->free_bytes;
  }
  return described;
}

protocol::Listing VolumeLister::page(exports::ConnectionId id, const exports::Peer& peer,
                                     std::uint32_t flags, const std::string& text) {
  protocol::Listing page{.has_details = (flags & ListRequest::kWithDetails) != 0};
  if ((flags & ListRequest::kWithNvme) != 0) page.nvme_listeners = nvme_listeners_;
  if (page.has_details && pool_ != nullptr) page.pool = describe_pool(peer);
  const bool only_named = (flags & ListRequest::kOnlyNamed) != 0;
  if (only_named && !protocol::is_volume_name(text)) return page;

  const bool is_manager = pool_ != nullptr && pool_->is_manager(peer.key_name);
  const auto add = [&](const exports::ListedVolume& listed) {
    if (only_named && listed.name != text) return false;
    protocol::ListEntry entry = entry_of(listed, page.pool);
    if (!page.nvme_listeners.empty()) entry.nqn = nqn_of_(listed.name);
    // Nothing tells a key of a volume that is closed to it.
    if (!is_manager && !entry.origin.empty() &&
        volumes_.right_of(peer, entry.origin) == exports::Right::kNone) {
      entry.origin.clear();
    }
    return page.add(std::move(entry)) && !only_named;
  };
  // Without details, a client would take every volume for one that it may use.
  sessions_.list(id, only_named ? just_before(text) : text, is_manager && page.has_details, add);
  return page;
}

}  // namespace farblock::target::native
