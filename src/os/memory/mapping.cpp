#include "os/memory/mapping.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <optional>

#include "os/bytes.h"
#include "os/error.h"
#include "os/memory/bus_guard.h"
#include "os/text/units.h"

namespace farblock::os {
namespace {

constexpr std::size_t kHugePageAdviceBytes = 4 * kMiB;
constexpr std::uint64_t kMaxMappingBytes = std::uint64_t{1} << 56;

std::optional<std::size_t> huge_page_bytes(int fd) {
  struct statfs filesystem {};
  if (fstatfs(fd, &filesystem) != 0 || filesystem.f_type != HUGETLBFS_MAGIC) return std::nullopt;
  return filesystem.f_bsize;
}

}  // namespace

std::size_t page_bytes() {
  static const auto size = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  return size;
}

Result<Fd> create_sealed_memory(const char* name, std::uint64_t size_bytes) {
  Fd fd(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!fd || ftruncate(fd.get(), static_cast<off_t>(size_bytes)) != 0 ||
      fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return fail_errno("cannot create {} of shared memory", format_size(size_bytes));
  }
  return fd;
}

bool can_shrink(int fd) {
  const int seals = fcntl(fd, F_GET_SEALS);
  // A hole punched in huge pages faults when the pool is empty, whatever the seals.
  return seals < 0 || (seals & F_SEAL_SHRINK) == 0 || huge_page_bytes(fd);
}

Mapping::~Mapping() {
  if (damaged_ != nullptr) unguard_range(damaged_);
  if (!whole_.empty()) munmap(whole_.data(), whole_.size());
}

void Mapping::swap(Mapping& other) noexcept {
  std::swap(whole_, other.whole_);
  std::swap(bytes_, other.bytes_);
  std::swap(damaged_, other.damaged_);
  std::swap(file_, other.file_);
}

Result<Mapping> Mapping::anonymous(std::size_t size_bytes) {
  void* start =
      mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED)
    return fail_errno("cannot reserve {} of memory", format_size(size_bytes));
  if (size_bytes >= kHugePageAdviceBytes) madvise(start, size_bytes, MADV_HUGEPAGE);
  madvise(start, size_bytes, MADV_DONTDUMP);
  Mapping mapping;
  mapping.whole_ = mapping.bytes_ = {static_cast<std::byte*>(start), size_bytes};
  return mapping;
}

Result<Mapping> Mapping::of_file(int fd, std::uint64_t offset_bytes, std::size_t size_bytes,
                                 Protection protection) {
  if (size_bytes == 0 || !within(offset_bytes, size_bytes, kMaxMappingBytes)) {
    return fail(Errc::kInvalidArgument, "cannot map {} bytes at offset {}", size_bytes,
                offset_bytes);
  }
  const std::size_t unit = huge_page_bytes(fd).value_or(page_bytes());
  const std::size_t lead = offset_bytes % unit;
  const std::size_t length = round_up(lead + size_bytes, unit);
  void* start =
      mmap(nullptr, length, PROT_READ | (protection == Protection::kRead ? 0 : PROT_WRITE),
           MAP_SHARED, fd, static_cast<off_t>(offset_bytes - lead));
  if (start == MAP_FAILED) return fail_errno("cannot map {}", format_size(size_bytes));
  madvise(start, length, MADV_DONTDUMP);
  Mapping mapping;
  mapping.whole_ = {static_cast<std::byte*>(start), length};
  mapping.bytes_ = mapping.whole_.subspan(lead, size_bytes);
  return mapping;
}

Result<Mapping> Mapping::of_peer(int fd, std::uint64_t offset_bytes, std::size_t size_bytes,
                                 Protection protection) {
  const bool needs_guard = can_shrink(fd);  // Before the size is read, which a seal then fixes.
  struct stat status {};
  if (fstat(fd, &status) != 0) return fail_errno("cannot examine shared memory");
  if (S_ISREG(status.st_mode) &&
      !within(offset_bytes, size_bytes, static_cast<std::uint64_t>(status.st_size))) {
    return fail(Errc::kOutOfRange, "{} bytes at offset {} lie outside a shared file of {} bytes",
                size_bytes, offset_bytes, status.st_size);
  }
  if (needs_guard && !bus_guard_installed()) {
    return fail(Errc::kUnsupported, "the shared file can shrink; seal it with F_SEAL_SHRINK");
  }
  auto mapping = of_file(fd, offset_bytes, size_bytes, protection);
  // A sealed file, too, lacks a page if the system has no memory for it.
  if (!mapping || !bus_guard_installed()) return mapping;
  if (needs_guard) mapping->file_ = Fd::duplicate(fd).value_or(Fd());
  mapping->damaged_ = guard_range({.bytes = mapping->whole_,
                                   .writable = protection == Protection::kReadWrite,
                                   .unit_bytes = huge_page_bytes(fd).value_or(page_bytes()),
                                   .fd = mapping->file_.get(),
                                   .file_bytes = offset_bytes + size_bytes});
  if (mapping->damaged_ == nullptr) return fail(Errc::kNoResources, "too many shared mappings");
  return mapping;
}

Result<SealedMemory> SealedMemory::create(const char* name, std::size_t size_bytes) {
  auto fd = create_sealed_memory(name, size_bytes);
  FARBLOCK_TRY(fd);
  auto mapping = Mapping::of_file(fd->get(), 0, size_bytes, Protection::kReadWrite);
  FARBLOCK_TRY(mapping);
  return SealedMemory{std::move(*fd), std::move(*mapping)};
}

}  // namespace farblock::os
