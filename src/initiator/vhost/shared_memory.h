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

namespace farblock::initiator::vhost {

/// Thread: any.
class SharedMemory final : public Memory {
 public:
  static Result<std::shared_ptr<SharedMemory>> allocate(std::shared_ptr<Session> session,
                                                        std::size_t size_bytes);
  static Result<std::shared_ptr<SharedMemory>> share(std::shared_ptr<Session> session,
                                                     std::span<std::byte> memory, int fd,
                                                     std::uint64_t fd_offset_bytes);
  ~SharedMemory() override { static_cast<void>(SharedMemory::release()); }

  Result<> release() override;
  [[nodiscard]] std::uint64_t address() const { return address_; }

  /// Puts the buffer out of the server's reach for good, by giving the application private copies
  /// of its pages. Returns false if that is impossible, as it is for the caller's own memory.
  bool detach() const;
  /// If true, requests copy between `bytes` and server_view().
  [[nodiscard]] bool detached() const { return detached_.load(); }
  [[nodiscard]] std::byte* server_view() const { return server_view_.data(); }

 private:
  std::shared_ptr<Session> session_;
  os::Fd fd_;
  os::Mapping mapping_;
  os::Mapping server_view_;
  std::optional<os::ForkHook> fork_hook_;
  std::uint64_t address_ = 0;
  mutable std::atomic<bool> detached_{false};
  mutable std::mutex detaching_;
  mutable bool is_private_ = false;
};

}  // namespace farblock::initiator::vhost
