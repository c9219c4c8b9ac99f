#include "os/memory/bus_guard.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <ucontext.h>
#include <unistd.h>

#include <array>
#include <csetjmp>
#include <csignal>
#include <cstring>
#include <mutex>

#include "os/error.h"
#include "os/memory/mapping.h"

namespace farblock::os {
namespace {

// Each substitute splits a mapping, and a process may have only so many. After this number, which
// is more than the largest request has pages, the whole range is emptied to make it one again.
constexpr std::uint32_t kMaxSubstitutes = 4096;

// The handler reads slots with no lock. `version` is odd while a slot is in use, and changes
// whenever the slot does, so that the handler can tell a torn read.
struct Slot {
  std::atomic<bool> damaged;  // First: a pointer to it is a pointer to the slot.
  std::atomic<bool> writable;
  std::atomic<std::uint32_t> version;
  std::atomic<std::uint32_t> substitutes;
  std::atomic<int> fd;
  std::atomic<std::uintptr_t> begin;
  std::atomic<std::size_t> size_bytes;
  std::atomic<std::size_t> unit_bytes;
  std::atomic<std::uint64_t> file_bytes;
};

// Where a thread goes on if it meets a missing page in `memory`.
struct Recovery {
  Bytes memory;
  sigjmp_buf jump;
};

// More than the kernel's default limit on mappings. Untouched slots take no memory.
std::array<Slot, 65536> slots;
std::atomic<std::size_t> slots_used;
std::mutex slots_mutex;
std::atomic<bool> installed;
struct sigaction previous_action;
std::size_t small_page_bytes;
// A file of one page. Mapping it counts against neither the commit limit nor RLIMIT_DATA.
int spare_file = -1;
thread_local Recovery* volatile recovery = nullptr;

std::uintptr_t number_of(const void* address) { return reinterpret_cast<std::uintptr_t>(address); }

Slot* slot_of(const void* address) {
  for (Slot& slot : std::span(slots).first(slots_used)) {
    const std::uint32_t version = slot.version;
    const bool holds = number_of(address) - slot.begin < slot.size_bytes;
    if (holds && version % 2 != 0 && version == slot.version) return &slot;
  }
  return nullptr;
}

// The handler makes its system calls itself. UCX hooks the C library's, with locks, and with an
// mremap() that loses its last argument. Each of them gives -1 if it fails.
long map_directly(std::uintptr_t begin, std::size_t size_bytes, long protection, long flags,
                  long fd, off_t offset) {
  return syscall(SYS_mmap, begin, size_bytes, protection, flags, fd, offset);
}

bool map_spare_file(std::uintptr_t begin, std::size_t size_bytes, int protection, off_t offset) {
  return map_directly(begin, size_bytes, protection, MAP_FIXED | MAP_SHARED, spare_file, offset) !=
         -1;
}

// Maps what lies past the spare file's end, so that every page of the range is missing.
bool make_empty(std::uintptr_t begin, std::size_t size_bytes, int protection) {
  return map_spare_file(begin, size_bytes, protection, static_cast<off_t>(small_page_bytes));
}

// The new page is made elsewhere first: a MAP_FIXED that is refused can leave a gap.
bool put_substitute(std::uintptr_t page, int protection) {
  const std::size_t size_bytes = small_page_bytes;
  const long fresh = map_directly(0, size_bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (fresh == -1) return map_spare_file(page, size_bytes, protection, 0);
  constexpr long kToThatAddress = MREMAP_MAYMOVE | MREMAP_FIXED;
  if (syscall(SYS_mremap, fresh, size_bytes, size_bytes, kToThatAddress, page) != -1) return true;
  syscall(SYS_munmap, fresh, size_bytes);
  return false;
}

bool replace_page(Slot& slot, std::uintptr_t address) {
  if (!slot.damaged.exchange(true) && slot.writable) ++detail::damaged_writable_ranges;
  const int protection = PROT_READ | (slot.writable ? PROT_WRITE : 0);
  const std::uintptr_t page = round_down(address, small_page_bytes);
  if (++slot.substitutes % kMaxSubstitutes == 0)
    make_empty(slot.begin, slot.size_bytes, protection);
  if (put_substitute(page, protection)) return true;
  // A huge page cannot be replaced in part.
  const std::size_t unit_bytes = slot.unit_bytes;
  return make_empty(round_down(address, unit_bytes), unit_bytes, protection) &&
         put_substitute(page, protection);
}

void on_bus_error(int signal, siginfo_t* info, void* context) {
  if (info->si_code > 0) {  // Otherwise it comes from kill().
    const std::uintptr_t address = number_of(info->si_addr);
    // A copy may load whole aligned words that start before its first byte.
    if (Recovery* const point = recovery; point != nullptr) {
      const std::uintptr_t first = round_down(number_of(point->memory.data()), small_page_bytes);
      const std::uintptr_t end = number_of(point->memory.data()) + point->memory.size();
      if (address >= first && address < end) {
        // The jump restores no mask, which spares each sigsetjmp() a system call.
        pthread_sigmask(SIG_SETMASK, &static_cast<ucontext_t*>(context)->uc_sigmask, nullptr);
        siglongjmp(point->jump, 1);
      }
    }
    const int saved_errno = errno;
    if (Slot* const slot = slot_of(info->si_addr); slot && replace_page(*slot, address)) {
      errno = saved_errno;
      return;
    }
  }
  sigaction(signal, &previous_action, nullptr);
  raise(signal);
}

void touch_pages(Bytes memory, bool for_writing) {
  const std::uintptr_t end = number_of(memory.data()) + memory.size();
  for (std::uintptr_t at = number_of(memory.data()); at < end;
       at = (at | (small_page_bytes - 1)) + 1) {
    auto* const byte = reinterpret_cast<volatile std::uint8_t*>(at);
    if (for_writing) {
      __atomic_fetch_or(byte, 0, __ATOMIC_RELAXED);
    } else {
      [[maybe_unused]] const std::uint8_t seen = *byte;
    }
  }
}

// Touches `memory`, and then copies it if `to` is not null.
bool access_or_recover(Bytes memory, bool for_writing, std::byte* to) {
  Recovery point;
  point.memory = memory;
  if (sigsetjmp(point.jump, 0) != 0) {
    recovery = nullptr;
    return false;
  }
  recovery = &point;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  touch_pages(memory, for_writing);
  if (to != nullptr) std::memcpy(to, memory.data(), memory.size());
  std::atomic_signal_fence(std::memory_order_seq_cst);
  recovery = nullptr;
  return true;
}

}  // namespace

Result<> install_bus_guard() {
  const std::lock_guard lock(slots_mutex);
  if (installed) return {};
  small_page_bytes = page_bytes();
  // Without it, the guard still works for as long as the system has a page to give.
  if (auto spare = create_sealed_memory("farblock-spare-page", small_page_bytes);
      spare && fallocate(spare->get(), 0, 0, static_cast<off_t>(small_page_bytes)) == 0) {
    spare_file = spare->release();
  }
  struct sigaction action {};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO | SA_NODEFER;
  if (sigaction(SIGBUS, &action, &previous_action) != 0) return fail_errno("cannot catch SIGBUS");
  installed = true;
  return {};
}

bool bus_guard_installed() { return installed; }

std::atomic<bool>* guard_range(const GuardedRange& range) {
  const std::lock_guard lock(slots_mutex);
  std::size_t index = 0;
  while (index < slots_used && slots[index].version % 2 != 0) ++index;
  if (index == slots.size()) return nullptr;
  Slot& slot = slots[index];
  slot.damaged = false;
  slot.writable = range.writable;
  slot.substitutes = 0;
  slot.fd = range.fd;
  slot.begin = number_of(range.bytes.data());
  slot.size_bytes = range.bytes.size();
  slot.unit_bytes = range.unit_bytes;
  slot.file_bytes = range.file_bytes;
  ++slot.version;
  if (index == slots_used) ++slots_used;
  return &slot.damaged;
}

void unguard_range(std::atomic<bool>* flag) {
  Slot& slot = *reinterpret_cast<Slot*>(flag);
  if (slot.damaged && slot.writable) --detail::damaged_writable_ranges;
  ++slot.version;
}

bool is_guarded(const void* address) { return slot_of(address) != nullptr; }

bool is_damaged(const void* address) {
  const Slot* const slot = any_damage() ? slot_of(address) : nullptr;
  return slot != nullptr && slot->writable && slot->damaged;
}

bool pages_present(Bytes memory, bool for_writing) {
  if (!installed || memory.empty()) return true;
  return access_or_recover(memory, for_writing, nullptr) && !is_damaged(memory.data());
}

bool copy_if_present(std::byte* to, Bytes from) {
  if (installed) return access_or_recover(from, false, to);
  std::memcpy(to, from.data(), from.size());
  return true;
}

std::string_view why_missing(const void* address) {
  const Slot* const slot = slot_of(address);
  struct stat file {};
  struct statfs filesystem {};
  if (slot != nullptr && fstat(slot->fd, &file) == 0 && fstatfs(slot->fd, &filesystem) == 0) {
    if (S_ISREG(file.st_mode) && static_cast<std::uint64_t>(file.st_size) < slot->file_bytes) {
      return "the file behind it has shrunk";
    }
    if (filesystem.f_type == HUGETLBFS_MAGIC) {
      return "no huge page is free; raise vm.nr_hugepages";
    }
    if (filesystem.f_type == TMPFS_MAGIC && filesystem.f_blocks != 0) {
      return "the tmpfs that holds it is full; free some space there, or enlarge it";
    }
    if (filesystem.f_type != TMPFS_MAGIC) {
      return "the filesystem that holds it is full, or has failed";
    }
  }
  return "the system has no memory for it (see vm.overcommit_memory), or the memory is faulty";
}

}  // namespace farblock::os
