#include "fabric/providers/ucx/memory.h"

#include "fabric/providers/counted_export.h"
#include "fabric/providers/ucx/setup/checked_blob.h"
#include "fabric/providers/ucx/ucp/runtime.h"
#include "os/error.h"
#include "os/text/units.h"

namespace farblock::fabric::ucx {
namespace {

// Binds an rkey to its region's size too, which the core checks every access against.
std::uint64_t rkey_label(std::uint64_t label, std::uint64_t size_bytes) {
  return label ^ size_bytes;
}

}  // namespace

Result<std::unique_ptr<Registration>> UcxRegistration::create(const Context& context,
                                                              std::span<std::byte> memory,
                                                              Access access) {
  auto region = std::make_unique<UcxRegistration>(context.get(), memory);
  const LogCapture capture;
  ucs_status_t status = region->map(access);
  if (status != UCS_OK && capture.system_error == EFAULT) {
    // The kernel will not pin it for writing: it is read-only, or a file's. The core copies it.
    region->usable_locally = false;
    return std::unique_ptr<Registration>(std::move(region));
  }
  if (status == UCS_OK && access != Access::kLocal) status = region->pack_rkey();
  if (status != UCS_OK) {
    return fail(capture.explain(status), "cannot register {}", format_size(memory.size()));
  }
  // It fits, but it may have taken the room of the workers' buffers.
  Result<MemlockReservation> memlock = MemlockReservation::take(context, memory.size());
  if (!memlock) return fail(memlock.error(), "cannot register {}", format_size(memory.size()));
  region->memlock_ = std::move(*memlock);
  region->bypasses_page_tables = true;
  return std::unique_ptr<Registration>(std::move(region));
}

UcxRegistration::~UcxRegistration() {
  if (handle_ != nullptr) ucp_mem_unmap(context_, handle_);
}

ucs_status_t UcxRegistration::map(Access access) {
  ucp_mem_map_params_t params{};
  params.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_PROT | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
  params.address = memory_.data();
  params.length = memory_.size();
  params.memory_type = UCS_MEMORY_TYPE_HOST;
  params.prot = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_LOCAL_WRITE;
  if (allows(access, Access::kRead)) params.prot |= UCP_MEM_MAP_PROT_REMOTE_READ;
  if (allows(access, Access::kWrite)) params.prot |= UCP_MEM_MAP_PROT_REMOTE_WRITE;
  ucp_mem_h handle = nullptr;
  const ucs_status_t status = ucp_mem_map(context_, &params, &handle);
  if (status == UCS_OK) handle_ = handle;
  return status;
}

ucs_status_t UcxRegistration::pack_rkey() {
  void* packed = nullptr;
  std::size_t size_bytes = 0;
  const ucs_status_t status = ucp_rkey_pack(context_, handle_, &packed, &size_bytes);
  if (status != UCS_OK) return status;
  const auto* const bytes = static_cast<const std::byte*>(packed);
  packed_rkey_.assign(bytes, bytes + size_bytes);
  ucp_rkey_buffer_release(packed);
  return UCS_OK;
}

std::unique_ptr<Export> UcxRegistration::export_under(std::uint64_t label) {
  if (packed_rkey_.empty()) return nullptr;
  auto made = std::make_unique<CountedExport>(exports_);
  made->rkey = pack_blob(rkey_label(label, memory_.size()),
                         {reinterpret_cast<std::uintptr_t>(memory_.data()), packed_rkey_});
  if (made->rkey.size() > kMaxRkeyBytes) return nullptr;
  return made;
}

Result<std::unique_ptr<Import>> UcxImport::create(ucp_ep_h endpoint, std::uint64_t label,
                                                  Bytes rkey, std::uint64_t size_bytes) {
  const std::optional<CheckedBlob> blob = unpack_blob(rkey_label(label, size_bytes), rkey);
  if (!blob) {
    return fail(Errc::kProtocol,
                "the peer's UCX key is cut short, damaged, or not made for this connection");
  }
  const LogCapture capture;
  ucp_rkey_h unpacked = nullptr;
  const ucs_status_t status = ucp_ep_rkey_unpack(endpoint, blob->content.data(), &unpacked);
  if (status != UCS_OK) return fail(capture.explain(status), "cannot use the peer's key");
  return std::unique_ptr<Import>(std::make_unique<UcxImport>(unpacked, blob->number));
}

}  // namespace farblock::fabric::ucx
