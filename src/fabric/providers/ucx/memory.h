// Our regions as UCX has mapped them, and the rkeys of peers' regions.
#pragma once

#include <ucp/api/ucp.h>

#include <atomic>
#include <memory>
#include <vector>

#include "fabric/provider.h"
#include "fabric/providers/ucx/ucp/memlock_reservation.h"

namespace farblock::fabric::ucx {

/// UCX cannot revoke an rkey: its cache keeps unmapped memory registered. So a region is out of
/// reach only when every peer has dropped its rkey or lost its endpoint.
class UcxRegistration final : public Registration {
 public:
  static Result<std::unique_ptr<Registration>> create(const Context& context,
                                                      std::span<std::byte> memory, Access access);
  UcxRegistration(ucp_context_h context, std::span<std::byte> memory)
      : context_(context), memory_(memory) {}
  ~UcxRegistration() override;

  bool revoke() override { return exports_.load(std::memory_order_acquire) == 0; }

  /// Only an import with the same `label` accepts the rkey. Returns null for local memory.
  std::unique_ptr<Export> export_under(std::uint64_t label);
  [[nodiscard]] ucp_mem_h handle() const { return handle_; }

 private:
  ucs_status_t map(Access access);
  ucs_status_t pack_rkey();

  ucp_context_h context_;
  std::span<std::byte> memory_;
  ucp_mem_h handle_ = nullptr;
  MemlockReservation memlock_;
  std::vector<std::byte> packed_rkey_;  // Made beforehand: packing takes the context's lock.
  std::atomic<std::size_t> exports_{0};
};

class UcxImport final : public Import {
 public:
  /// Errors: kProtocol unless `rkey` is whole, and was exported with `label` for this size.
  static Result<std::unique_ptr<Import>> create(ucp_ep_h endpoint, std::uint64_t label, Bytes rkey,
                                                std::uint64_t size_bytes);
  UcxImport(ucp_rkey_h unpacked, std::uint64_t start) : rkey(unpacked), address(start) {}
  ~UcxImport() override { ucp_rkey_destroy(rkey); }

  ucp_rkey_h rkey;
  std::uint64_t address;
};

}  // namespace farblock::fabric::ucx
