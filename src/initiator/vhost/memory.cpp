// Shares buffers with a server, and gets out of its reach again.
#include "initiator/vhost/memory.h"

#include <sys/mman.h>

#include "os/error.h"

namespace farblock::initiator {
namespace {

bool map_privately(std::span<std::byte> bytes, int fd) {
  return mmap(bytes.data(), bytes.size(), PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE, fd, 0) !=
         MAP_FAILED;
}

bool leave_shared_pages(std::span<std::byte> bytes, int fd) {
  if (!map_privately(bytes, fd)) return false;
  // Not MADV_POPULATE_WRITE, which an emulator may accept and ignore.
  for (std::size_t at = 0; at < bytes.size(); at += os::page_bytes()) {
    __atomic_fetch_or(reinterpret_cast<volatile std::uint8_t*>(&bytes[at]), 0, __ATOMIC_SEQ_CST);
  }
  return true;
}

}  // namespace

Result<std::shared_ptr<VhostMemory>> VhostMemory::allocate(std::shared_ptr<VhostLink> link,
                                                           std::size_t size_bytes) {
  const std::size_t whole_bytes = round_up(size_bytes, os::page_bytes());
  auto fd = os::create_sealed_memory("farblock-vhost", whole_bytes);
  FARBLOCK_TRY(fd);
  auto mapping = os::Mapping::of_file(fd->get(), 0, whole_bytes, os::Protection::kReadWrite);
  FARBLOCK_TRY(mapping);
  auto twin = os::Mapping::of_file(fd->get(), 0, whole_bytes, os::Protection::kReadWrite);
  FARBLOCK_TRY(twin);
  auto memory = borrow(std::move(link), mapping->bytes(), fd->get(), 0);
  FARBLOCK_TRY(memory);
  VhostMemory& own = **memory;
  own.bytes = own.bytes.first(size_bytes);
  own.fd_ = std::move(*fd);
  own.mapping_ = std::move(*mapping);
  own.twin_ = std::move(*twin);
  // A child that wrote to shared memory would change what its parent writes to the disk.
  own.fork_hook_.emplace([&own] {
    if (!own.moved_out_) map_privately(own.mapping_.bytes(), own.fd_.get());
  });
  return memory;
}

Result<std::shared_ptr<VhostMemory>> VhostMemory::borrow(std::shared_ptr<VhostLink> link,
                                                         std::span<std::byte> memory, int fd,
                                                         std::uint64_t fd_offset_bytes) {
  const auto address = link->share(fd, fd_offset_bytes, memory.size());
  FARBLOCK_TRY(address);
  auto borrowed = std::make_shared<VhostMemory>();
  borrowed->bytes = memory;
  borrowed->link_ = std::move(link);
  borrowed->address_ = *address;
  return borrowed;
}

bool VhostMemory::detach() const {
  if (!fd_) return false;
  const std::lock_guard lock(detaching_);
  // First: a read that another queue finishes meanwhile must not miss its copy.
  detached_ = true;
  if (!moved_out_) moved_out_ = leave_shared_pages(mapping_.bytes(), fd_.get());
  return moved_out_;
}

void VhostMemory::unshare() {
  if (link_) std::exchange(link_, nullptr)->unshare(address_);
}

}  // namespace farblock::initiator
