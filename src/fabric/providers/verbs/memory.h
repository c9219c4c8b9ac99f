// Registered memory: the caller's regions, and our own message buffers.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "fabric/provider.h"
#include "fabric/providers/verbs/device.h"
#include "fabric/providers/verbs/handles.h"
#include "os/memory/mapping.h"

namespace farblock::fabric::verbs {

/// One device, as one domain uses it. Keys are good only within its protection domain.
struct Adapter {
  static Result<Adapter> open(Device& device, std::size_t index);

  Device* device = nullptr;
  Owned<ibv_pd> protection;
  std::size_t index = 0;  ///< Among its domain's adapters.
  /// A protection domain with no region in it, for peers that have yet to prove their key. Null if
  /// the device obeys a queue pair's access flags, which then keep such peers out.
  std::unique_ptr<Adapter> isolated;
};

/// "cannot `action` with DEVICE: CAUSE", for a call that pins about `size_bytes` and failed with
/// the errno value `number`. If the locked-memory limit is the cause, it says so, and the remedy.
Error pinning_error(std::string_view action, const Device& device, std::size_t size_bytes,
                    int number);

/// Memory of our own that one adapter can use.
class PinnedBuffer {
 public:
  PinnedBuffer() = default;
  /// `access`: ibv_access_flags.
  static Result<PinnedBuffer> create(const Adapter& adapter, std::size_t size_bytes, int access);

  [[nodiscard]] std::byte* data() const { return memory_.data(); }
  [[nodiscard]] ibv_sge range(std::size_t offset_bytes, std::uint32_t size_bytes) const {
    return {reinterpret_cast<std::uintptr_t>(data() + offset_bytes), size_bytes, region_->lkey};
  }

 private:
  os::Mapping memory_;
  Owned<ibv_mr> region_;
};

/// A region, registered once with each adapter of its domain. If the kernel will not pin it, with
/// none: it is then not usable_locally, and the core moves its bytes in frames.
class VerbsRegistration final : public Registration {
 public:
  struct Keys {
    std::uint32_t local = 0;
    std::uint32_t remote = 0;
  };

  static Result<std::unique_ptr<Registration>> create(std::span<const Adapter> adapters,
                                                      std::span<std::byte> memory,
                                                      const RegionOptions& options,
                                                      bool relaxed_ordering);
  VerbsRegistration(std::span<std::byte> memory, Access access);
  ~VerbsRegistration() override;

  static const VerbsRegistration& of(const Slice& slice) {
    return static_cast<const VerbsRegistration&>(*registration_of(slice));
  }

  bool revoke() override;
  /// Null unless it is usable_locally.
  std::unique_ptr<Export> export_on(const Adapter& adapter);

  [[nodiscard]] Keys keys(const Adapter& adapter) const { return keys_[adapter.index]; }
  [[nodiscard]] Access access() const { return access_; }

 private:
  struct Pins;

  std::span<std::byte> memory_;
  Access access_;
  bool on_demand_ = false;
  std::vector<Keys> keys_;
  std::shared_ptr<Pins> pins_;
  std::atomic<std::size_t> iwarp_exports_{0};
};

}  // namespace farblock::fabric::verbs
