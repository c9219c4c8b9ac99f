// Both halves of the handshake that lets an owner take a mapped region back.
#include "fabric/providers/shm/region.h"

#include <fcntl.h>

#include "os/file.h"

namespace farblock::fabric::shm {

class ShmRegistration::ShmExport final : public Export {
 public:
  ShmExport(ShmRegistration& region, GrantRef granted)
      : region_(region), granted_(std::move(granted)) {}
  ~ShmExport() override { region_.drop(granted_); }

 private:
  ShmRegistration& region_;
  GrantRef granted_;
};

ShmRegistration::ShmRegistration(const RegionOptions& options)
    : fd_offset_bytes_(options.fd_offset_bytes) {
  if (allows(options.access, Access::kWrite)) {
    fd_ = options.fd;
  } else if (options.access == Access::kRead && options.fd >= 0) {
    // A duplicate would share the right to write. Without /proc, peers read through frames.
    read_only_.reset(::open(os::path_of_descriptor(options.fd).c_str(), O_RDONLY | O_CLOEXEC));
    fd_ = read_only_.get();
  }
}

std::unique_ptr<Export> ShmRegistration::grant(const std::shared_ptr<Channel>& channel,
                                               std::uint32_t id) {
  std::uint32_t index = 0;
  while (index < kMaxGrants && channel->grants_in_use[index]) ++index;
  if (fd_ < 0 || index == kMaxGrants || !channel->send({ControlMessage::kRegion, id}, fd_)) {
    return nullptr;
  }
  channel->grants_in_use[index] = true;
  channel->own().grants[index].id.store(id, std::memory_order_relaxed);
  const GrantRef granted{channel, index};
  auto exported = std::make_unique<ShmExport>(*this, granted);
  const PackedRkey rkey{id, index, fd_offset_bytes_};
  exported->rkey.assign(bytes_of(rkey).begin(), bytes_of(rkey).end());
  const std::lock_guard lock(mutex_);
  grants_.push_back(granted);
  return exported;
}

bool ShmRegistration::GrantRef::revoke() const {
  Grant& grant = channel->own().grants[grant_index];
  grant.id.store(0, std::memory_order_relaxed);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  return grant.hazard.load(std::memory_order_acquire) == 0 || channel->peer_hung_up();
}

bool ShmRegistration::revoke() {
  const std::lock_guard lock(mutex_);
  std::erase_if(grants_, [](const GrantRef& granted) { return granted.revoke(); });
  return grants_.empty();
}

void ShmRegistration::drop(const GrantRef& granted) {
  const std::lock_guard lock(mutex_);
  // A worker that is being destroyed cannot wait for a stopped peer, so revoke() keeps waiting.
  if (!granted.revoke()) return;
  std::erase(grants_, granted);
  granted.channel->grants_in_use[granted.grant_index] = false;
}

ShmImport::~ShmImport() {
  if (hazard_is_set()) clear_hazard();
}

std::byte* ShmImport::acquire() {
  if (!hazard_is_set()) {
    grant_.hazard.store(1, std::memory_order_relaxed);
    std::atomic_thread_fence(std::memory_order_seq_cst);
  }
  if (grant_.id.load(std::memory_order_acquire) == id_ && !channel_.peer_closed() && !damaged()) {
    return mapping_.data();
  }
  if (!hazard_is_set()) clear_hazard();
  return nullptr;
}

void ShmImport::clear_hazard() {
  grant_.hazard.store(0, std::memory_order_release);
  channel_.wake_peer(kWakeForHazards);
}

std::byte* ShmImport::hold() {
  std::byte* start = acquire();
  if (start != nullptr) ++holds_;
  return start;
}

bool ShmImport::release() {
  --holds_;
  if (!hazard_is_set()) clear_hazard();
  return !damaged();
}

}  // namespace farblock::fabric::shm
