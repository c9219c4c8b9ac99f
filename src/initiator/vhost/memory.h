// A Buffer of a vhost: disk: memory that the server has mapped too.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>

#include "initiator/backend.h"
#include "initiator/vhost/session.h"
#include "os/memory/mapping.h"
#include "os/process/fork.h"

namespace farblock::initiator {

/// Thread: any.
class VhostMemory final : public Memory {
 public:
  static Result<std::shared_ptr<VhostMemory>> allocate(std::shared_ptr<VhostLink> link,
                                                       std::size_t size_bytes);
  static Result<std::shared_ptr<VhostMemory>> borrow(std::shared_ptr<VhostLink> link,
                                                     std::span<std::byte> memory, int fd,
                                                     std::uint64_t fd_offset_bytes);
  ~VhostMemory() override { unshare(); }

  Result<> release() override {
    unshare();
    return {};
  }
  [[nodiscard]] std::uint64_t address() const { return address_; }

  /// A server's mapping cannot be taken away, so the application's moves to private copies of the
  /// pages, for good. False if that cannot be done, as for the caller's own memory.
  bool detach() const;
  /// If so, requests copy between `bytes` and servers_bytes().
  [[nodiscard]] bool detached() const { return detached_.load(); }
  [[nodiscard]] std::byte* servers_bytes() const { return twin_.data(); }

 private:
  void unshare();

  std::shared_ptr<VhostLink> link_;
  os::Fd fd_;
  os::Mapping mapping_;
  os::Mapping twin_;
  std::optional<os::ForkHook> fork_hook_;
  std::uint64_t address_ = 0;
  mutable std::atomic<bool> detached_{false};
  mutable std::mutex detaching_;
  mutable bool moved_out_ = false;
};

}  // namespace farblock::initiator
