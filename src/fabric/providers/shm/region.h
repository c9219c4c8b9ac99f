// Regions on shm. The owner grants and revokes access, and the accessor sets a hazard flag.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "fabric/providers/shm/channel.h"
#include "os/intrusive_list.h"
#include "os/memory/bus_guard.h"

namespace farblock::fabric::shm {

class ShmRegistration final : public Registration {
 public:
  explicit ShmRegistration(const RegionOptions& options);

  /// Sends the descriptor under the number `id`. Returns null if there is none, or no room for it.
  std::unique_ptr<Export> grant(const std::shared_ptr<Channel>& channel, std::uint32_t id);
  bool revoke() override;

 private:
  class ShmExport;

  struct GrantRef {
    std::shared_ptr<Channel> channel;
    std::size_t grant_index = 0;

    bool operator==(const GrantRef&) const = default;
    /// Returns true once the peer can no longer touch the memory.
    [[nodiscard]] bool revoke() const;
  };

  void drop(const GrantRef& granted);

  os::Fd read_only_;
  int fd_ = -1;  // The descriptor that peers get.
  std::uint64_t fd_offset_bytes_;
  std::mutex mutex_;
  std::vector<GrantRef> grants_;
};

class ShmImport final : public Import {
 public:
  ShmImport(const Channel& channel, const PackedRkey& rkey, os::Mapping mapping)
      : channel_(channel),
        grant_(channel.peer().grants[rkey.grant_index]),
        id_(rkey.id),
        mapping_(std::move(mapping)) {
    takes_atomics = finishes_atomics_at_post = true;
  }
  ~ShmImport() override;

  std::byte* hold() override;
  bool release() override;

  /// Like hold(), until end_batch(). All accesses of one batch then share one fence.
  std::byte* hold_for(os::IntrusiveList<ShmImport>& batch) {
    std::byte* start = acquire();
    if (start != nullptr) batch.add(in_batch_);
    return start;
  }
  /// The caller must wake the peer afterwards.
  void end_batch() {
    if (holds_ == 0) grant_.hazard.store(0, std::memory_order_release);
  }

  [[nodiscard]] bool damaged() const { return mapping_.damaged(); }
  [[nodiscard]] std::string_view why_missing() const { return os::why_missing(mapping_.data()); }

 private:
  [[nodiscard]] bool hazard_is_set() const { return holds_ != 0 || in_batch_.linked(); }
  std::byte* acquire();
  void clear_hazard();

  const Channel& channel_;
  Grant& grant_;
  std::uint32_t id_;
  std::size_t holds_ = 0;
  os::IntrusiveList<ShmImport>::Entry in_batch_{this};
  os::Mapping mapping_;
};

}  // namespace farblock::fabric::shm
