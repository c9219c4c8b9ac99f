// Maps memory, and packs and unpacks its keys.
#include "fabric/providers/ucx/memory.h"

#include "fabric/providers/ucx/checked_blob.h"
#include "fabric/providers/ucx/runtime.h"
#include "os/error.h"
#include "os/text/units.h"

namespace farblock::fabric::ucx {
namespace {

// Binds a key to its region's size too, which the core checks every access against.
std::uint64_t key_label(std::uint64_t label, std::uint64_t size_bytes) {
  return label ^ size_bytes;
}

}  // namespace

class UcxRegistration::CountedExport final : public Export {
 public:
  explicit CountedExport(std::atomic<std::size_t>& count) : count_(count) { ++count_; }
  ~CountedExport() override { --count_; }

 private:
  std::atomic<std::size_t>& count_;
};

Result<std::unique_ptr<Registration>> UcxRegistration::create(const Context& context,
                                                              std::span<std::byte> memory,
                                                              Access access) {
  auto region = std::make_unique<UcxRegistration>(context.get(), memory);
  const Complaint complaint;
  ucs_status_t status = region->map(access);
  if (status != UCS_OK && complaint.system_error == EFAULT) {
    // The kernel will not pin it for writing: it is read-only, or a file's. The core copies it.
    region->usable_locally = false;
    return std::unique_ptr<Registration>(std::move(region));
  }
  if (status == UCS_OK && access != Access::kLocal) status = region->pack_key();
  if (status != UCS_OK) {
    return fail(complaint.explain(status), "cannot register {}", format_size(memory.size()));
  }
  // It fits, but it may have taken the room of the workers' buffers.
  Result<PinClaim> pins = PinClaim::take(context, memory.size());
  if (!pins) return fail(pins.error(), "cannot register {}", format_size(memory.size()));
  region->pins_ = std::move(*pins);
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

ucs_status_t UcxRegistration::pack_key() {
  void* packed = nullptr;
  std::size_t size_bytes = 0;
  const ucs_status_t status = ucp_rkey_pack(context_, handle_, &packed, &size_bytes);
  if (status != UCS_OK) return status;
  const auto* const bytes = static_cast<const std::byte*>(packed);
  packed_key_.assign(bytes, bytes + size_bytes);
  ucp_rkey_buffer_release(packed);
  return UCS_OK;
}

std::unique_ptr<Export> UcxRegistration::export_under(std::uint64_t label) {
  if (packed_key_.empty()) return nullptr;
  auto made = std::make_unique<CountedExport>(exports_);
  made->rkey = seal(key_label(label, memory_.size()),
                    {reinterpret_cast<std::uintptr_t>(memory_.data()), packed_key_});
  if (made->rkey.size() > kMaxRkeyBytes) return nullptr;
  return made;
}

Result<std::unique_ptr<Import>> UcxImport::create(ucp_ep_h endpoint, std::uint64_t label, Bytes key,
                                                  std::uint64_t size_bytes) {
  const std::optional<Sealed> sealed = unseal(key_label(label, size_bytes), key);
  if (!sealed) {
    return fail(Errc::kProtocol,
                "the peer's UCX key is cut short, damaged, or not made for this connection");
  }
  const Complaint complaint;
  ucp_rkey_h unpacked = nullptr;
  const ucs_status_t status = ucp_ep_rkey_unpack(endpoint, sealed->content.data(), &unpacked);
  if (status != UCS_OK) return fail(complaint.explain(status), "cannot use the peer's key");
  return std::unique_ptr<Import>(std::make_unique<UcxImport>(unpacked, sealed->number));
}

}  // namespace farblock::fabric::ucx
