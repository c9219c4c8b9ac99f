#include "target/nvmf/admin/identify.h"

#include <bit>

#include "os/text/units.h"
#include "target/nvmf/admin/data.h"
#include "target/nvmf/admin/features.h"
#include "target/nvmf/admin/notices.h"

namespace farblock::target::nvmf {
namespace {

// Advice to hosts, so that no command outlasts their timeouts. Longer ones work too.
constexpr std::uint64_t kAdvisedDeallocateBytes = kGiB;
// The most that the command can express with 512-byte blocks. Linux does not check this.
constexpr std::uint64_t kAdvisedWriteZeroesBytes = 32 * kMiB;

// Identify gives sizes as powers of two, in pages of 4 KiB.
constexpr std::uint8_t page_order(std::uint64_t size_bytes) {
  return std::countr_zero(size_bytes / (4 * kKiB));
}
static_assert(std::has_single_bit(nvme::kMaxTransferBytes));

void describe_io_controller(nvme_id_ctrl& data, const ControllerInfo& info) {
  set_text(data.sn, nvme::serial_of(info.identity));
  data.cntrltype = NVME_CTRL_CNTRLTYPE_IO;
  data.cmic =
      NVME_CTRL_CMIC_MULTI_PORT | NVME_CTRL_CMIC_MULTI_CTRL | NVME_CTRL_CMIC_MULTI_ANA_REPORTING;
  data.ctratt = htole32(NVME_CTRL_CTRATT_128_ID);
  data.acl = 3;
  data.frmw = NVME_CTRL_FRMW_1ST_RO | 1 << 1;  // One slot.
  data.lpa |= NVME_CTRL_LPA_SMART_PER_NS | NVME_CTRL_LPA_CMD_EFFECTS;
  data.anatt = 10;
  data.anacap = NVME_CTRL_ANACAP_OPT | NVME_CTRL_ANACAP_NON_OPT | NVME_CTRL_ANACAP_GRPID_NO_CHG;
  data.anagrpmax = htole32(kAnaGroupId);
  data.nanagrpid = htole32(1);
  data.sqes = 0x11 * std::countr_zero(sizeof(nvme::Command));
  data.cqes = 0x11 * std::countr_zero(sizeof(nvme::Completion));
  data.nn = htole32(nvme::kNamespaceId);
  data.mnan = htole32(1);
  data.oncs =
      htole16(NVME_CTRL_ONCS_DSM | NVME_CTRL_ONCS_WRITE_ZEROES | NVME_CTRL_ONCS_SAVE_FEATURES);
  data.vwc = NVME_CTRL_VWC_PRESENT | NVME_CTRL_VWC_FLUSH;
  // In units of 16 bytes.
  data.ioccsz = htole32((sizeof(nvme::Command) + nvme::kMaxInCapsuleBytes) / 16);
  data.iorcsz = htole32(sizeof(nvme::Completion) / 16);
}

nvme_id_ctrl controller_data(const ControllerInfo& info) {
  constexpr std::uint32_t kUnalignedSgls = 1;
  nvme_id_ctrl data{};
  set_text(data.sn, "");
  set_text(data.mn, "farblock");
  set_text(data.fr, version());
  set_text(data.subnqn, info.subsystem_nqn, '\0');
  data.mdts = page_order(nvme::kMaxTransferBytes);
  data.cntlid = htole16(info.id);
  data.ver = htole32(kSpecificationVersion);
  data.oaes = htole32(Notices::supported(info.is_discovery()));
  data.cntrltype = NVME_CTRL_CNTRLTYPE_DISCOVERY;
  data.aerl = Notices::kMaxRequests - 1;
  data.lpa = NVME_CTRL_LPA_EXTENDED;
  data.kas = htole16(Features::kKeepAliveStepMs / 100);
  data.maxcmd = htole16(nvme::kMaxQueueEntries);
  data.sgls = htole32(
      kUnalignedSgls | NVME_CTRL_SGLS_OFFSET |
      (info.transport == TransportType::kRdma ? NVME_CTRL_SGLS_KEYED : NVME_CTRL_SGLS_TPORT));
  data.msdbd = 1;
  if (!info.is_discovery()) describe_io_controller(data, info);
  return data;
}

nvme_id_ctrl_nvm command_set_limits(const ControllerInfo& info) {
  const std::uint32_t blocks = kAdvisedDeallocateBytes / info.block_size_bytes;
  nvme_id_ctrl_nvm data{};
  data.wzsl = page_order(kAdvisedWriteZeroesBytes);
  data.dmrl = UINT8_MAX;
  data.dmrsl = htole32(blocks);
  data.dmsl = htole64(blocks);
  return data;
}

nvme_id_ns namespace_data(const ControllerInfo& info, const NamespaceState& state) {
  nvme_id_ns data{};
  data.nsze = data.ncap = data.nuse = htole64(state.size_bytes / info.block_size_bytes);
  data.nmic = NVME_NS_NMIC_SHARED;
  // It does not say what a deallocated block reads as, because a discard is only a hint.
  data.dlfeat = NVME_NS_DLFEAT_WRITE_ZEROES;
  std::ranges::copy(data_of(Le64(state.size_bytes)),
                    std::as_writable_bytes(std::span(data.nvmcap)).begin());
  data.anagrpid = htole32(kAnaGroupId);
  data.nsattr = state.write_protected ? NVME_NS_NSATTR_WRITE_PROTECTED : 0;
  std::ranges::copy(nvme::uuid_of(info.identity), data.nguid);
  data.lbaf[0].ds = std::countr_zero(info.block_size_bytes);
  return data;
}

nvme_id_independent_id_ns independent_namespace_data(const NamespaceState& state) {
  nvme_id_independent_id_ns data{};
  data.nmic = NVME_NS_NMIC_SHARED;
  data.anagrpid = htole32(kAnaGroupId);
  data.nsattr = state.write_protected ? NVME_NS_NSATTR_WRITE_PROTECTED : 0;
  data.nstat = 1;  // Ready.
  return data;
}

std::vector<std::byte> namespace_identifiers(const ControllerInfo& info) {
  // Each has a type, a length and two reserved bytes before it.
  const auto header = [](std::uint32_t type, std::uint32_t size) { return Le32(type | size << 8); };
  const nvme::Uuid uuid = nvme::uuid_of(info.identity);
  return data_of(header(NVME_NIDT_NGUID, sizeof(uuid)), uuid, header(NVME_NIDT_UUID, sizeof(uuid)),
                 uuid, header(NVME_NIDT_CSI, 1), std::uint8_t{NVME_CSI_NVM});
}

constexpr std::uint8_t structure_of(const nvme::Command& command) { return command.cdw10 & 0xff; }

}  // namespace

nvme::Reply answer_identify(const nvme::Command& command, const ControllerInfo& info,
                            const NamespaceState& state) {
  const auto answer = [&](std::vector<std::byte> data) {
    data.resize(NVME_IDENTIFY_DATA_SIZE);
    return reply_with_data(command, std::move(data));
  };
  const auto of_namespace = [&](std::vector<std::byte> data) {
    if (!state.active) data.clear();
    return command.nsid == nvme::kNamespaceId ? answer(std::move(data))
                                              : refusal(NVME_SC_INVALID_NS);
  };
  const auto active_namespaces = [&] {
    if (command.nsid >= NVME_NSID_ALL - 1) return refusal(NVME_SC_INVALID_NS);
    const bool is_listed = state.active && command.nsid < nvme::kNamespaceId;
    return answer(data_of(Le32(is_listed ? nvme::kNamespaceId : 0)));
  };
  const bool is_nvm = command.cdw11 >> 24 == NVME_CSI_NVM;

  if (structure_of(command) == NVME_IDENTIFY_CNS_CTRL)
    return answer(data_of(controller_data(info)));
  if (info.is_discovery()) return refusal(NVME_SC_INVALID_FIELD);
  switch (structure_of(command)) {
    case NVME_IDENTIFY_CNS_NS: return of_namespace(data_of(namespace_data(info, state)));
    case NVME_IDENTIFY_CNS_NS_ACTIVE_LIST: return active_namespaces();
    case NVME_IDENTIFY_CNS_NS_DESC_LIST: return of_namespace(namespace_identifiers(info));
    case NVME_IDENTIFY_CNS_CSI_INDEPENDENT_ID_NS:
      return of_namespace(data_of(independent_namespace_data(state)));
    case NVME_IDENTIFY_CNS_CSI_NS:
      // It describes only protection information, of which there is none.
      if (is_nvm) return of_namespace({});
      break;
    case NVME_IDENTIFY_CNS_CSI_CTRL:
      if (is_nvm) return answer(data_of(command_set_limits(info)));
      break;
    case NVME_IDENTIFY_CNS_CSI_NS_ACTIVE_LIST:
      if (is_nvm) return active_namespaces();
      break;
    default: break;
  }
  return refusal(NVME_SC_INVALID_FIELD);
}

bool identifies_namespace(const nvme::Command& command) {
  return structure_of(command) == NVME_IDENTIFY_CNS_NS ||
         structure_of(command) == NVME_IDENTIFY_CNS_NS_DESC_LIST;
}

}  // namespace farblock::target::nvmf
