// Regions on shm: the owner's side, which grants and revokes, and the accessor's, which marks.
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

  /// Sends the descriptor, with `id` as its name. Null if there is none, or no room for it.
  std::unique_ptr<Export> grant(const std::shared_ptr<Channel>& channel, std::uint32_t id);
  bool revoke() override;

 private:
  class ShmExport;

  struct Holder {
    std::shared_ptr<Channel> channel;
    std::size_t grant_index = 0;

    bool operator==(const Holder&) const = default;
    /// Whether the peer can no longer touch the memory.
    [[nodiscard]] bool revoke() const;
  };

  void drop(const Holder& holder);

  os::Fd read_only_;
  int fd_ = -1;  // What peers get.
  std::uint64_t fd_offset_bytes_;
  std::mutex mutex_;
  std::vector<Holder> holders_;
};

class ShmImport final : public Import {
 public:
  ShmImport(const Channel& channel, const RegionKey& key, os::Mapping mapping)
      : channel_(channel),
        grant_(channel.peer().grants[key.grant_index]),
        id_(key.id),
        mapping_(std::move(mapping)) {}
  ~ShmImport() override;

  std::byte* hold() override;
  bool release() override;

  /// Like hold(), until `batch` is drained with end_batch(). So many accesses share one fence.
  std::byte* hold_for(os::IntrusiveList<ShmImport>& batch) {
    std::byte* start = enter();
    if (start != nullptr) batch.add(in_batch_);
    return start;
  }
  /// The caller wakes the peer.
  void end_batch() {
    if (holds_ == 0) grant_.mark.store(0, std::memory_order_release);
  }

  [[nodiscard]] bool damaged() const { return mapping_.damaged(); }
  [[nodiscard]] std::string_view why_missing() const { return os::why_missing(mapping_.data()); }

 private:
  [[nodiscard]] bool marked() const { return holds_ != 0 || in_batch_.linked(); }
  std::byte* enter();
  void unmark();

  const Channel& channel_;
  Grant& grant_;
  std::uint32_t id_;
  std::size_t holds_ = 0;
  os::IntrusiveList<ShmImport>::Entry in_batch_{this};
  os::Mapping mapping_;
};

}  // namespace farblock::fabric::shm
