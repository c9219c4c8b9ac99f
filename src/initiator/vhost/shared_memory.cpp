#include "initiator/vhost/shared_memory.h"

#include <sys/mman.h>

#include "os/error.h"

namespace farblock::initiator::vhost {
namespace {

bool map_privately(std::span<std::byte> bytes, int fd) {
  return mmap(bytes.data(), bytes.size(), PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE, fd, 0) !=
         MAP_FAILED;
}

bool copy_to_private_pages(std::span<std::byte> bytes, int fd) {
  if (!map_privately(bytes, fd)) return false;
  // Not MADV_POPULATE_WRITE, which an emulator may accept and ignore.
  for (std::size_t at = 0; at < bytes.size(); at += os::page_bytes()) {
    __atomic_fetch_or(reinterpret_cast<volatile std::uint8_t*>(&bytes[at]), 0, __ATOMIC_SEQ_CST);
  }
  return true;
}

}  // namespace

Result<std::shared_ptr<SharedMemory>> SharedMemory::allocate(std::shared_ptr<Session> session,
                                                             std::size_t size_bytes) {
  const std::size_t whole_bytes = round_up(size_bytes, os::page_bytes());
  auto sealed = os::SealedMemory::create("farblock-vhost", whole_bytes);
  FARBLOCK_TRY(sealed);
  auto& [fd, mapping] = *sealed;
  auto server_view = os::Mapping::of_file(fd.get(), 0, whole_bytes, os::Protection::kReadWrite);
  FARBLOCK_TRY(server_view);
  auto memory = share(std::move(session), mapping.bytes(), fd.get(), 0);
  FARBLOCK_TRY(memory);
  SharedMemory& own = **memory;
  own.bytes = own.bytes.first(size_bytes);
  own.fd_ = std::move(fd);
  own.mapping_ = std::move(mapping);
  own.server_view_ = std::move(*server_view);
  // A child that wrote to shared memory would change what its parent writes to the disk.
  own.fork_hook_.emplace([&own] {
    if (!own.is_private_) map_privately(own.mapping_.bytes(), own.fd_.get());
  });
  return memory;
}

Result<std::shared_ptr<SharedMemory>> SharedMemory::share(std::shared_ptr<Session> session,
                                                          std::span<std::byte> memory, int fd,
                                                          std::uint64_t fd_offset_bytes) {
  const auto address = session->share(fd, fd_offset_bytes, memory.size());
  FARBLOCK_TRY(address);
  auto shared = std::make_shared<SharedMemory>();
  shared->bytes = memory;
  shared->session_ = std::move(session);
  shared->address_ = *address;
  return shared;
}

bool SharedMemory::detach() const {
  if (!fd_) return false;
  const std::lock_guard lock(detaching_);
  // Set first, so that a read which another queue finishes meanwhile copies its data.
  detached_ = true;
  if (!is_private_) is_private_ = copy_to_private_pages(mapping_.bytes(), fd_.get());
  return is_private_;
}

Result<> SharedMemory::release() {
  if (session_) std::exchange(session_, nullptr)->unshare(address_);
  return {};
}

}  // namespace farblock::initiator::vhost
