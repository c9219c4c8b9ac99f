// The messages by which a front end shares memory: the guest's, the dirty log and the journals.
#include <sys/stat.h>

#include <algorithm>

#include "virtio/vhost_user/back_end.h"
#include "virtio/vhost_user/message_parts.h"

namespace farblock::virtio {
namespace {

using vhost::Message;

// A front end replaces, splits or merges regions by removing and then adding, while its guest runs.
constexpr Duration kRegionReturnsWithin = std::chrono::seconds(2);

Result<os::Mapping> map_area(const Message& message, const vhost::SharedArea& area) {
  FARBLOCK_TRY(expect_fds(message, 1));
  return os::Mapping::of_peer(message.fds.front().get(), area.fd_offset_bytes, area.size_bytes,
                              os::Protection::kReadWrite);
}

Result<vhost::InFlightArea> in_flight_area(Message& message) {
  if (message.payload.size() == offsetof(vhost::InFlightArea, padding)) {
    message.payload.resize(sizeof(vhost::InFlightArea));
  }
  auto area = payload_of<vhost::InFlightArea>(message);
  if (area && (area->rings > vhost::kMaxRings || area->ring_size > kMaxRingSize)) {
    return fail(Errc::kInvalidArgument, "it asks for {} rings of size {}; the most is {} of {}",
                area->rings, area->ring_size, vhost::kMaxRings, kMaxRingSize);
  }
  return area;
}

}  // namespace

Result<> BackEnd::check_memory() const {
  const GuestRegion* const region = memory_.damaged();
  for (const os::Mapping* mapping : {region != nullptr ? region->mapping.get() : nullptr,
                                     dirty_log_ ? &dirty_log_->mapping() : nullptr,
                                     in_flight_ ? &in_flight_->mapping() : nullptr}) {
    if (mapping == nullptr || !mapping->damaged()) continue;
    return fail(Errc::kProtocol, "a page of the client's memory is missing: {}",
                os::why_missing(mapping->data()));
  }
  return {};
}

Result<> BackEnd::map(const vhost::Region& region, int fd) {
  struct stat status {};
  if (fstat(fd, &status) != 0) return fail_errno("cannot examine shared memory");
  auto mapping = os::Mapping::of_peer(fd, region.fd_offset_bytes, region.size_bytes,
                                      os::Protection::kReadWrite);
  FARBLOCK_TRY(mapping);
  const auto shared = std::make_shared<const os::Mapping>(std::move(*mapping));
  const auto added = memory_.add({.guest_address = region.guest_address,
                                  .user_address = region.user_address,
                                  .bytes = shared->bytes(),
                                  .mapping = shared});
  FARBLOCK_TRY(added);
  auto registered = device_.add_memory(*added, fd, region.fd_offset_bytes);
  if (registered) {
    files_.push_back({region, status.st_dev, status.st_ino, added->slot});
  } else {
    memory_.remove(added->slot);
  }
  return registered;
}

Result<> BackEnd::unmap(std::uint32_t slot) {
  halt_all();
  FARBLOCK_TRY(check_memory());
  FARBLOCK_TRY(device_.remove_memory(slot));
  memory_.remove(slot);
  std::erase_if(files_, [&](const SharedFile& file) { return file.slot == slot; });
  return {};
}

Result<> BackEnd::add_region(const Message& message) {
  const auto single = payload_of<vhost::SingleRegion>(message);
  FARBLOCK_TRY(single);
  FARBLOCK_TRY(expect_fds(message, 1));
  FARBLOCK_TRY(map(single->region, message.fds.front().get()));
  return apply_all();
}

Result<> BackEnd::remove_region(const Message& message) {
  const auto single = payload_of<vhost::SingleRegion>(message);
  FARBLOCK_TRY(single);
  const auto file = std::find_if(files_.begin(), files_.end(), [&](const SharedFile& candidate) {
    vhost::Region named = single->region;
    named.fd_offset_bytes = candidate.region.fd_offset_bytes;
    return candidate.region == named;
  });
  if (file == files_.end()) {
    return fail(Errc::kNotFound, "no region of {} bytes starts at guest address {:#x}",
                single->region.size_bytes, single->region.guest_address);
  }
  auto unmapped = unmap(file->slot);
  memory_in_flux_until_ = os::now() + kRegionReturnsWithin;
  FARBLOCK_TRY(apply_all());
  return unmapped;
}

// Regions that stay as they were keep their registration, and the rings need not pause for them.
Result<> BackEnd::set_memory_table(const Message& message) {
  const auto head = payload_of<vhost::TableHead>(message);
  FARBLOCK_TRY(head);
  FARBLOCK_TRY(expect_fds(message, head->count));
  Bytes list = Bytes(message.payload).subspan(sizeof(*head));
  std::vector<SharedFile> stale = files_;
  std::vector<std::pair<vhost::Region, int>> fresh;
  for (const os::Fd& fd : message.fds) {
    const auto region = take<vhost::Region>(list);
    if (!region) return fail(Errc::kProtocol, "it describes fewer than {} regions", head->count);
    struct stat status {};
    fstat(fd.get(), &status);
    const auto kept = std::erase_if(stale, [&](const SharedFile& file) {
      return file.region == *region && file.device == status.st_dev && file.inode == status.st_ino;
    });
    if (kept == 0) fresh.emplace_back(*region, fd.get());
  }
  Result<> outcome;
  for (const SharedFile& file : stale) {
    if (outcome) outcome = unmap(file.slot);
  }
  for (const auto& [region, fd] : fresh) {
    if (outcome) outcome = map(region, fd);
  }
  FARBLOCK_TRY(apply_all());
  return outcome;
}

Result<> BackEnd::set_log(const Message& message) {
  const auto area = payload_of<vhost::SharedArea>(message);
  FARBLOCK_TRY(area);
  std::shared_ptr<const DirtyLog> next;
  if (area->size_bytes != 0) {
    auto bitmap = map_area(message, *area);
    FARBLOCK_TRY(bitmap);
    next = std::make_shared<const DirtyLog>(std::move(*bitmap));
  }
  FARBLOCK_TRY(check_memory());
  dirty_log_ = next;
  FARBLOCK_TRY(apply_all());
  // In a migration, QEMU up to 7.1 starts the rings first. What they wrote meanwhile is unknown.
  // A log that only replaces the one in use, as cloud-hypervisor's do at each pass, misses nothing.
  const bool missed_writes = std::exchange(started_since_log_, !next) && device_started_;
  if (next && (features_ & vhost::kFeatureLogAll) != 0 && missed_writes) {
    for (const SharedFile& file : files_) {
      next->mark(file.region.guest_address, file.region.size_bytes);
    }
  }
  return reply(message, bytes_of(*area));  // QEMU takes any answer, and rust-vmm only this one.
}

Result<> BackEnd::get_in_flight(Message& message) {
  const std::size_t answer_bytes = std::min(message.payload.size(), sizeof(vhost::InFlightArea));
  auto asked = in_flight_area(message);
  FARBLOCK_TRY(asked);
  asked->area = {InFlightRegion::bytes_for(asked->rings, asked->ring_size), 0};
  const auto fd = os::create_sealed_memory("farblock-in-flight", asked->area.size_bytes);
  FARBLOCK_TRY(fd);
  return reply(message, bytes_of(*asked).first(answer_bytes), std::array{fd->get()});
}

Result<> BackEnd::set_in_flight(Message& message) {
  const auto given = in_flight_area(message);
  FARBLOCK_TRY(given);
  if (!suspended()) {
    return fail(Errc::kInvalidArgument, "it came while rings run; expected GET_VRING_BASE first");
  }
  auto mapping = map_area(message, given->area);
  FARBLOCK_TRY(mapping);
  const auto region = InFlightRegion::adopt(std::move(*mapping), given->rings, given->ring_size);
  FARBLOCK_TRY(region);
  device_.set_in_flight(*region);
  in_flight_ = *region;
  return {};
}

}  // namespace farblock::virtio
