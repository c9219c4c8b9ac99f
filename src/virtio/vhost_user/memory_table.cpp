#include "virtio/vhost_user/memory_table.h"

#include <sys/stat.h>

#include <algorithm>
#include <cstdio>
#include <fstream>

#include "os/socket/socket.h"

namespace farblock::virtio {
namespace {

Result<os::Mapping> map_area(const vhost::SharedArea& area, const vhost::Message& message) {
  FARBLOCK_TRY(expect_fds(message, 1));
  return os::Mapping::of_peer(message.fds.front().get(), area.fd_offset_bytes, area.size_bytes,
                              os::Protection::kReadWrite);
}

}  // namespace

Result<> MemoryTable::check() const {
  const GuestRegion* const region = guest_.damaged();
  for (const os::Mapping* mapping : {region != nullptr ? region->mapping.get() : nullptr,
                                     dirty_log_ ? &dirty_log_->mapping() : nullptr,
                                     in_flight_ ? &in_flight_->mapping() : nullptr}) {
    if (mapping == nullptr || !mapping->damaged()) continue;
    return fail(Errc::kProtocol, "a page of the client's memory is missing: {}",
                os::why_missing(mapping->data()));
  }
  return {};
}

bool MemoryTable::is_mapped_privately(int socket, std::uint64_t user_address) const {
  std::ifstream maps(fmt::format("/proc/{}/maps", os::peer_credentials(socket).pid));
  for (std::string line; std::getline(maps, line);) {
    unsigned long long start = 0;
    unsigned long long end = 0;
    unsigned long long inode = 0;
    char mode = 0;
    std::sscanf(line.c_str(), "%llx-%llx %*3c%c %*s %*s %llu", &start, &end, &mode, &inode);
    if (user_address >= end) continue;
    return user_address >= start && mode == 'p' &&
           std::ranges::count(files_, inode, &SharedFile::inode) != 0;
  }
  return false;
}

Result<> MemoryTable::map(const vhost::Region& region, int fd) {
  struct stat status {};
  if (fstat(fd, &status) != 0) return fail_errno("cannot examine shared memory");
  auto mapping = os::Mapping::of_peer(fd, region.fd_offset_bytes, region.size_bytes,
                                      os::Protection::kReadWrite);
  FARBLOCK_TRY(mapping);
  const auto shared = std::make_shared<const os::Mapping>(std::move(*mapping));
  const auto added = guest_.add({.guest_address = region.guest_address,
                                 .user_address = region.user_address,
                                 .bytes = shared->bytes(),
                                 .mapping = shared});
  FARBLOCK_TRY(added);
  auto registered = device_.add_memory(*added, fd, region.fd_offset_bytes);
  if (registered) {
    files_.push_back({region, status.st_dev, status.st_ino, added->slot});
  } else {
    guest_.remove(added->slot);
  }
  return registered;
}

Result<std::uint32_t> MemoryTable::slot_of(vhost::Region region) const {
  for (const SharedFile& file : files_) {
    region.fd_offset_bytes = file.region.fd_offset_bytes;  // The offset need not match.
    if (file.region == region) return file.slot;
  }
  return fail(Errc::kNotFound, "no region of {} bytes starts at guest address {:#x}",
              region.size_bytes, region.guest_address);
}

Result<> MemoryTable::unmap(std::uint32_t slot) {
  halt_rings_();
  FARBLOCK_TRY(check());
  FARBLOCK_TRY(device_.remove_memory(slot));
  guest_.remove(slot);
  std::erase_if(files_, [&](const SharedFile& file) { return file.slot == slot; });
  return {};
}

Result<> MemoryTable::replace(std::span<const vhost::Region> regions, std::span<const os::Fd> fds) {
  std::vector<SharedFile> stale = files_;
  std::vector<std::size_t> fresh;
  for (std::size_t i = 0; i < regions.size(); ++i) {
    struct stat status {};
    fstat(fds[i].get(), &status);
    const auto kept = std::erase_if(stale, [&](const SharedFile& old) {
      return old.region == regions[i] && old.device == status.st_dev && old.inode == status.st_ino;
    });
    if (kept == 0) fresh.push_back(i);
  }
  for (const SharedFile& file : stale) FARBLOCK_TRY(unmap(file.slot));
  for (const std::size_t i : fresh) FARBLOCK_TRY(map(regions[i], fds[i].get()));
  return {};
}

Result<> MemoryTable::set_dirty_log(const vhost::SharedArea& area, const vhost::Message& message) {
  std::shared_ptr<const DirtyLog> next;
  if (area.size_bytes != 0) {
    auto bitmap = map_area(area, message);
    FARBLOCK_TRY(bitmap);
    next = std::make_shared<const DirtyLog>(std::move(*bitmap));
  }
  FARBLOCK_TRY(check());
  dirty_log_ = std::move(next);
  return {};
}

void MemoryTable::mark_all_dirty() const {
  for (const SharedFile& file : files_) {
    dirty_log_->mark(file.region.guest_address, file.region.size_bytes);
  }
}

Result<> MemoryTable::set_in_flight(const vhost::InFlightArea& area,
                                    const vhost::Message& message) {
  auto mapping = map_area(area.area, message);
  FARBLOCK_TRY(mapping);
  FARBLOCK_TRY(
      assign(in_flight_, InFlightRegion::adopt(std::move(*mapping), area.rings, area.ring_size)));
  device_.set_in_flight(in_flight_);
  return {};
}

void MemoryTable::drop_in_flight() {
  in_flight_.reset();
  device_.set_in_flight(nullptr);
}

}  // namespace farblock::virtio
