// Survives SIGBUS in a guarded range by putting private memory in the range's place.
#include "os/bus_guard.h"

#include <sys/mman.h>

#include <array>
#include <csignal>
#include <cstdint>
#include <mutex>

#include "os/error.h"
#include "os/mapping.h"

namespace farblock::os {
namespace {

// The handler reads slots with no lock. `version` is odd while a slot is in use, and changes
// whenever the slot does, so that the handler can tell a torn read.
struct Slot {
  std::atomic<bool> damaged;  // First: a pointer to it is a pointer to the slot.
  std::atomic<bool>
      writable;  // Only writable memory counts against the limits, which may refuse it.
  std::atomic<std::uint32_t> version;
  std::atomic<std::uintptr_t> begin;
  std::atomic<std::size_t> size_bytes;
};

// More than the kernel's default limit on mappings. Untouched slots take no memory.
std::array<Slot, 65536> slots;
std::atomic<std::size_t> slots_used;
std::mutex slots_mutex;
std::atomic<bool> installed;
struct sigaction previous_action;

void on_bus_error(int signal, siginfo_t* info, void* /*context*/) {
  const int saved_errno = errno;
  const auto address = reinterpret_cast<std::uintptr_t>(info->si_addr);
  const std::size_t count = info->si_code > 0 ? slots_used.load() : 0;  // Otherwise from kill().
  for (Slot& slot : std::span(slots).first(count)) {
    const std::uint32_t version = slot.version;
    const std::uintptr_t begin = slot.begin;
    const std::size_t size_bytes = slot.size_bytes;
    if (version % 2 == 0 || version != slot.version || address - begin >= size_bytes) continue;
    slot.damaged = true;
    if (mmap(reinterpret_cast<void*>(begin), size_bytes,
             PROT_READ | (slot.writable ? PROT_WRITE : 0),
             MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) == MAP_FAILED) {
      break;
    }
    errno = saved_errno;
    return;
  }
  sigaction(signal, &previous_action, nullptr);
  raise(signal);
}

}  // namespace

Result<> install_bus_guard() {
  const std::lock_guard lock(slots_mutex);
  if (installed) return {};
  struct sigaction action {};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO;
  if (sigaction(SIGBUS, &action, &previous_action) != 0) return fail_errno("cannot catch SIGBUS");
  installed = true;
  return {};
}

bool bus_guard_installed() { return installed; }

std::atomic<bool>* guard_range(std::span<std::byte> range, bool writable) {
  const std::lock_guard lock(slots_mutex);
  std::size_t index = 0;
  while (index < slots_used && slots[index].version % 2 != 0) ++index;
  if (index == slots.size()) return nullptr;
  Slot& slot = slots[index];
  slot.damaged = false;
  slot.writable = writable;
  slot.begin = reinterpret_cast<std::uintptr_t>(range.data());
  slot.size_bytes = range.size();
  ++slot.version;
  if (index == slots_used) ++slots_used;
  return &slot.damaged;
}

void unguard_range(std::atomic<bool>* flag) { ++reinterpret_cast<Slot*>(flag)->version; }

}  // namespace farblock::os
