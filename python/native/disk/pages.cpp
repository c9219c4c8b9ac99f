#include "disk/pages.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <system_error>

namespace farblock::python::disk {
namespace {

constexpr int kReadWrite = PROT_READ | PROT_WRITE;
constexpr int kAdviseCollapse = 25;  // MADV_COLLAPSE, which glibc names since 2.37.
constexpr std::size_t kMaxPreallocatedBytes = std::size_t{64} << 20;

const auto kPageBytes = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
const std::size_t kHugePageBytes = kPageBytes / sizeof(std::uint64_t) * kPageBytes;

std::size_t pages_for(std::size_t size_bytes) { return (size_bytes + kPageBytes - 1) / kPageBytes; }

// Guards this list and each one's record of private pages. fork() holds it, so both are whole.
std::mutex pages_mutex;
std::vector<Pages*>& all_pages() {
  static auto* const all = new std::vector<Pages*>;  // Threads may use it during exit.
  return *all;
}

// Aligned, because only such a mapping can use huge pages. Returns null on failure.
std::byte* map_aligned(int fd, std::size_t size_bytes) {
  const std::size_t room_bytes = size_bytes + kHugePageBytes;
  void* const room = mmap(nullptr, room_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) return nullptr;
  const std::size_t skipped = -reinterpret_cast<std::uintptr_t>(room) % kHugePageBytes;
  std::byte* const start = static_cast<std::byte*>(room) + skipped;
  if (mmap(start, size_bytes, kReadWrite, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED) {
    munmap(room, room_bytes);
    return nullptr;
  }
  if (skipped != 0) munmap(room, skipped);
  munmap(start + size_bytes, kHugePageBytes - skipped);
  return start;
}

// As Disk::allocate() does. Without huge pages, everything is only a little slower.
void try_huge_pages(std::span<std::byte> memory) {
  if (memory.size() > kMaxPreallocatedBytes) return;
  for (; memory.size() >= kHugePageBytes; memory = memory.subspan(kHugePageBytes)) {
    memory.front() = {};  // The kernel refuses a range that has no page yet.
    if (madvise(memory.data(), kHugePageBytes, kAdviseCollapse) != 0) return;
  }
}

Result<std::shared_ptr<Pages>> allocation_failure(std::size_t size_bytes, int number) {
  return tl::unexpected(Error{Errc::kNoResources,
                              "cannot allocate " + std::to_string(size_bytes) +
                                  " bytes: " + std::generic_category().message(number) +
                                  (number == EMFILE ? "; raise the limit with `ulimit -n`" : "")});
}

}  // namespace

Result<std::shared_ptr<Pages>> Pages::allocate(std::size_t size_bytes) {
  static const int hooked = pthread_atfork([] { pages_mutex.lock(); }, [] { pages_mutex.unlock(); },
                                           make_all_private_in_child);
  if (size_bytes == 0) {
    return tl::unexpected(Error{Errc::kInvalidArgument, "cannot allocate an empty buffer"});
  }
  if (hooked != 0 || size_bytes > PTRDIFF_MAX / 2) return allocation_failure(size_bytes, ENOMEM);

  const std::shared_ptr<Pages> pages(new Pages);
  pages->size_bytes_ = size_bytes;
  const std::size_t whole_bytes = pages_for(size_bytes) * kPageBytes;
  const int fd = pages->fd_ = memfd_create("farblock-python", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  // The seals keep a target from shrinking it, which would crash the interpreter.
  if (fd < 0 || ftruncate(fd, static_cast<off_t>(whole_bytes)) != 0 ||
      fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return allocation_failure(size_bytes, errno);
  }
  pages->for_library_ = map_aligned(fd, whole_bytes);
  pages->for_python_ = map_aligned(fd, whole_bytes);
  if (pages->for_library_ == nullptr || pages->for_python_ == nullptr) {
    return allocation_failure(size_bytes, ENOMEM);
  }
  try_huge_pages(pages->for_library());
  const std::lock_guard lock(pages_mutex);
  all_pages().push_back(pages.get());
  return pages;
}

Pages::~Pages() {
  {
    const std::lock_guard lock(pages_mutex);
    std::erase(all_pages(), this);
  }
  if (for_python_ != nullptr) munmap(for_python_, size_bytes_);
  if (for_library_ != nullptr) munmap(for_library_, size_bytes_);
  if (fd_ >= 0) close(fd_);
}

std::size_t Pages::end_of_shared(std::size_t page, std::size_t end_page) const {
  if (private_.empty()) return end_page;
  while (page < end_page && !private_[page]) ++page;
  return page;
}

bool Pages::map_privately(std::size_t page, std::size_t end_page) const {
  return page == end_page || mmap(for_python_ + page * kPageBytes, (end_page - page) * kPageBytes,
                                  kReadWrite, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, fd_,
                                  static_cast<off_t>(page * kPageBytes)) != MAP_FAILED;
}

bool Pages::any_private(std::size_t offset_bytes, std::size_t size_bytes) const {
  const std::size_t end_page = pages_for(offset_bytes + size_bytes);
  const std::lock_guard lock(pages_mutex);
  return end_of_shared(offset_bytes / kPageBytes, end_page) != end_page;
}

std::shared_ptr<void> Pages::count_in(std::atomic<unsigned>& users) {
  ++users;
  return {&users, [alive = shared_from_this()](std::atomic<unsigned>* count) { --*count; }};
}

std::shared_ptr<void> Pages::lend_to_target() {
  const std::lock_guard lock(pages_mutex);
  return pins_ == 0 ? count_in(loans_) : nullptr;
}

Result<std::shared_ptr<void>> Pages::pin(std::span<const std::byte> bytes) {
  std::shared_ptr<Pages> pages;  // Dropped after the lock has been released.
  const std::lock_guard lock(pages_mutex);
  const auto found = std::ranges::find_if(all_pages(), [&](const Pages* one) {
    return std::less_equal()(one->for_python_, bytes.data()) &&
           std::less_equal()(bytes.data() + bytes.size(), one->for_python_ + one->size_bytes_);
  });
  if (found != all_pages().end()) pages = (*found)->weak_from_this().lock();
  if (!pages) return nullptr;
  // A transfer that has the pages already may yet be abandoned, which would be too late for this.
  const auto offset_bytes = static_cast<std::size_t>(bytes.data() - pages->for_python_);
  if (pages->loans_ != 0 && !pages->make_private_locked(offset_bytes, bytes.size())) {
    return tl::unexpected(Error{Errc::kNoResources,
                                "cannot register a Buffer that a call of its disk is using; "
                                "try again when that has ended"});
  }
  return pages->count_in(pages->pins_);
}

bool Pages::make_private(std::size_t offset_bytes, std::size_t size_bytes) {
  const std::lock_guard lock(pages_mutex);
  return make_private_locked(offset_bytes, size_bytes);
}

bool Pages::make_private_locked(std::size_t offset_bytes, std::size_t size_bytes) {
  const std::size_t end_page = pages_for(offset_bytes + size_bytes);
  private_.resize(pages_for(size_bytes_));
  has_private_ = true;  // First, so that a read which ends on another thread copies its data.
  // A page that is private already would lose its content if it were mapped again.
  for (std::size_t page = offset_bytes / kPageBytes; page < end_page; ++page) {
    const std::size_t end = end_of_shared(page, end_page);
    if (!map_privately(page, end)) return false;
    for (; page < end; ++page) {
      // A private mapping follows its file until the first write, which this is.
      auto* const first = reinterpret_cast<volatile std::uint8_t*>(for_python_ + page * kPageBytes);
      __atomic_fetch_or(first, 0, __ATOMIC_SEQ_CST);
      private_[page] = true;
    }
  }
  return true;
}

// A child that wrote to shared memory would change what its parent writes to the disk.
void Pages::make_all_private_in_child() {
  for (const Pages* pages : all_pages()) {
    const std::size_t end_page = pages_for(pages->size_bytes_);
    for (std::size_t page = 0; page < end_page; ++page) {
      const std::size_t end = pages->end_of_shared(page, end_page);
      if (!pages->map_privately(page, end)) {
        mprotect(pages->for_python_, pages->size_bytes_, PROT_READ);  // Better to fail than harm.
      }
      page = end;
    }
  }
  all_pages().clear();
  pages_mutex.unlock();
}

}  // namespace farblock::python::disk
