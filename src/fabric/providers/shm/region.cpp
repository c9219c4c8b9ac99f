// Both halves of the handshake that lets an owner take a mapped region back.
#include "fabric/providers/shm/region.h"

#include <fcntl.h>

#include "os/error.h"

namespace farblock::fabric::shm {

class ShmRegistration::ShmExport final : public Export {
 public:
  ShmExport(ShmRegistration& region, Holder holder) : region_(region), holder_(std::move(holder)) {}
  ~ShmExport() override { region_.drop(holder_); }

 private:
  ShmRegistration& region_;
  Holder holder_;
};

ShmRegistration::ShmRegistration(const RegionOptions& options)
    : fd_offset_bytes_(options.fd_offset_bytes) {
  if (allows(options.access, Access::kWrite)) {
    fd_ = options.fd;
  } else if (options.access == Access::kRead && options.fd >= 0) {
    // A duplicate would share the right to write. Without /proc, peers read through frames.
    read_only_.reset(
        ::open(fmt::format("/proc/self/fd/{}", options.fd).c_str(), O_RDONLY | O_CLOEXEC));
    fd_ = read_only_.get();
  }
}

std::unique_ptr<Export> ShmRegistration::grant(const std::shared_ptr<Channel>& channel,
                                               std::uint32_t id) {
  std::uint32_t index = 0;
  while (index < kMaxGrants && channel->grants_in_use[index]) ++index;
  if (fd_ < 0 || index == kMaxGrants || !channel->send({Note::kRegion, id}, fd_)) return nullptr;
  channel->grants_in_use[index] = true;
  channel->own().grants[index].id.store(id, std::memory_order_relaxed);
  const Holder holder{channel, index};
  auto exported = std::make_unique<ShmExport>(*this, holder);
  const RegionKey key{id, index, fd_offset_bytes_};
  const Bytes bytes = bytes_of(key);
  exported->rkey.assign(bytes.begin(), bytes.end());
  const std::lock_guard lock(mutex_);
  holders_.push_back(holder);
  return exported;
}

bool ShmRegistration::Holder::revoke() const {
  Grant& grant = channel->own().grants[grant_index];
  grant.id.store(0, std::memory_order_relaxed);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  return grant.mark.load(std::memory_order_acquire) == 0 || channel->peer_hung_up();
}

bool ShmRegistration::revoke() {
  const std::lock_guard lock(mutex_);
  std::erase_if(holders_, [](const Holder& holder) { return holder.revoke(); });
  return holders_.empty();
}

void ShmRegistration::drop(const Holder& holder) {
  const std::lock_guard lock(mutex_);
  // A worker that is destroyed cannot wait for a stopped peer, so revoke() goes on waiting.
  if (!holder.revoke()) return;
  std::erase(holders_, holder);
  holder.channel->grants_in_use[holder.grant_index] = false;
}

ShmImport::~ShmImport() {
  if (marked()) unmark();
}

std::byte* ShmImport::enter() {
  if (!marked()) {
    grant_.mark.store(1, std::memory_order_relaxed);
    std::atomic_thread_fence(std::memory_order_seq_cst);
  }
  if (grant_.id.load(std::memory_order_acquire) == id_ && !channel_.peer_closed() && !damaged()) {
    return mapping_.data();
  }
  if (!marked()) unmark();
  return nullptr;
}

void ShmImport::unmark() {
  grant_.mark.store(0, std::memory_order_release);
  channel_.wake_peer(kWakeForMarks);
}

std::byte* ShmImport::hold() {
  std::byte* start = enter();
  if (start != nullptr) ++holds_;
  return start;
}

bool ShmImport::release() {
  --holds_;
  if (!marked()) unmark();
  return !damaged();
}

}  // namespace farblock::fabric::shm
