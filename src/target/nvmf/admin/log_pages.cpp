#include "target/nvmf/admin/log_pages.h"

#include "protocol/nvme/connect.h"
#include "target/nvmf/admin/data.h"
#include "target/nvmf/admin/features.h"

namespace farblock::target::nvmf {
namespace {

static_assert(sizeof(nvmf_discovery_log) == kDiscoveryRecordBytes &&
              sizeof(nvmf_disc_log_entry) == kDiscoveryRecordBytes);

// A page with one entry for each of the 256 identifiers of something.
template <typename Entry>
std::vector<std::byte> table_log(Entry entry) {
  std::array<Le32, 256> table{};
  for (std::size_t id = 0; id < table.size(); ++id) table[id] = entry(id);
  return data_of(table);
}

// These counters have 128 bits.
void set_counter(std::span<std::uint8_t, 16> field, std::uint64_t value) {
  for (std::size_t i = 0; i < sizeof(value); ++i) field[i] = value >> 8 * i & 0xff;
}

nvmf_disc_log_entry discovery_record(const DiscoveryEntry& entry) {
  using Tls = DiscoveryEntry::Tls;
  nvmf_disc_log_entry record{};
  const bool is_discovery = entry.subsystem_nqn == nvme::kDiscoveryNqn;
  const bool is_ipv6 = entry.host.find(':') != std::string::npos;
  record.adrfam = is_ipv6 ? NVMF_ADDR_FAMILY_IP6 : NVMF_ADDR_FAMILY_IP4;
  record.subtype = is_discovery ? NVME_NQN_CURR : NVME_NQN_NVME;
  record.treq = NVMF_TREQ_DISABLE_SQFLOW;
  record.portid = htole16(entry.port_id);
  record.cntlid = htole16(nvme::ConnectData::kAnyController);
  record.asqsz = htole16(nvme::kMaxQueueEntries);
  // Every port shows the same subsystems, so a host need not ask the others.
  if (is_discovery) record.eflags = htole16(NVMF_DISC_EFLAGS_DUPRETINFO | NVMF_DISC_EFLAGS_EPCSD);
  set_text(record.trsvcid, std::to_string(entry.port));
  set_text(record.subnqn, entry.subsystem_nqn, '\0');
  set_text(record.traddr, entry.host);
  if (entry.transport == TransportType::kRdma) {
    record.trtype = NVMF_TRTYPE_RDMA;
    record.tsas.rdma.qptype = NVMF_RDMA_QPTYPE_CONNECTED;
    record.tsas.rdma.prtype = NVMF_RDMA_PRTYPE_NOT_SPECIFIED;
    record.tsas.rdma.cms = NVMF_RDMA_CMS_RDMA_CM;
    return record;
  }
  record.trtype = NVMF_TRTYPE_TCP;
  if (entry.tls != Tls::kNone) {
    record.treq |= NVMF_TREQ_REQUIRED;
    record.tsas.tcp.sectype = NVMF_TCP_SECTYPE_TLS13;
  }
  return record;
}

}  // namespace

bool has_log_page(const ControllerInfo& info, std::uint8_t log_id) {
  switch (log_id) {
    case NVME_LOG_LID_SUPPORTED_LOG_PAGES:
    case NVME_LOG_LID_FID_SUPPORTED_EFFECTS:
    case NVME_LOG_LID_MI_CMD_SUPPORTED_EFFECTS: return true;
    case NVME_LOG_LID_ERROR:
    case NVME_LOG_LID_SMART:
    case NVME_LOG_LID_FW_SLOT:
    case NVME_LOG_LID_CHANGED_NS:
    case NVME_LOG_LID_CMD_EFFECTS:
    case NVME_LOG_LID_ANA: return !info.is_discovery();
    case NVME_LOG_LID_DISCOVER: return info.is_discovery();
    default: return false;
  }
}

std::vector<std::byte> supported_pages_log(const ControllerInfo& info) {
  return table_log([&](std::uint8_t id) { return has_log_page(info, id) ? 1U : 0U; });
}

std::vector<std::byte> command_effects_log() {
  nvme_cmd_effects_log page{};
  for (const int opcode :
       {nvme_admin_get_log_page, nvme_admin_identify, nvme_admin_abort_cmd, nvme_admin_set_features,
        nvme_admin_get_features, nvme_admin_async_event, nvme_admin_keep_alive}) {
    page.acs[opcode] = htole32(NVME_CMD_EFFECTS_CSUPP);
  }
  for (const int opcode : {nvme_cmd_flush, nvme_cmd_read}) {
    page.iocs[opcode] = htole32(NVME_CMD_EFFECTS_CSUPP);
  }
  for (const int opcode : {nvme_cmd_write, nvme_cmd_write_zeroes, nvme_cmd_dsm}) {
    page.iocs[opcode] = htole32(NVME_CMD_EFFECTS_CSUPP | NVME_CMD_EFFECTS_LBCC);
  }
  return data_of(page);
}

std::vector<std::byte> feature_effects_log(const ControllerInfo& info) {
  return table_log([&](std::uint8_t id) { return Features::effects(info, id); });
}

std::vector<std::byte> health_log(const block::IoCounts& counts) {
  constexpr std::uint64_t kDataUnitBytes = 512'000;
  constexpr std::size_t kRead = index_of(block::Op::kRead);
  constexpr std::size_t kWrite = index_of(block::Op::kWrite);
  const auto units = [](std::uint64_t size_bytes) {
    return round_up(size_bytes, kDataUnitBytes) / kDataUnitBytes;
  };
  nvme_smart_log page{};
  page.avail_spare = 100;  // Monitors take 0% for a worn-out drive.
  set_counter(page.data_units_read, units(counts.bytes[kRead]));
  set_counter(page.data_units_written, units(counts.bytes[kWrite]));
  set_counter(page.host_reads, counts.operations[kRead]);
  set_counter(page.host_writes, counts.operations[kWrite]);
  set_counter(page.media_errors, counts.errors[static_cast<std::size_t>(Errc::kIo)]);
  return data_of(page);
}

std::vector<std::byte> firmware_log() {
  nvme_firmware_slot page{};
  page.afi = 1;
  set_text(page.frs[0], version());
  return data_of(page);
}

std::vector<std::byte> changed_namespaces_log(bool changed) {
  nvme_ns_list page{};
  if (changed) page.ns[0] = htole32(nvme::kNamespaceId);
  return data_of(page);
}

std::vector<std::byte> ana_log(bool optimized, std::uint64_t change_count, bool groups_only) {
  // libnvme's types for these end in arrays of no size, so they cannot be put together.
  struct Page {
    Le64 change_count;
    Le64 groups;
    Le32 group_id;
    Le32 namespaces;
    Le64 group_change_count;
    std::array<std::uint8_t, 16> state;
  };
  const std::uint8_t state = optimized ? NVME_ANA_STATE_OPTIMIZED : NVME_ANA_STATE_NONOPTIMIZED;
  const Page page{change_count, 1, kAnaGroupId, groups_only ? 0U : 1U, change_count, {state}};
  return groups_only ? data_of(page) : data_of(page, Le32(nvme::kNamespaceId));
}

std::vector<std::byte> discovery_log(std::span<const DiscoveryEntry> entries,
                                     std::uint64_t generation, std::size_t offset_bytes,
                                     std::size_t size_bytes, const PoolDiscovery& pool) {
  const std::size_t count = entries.size() + pool.size();
  const auto entry_at = [&](std::size_t index) {
    return index < entries.size() ? entries[index] : pool.at(index - entries.size());
  };
  std::vector<std::byte> data;
  for (std::size_t index = offset_bytes / kDiscoveryRecordBytes;
       index <= count && data.size() < size_bytes; ++index) {
    std::vector<std::byte> record = index == 0 ? data_of(Le64(generation), Le64(count))
                                               : data_of(discovery_record(entry_at(index - 1)));
    record.resize(kDiscoveryRecordBytes);
    const std::size_t skipped = data.empty() ? offset_bytes % kDiscoveryRecordBytes : 0;
    data.insert(data.end(), record.begin() + skipped, record.end());
  }
  data.resize(size_bytes);
  return data;
}

}  // namespace farblock::target::nvmf
