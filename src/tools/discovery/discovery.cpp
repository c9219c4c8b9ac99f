#include "tools/discovery/discovery.h"

#include <algorithm>
#include <charconv>
#include <thread>

#include "net/host.h"
#include "os/error.h"
#include "os/random.h"
#include "protocol/nvme/connect.h"
#include "tools/discovery/admin_queue.h"

namespace farblock::tools {
namespace {

// Every controller can send this much at once.
constexpr std::size_t kLogPartBytes = 4096;
// A faulty target could otherwise keep a listing going for ever.
constexpr std::uint64_t kMaxLogEntries = 1 << 20;
constexpr int kMaxLogReadings = 10;

constexpr std::uint32_t kAdminQueueEntries = 32;
constexpr std::uint64_t kMustAuthenticate = 3 << 17;  // In the result of Connect.
// Values of the property CC. The first also gives the sizes of a command and a completion.
constexpr std::uint32_t kEnabled = 4 << NVME_CC_IOCQES_SHIFT | 6 << NVME_CC_IOSQES_SHIFT | 1;
constexpr std::uint32_t kShutDown = kEnabled | NVME_CC_SHN_NORMAL << NVME_CC_SHN_SHIFT;

struct LogHeader {
  Le64 generation;
  Le64 entries;
};

// The field is padded with spaces or with zeros.
template <std::size_t N>
std::string padded_text(const char (&field)[N]) {
  std::string text(field, std::ranges::find(field, '\0'));
  text.erase(text.find_last_not_of(' ') + 1);
  return text;
}

// Returns nothing for a referral, or for a transport that `nvme connect` names in another way.
std::optional<DiscoveredPath> path_in(const nvmf_disc_log_entry& entry,
                                      const os::IpAddress& reached) {
  const bool is_rdma = entry.trtype == NVMF_TRTYPE_RDMA;
  if (entry.subtype != NVME_NQN_NVME || (!is_rdma && entry.trtype != NVMF_TRTYPE_TCP)) return {};
  const std::string service = padded_text(entry.trsvcid);
  const char* const end = service.data() + service.size();
  std::uint16_t port = 0;
  if (std::from_chars(service.data(), end, port).ptr != end || port == 0) return {};
  const auto ip = os::parse_ip(padded_text(entry.traddr), port);
  if (!ip) return {};
  return DiscoveredPath{padded_text(entry.subnqn), is_rdma,
                        ip->is_wildcard() ? net::with_port(reached, port) : *ip};
}

class DiscoveryController {
 public:
  DiscoveryController(NvmeAdminQueue queue, const os::IpAddress& address)
      : queue_(std::move(queue)), address_(address) {}

  Result<> connect(const std::string& host_nqn) {
    nvmf_connect_data data{.cntlid = nvme::ConnectData::kAnyController};
    std::ranges::copy(nvme::uuid_of(os::random_id()), data.hostid);
    nvme::kDiscoveryNqn.copy(data.subsysnqn, nvme::kMaxNqnBytes);
    host_nqn.copy(data.hostnqn, nvme::kMaxNqnBytes);
    const auto done = queue_.execute({.opcode = nvme::Command::kFabrics,
                                      .nsid = nvme_fabrics_type_connect,
                                      .cdw11 = kAdminQueueEntries - 1},
                                     bytes_of(data));
    FARBLOCK_TRY(done);
    if (done->status() != nvme::Status::kSuccess) {
      return fail(Errc::kAccessDenied,
                  "the target refuses the host {}, with status {:#x}; its log says why",
                  printable(host_nqn), static_cast<unsigned>(done->status()));
    }
    if ((done->result & kMustAuthenticate) == 0) return {};
    return fail(
        Errc::kAccessDenied,
        "the target asks for a key; run `farblock list tcp://HOST --key-file PATH` if it has "
        "such a listener, or `nvme discover` with the secrets from `farblock nvme-secrets`");
  }

  Result<> enable(Duration timeout) {
    FARBLOCK_TRY(configure(kEnabled));
    for (const TimePoint deadline = after(os::now(), timeout); os::now() < deadline;) {
      const auto status = run({.opcode = nvme::Command::kFabrics,
                               .nsid = nvme_fabrics_type_property_get,
                               .cdw11 = NVME_REG_CSTS});
      FARBLOCK_TRY(status);
      if (NVME_CSTS_RDY(*status) != 0) return {};
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    return fail(Errc::kTimedOut, "its discovery controller does not become ready");
  }

  Result<> configure(std::uint32_t value) {
    FARBLOCK_TRY(run({.opcode = nvme::Command::kFabrics,
                      .nsid = nvme_fabrics_type_property_set,
                      .cdw11 = NVME_REG_CC,
                      .cdw12 = value}));
    return {};
  }

  // The log is read in parts, so it counts only if its generation is the same afterwards.
  Result<std::vector<DiscoveredPath>> read_log() {
    for (int reading = 0; reading < kMaxLogReadings; ++reading) {
      const auto before = read_header();
      FARBLOCK_TRY(before);
      auto paths = read_entries(before->entries);
      const auto after = read_header();
      FARBLOCK_TRY(after);
      if (after->generation == before->generation) return paths;
    }
    return fail(Errc::kBusy, "its discovery log keeps changing; try again");
  }

 private:
  Result<std::uint64_t> run(const nvme::Command& command, std::span<std::byte> room = {}) {
    const auto done = queue_.execute(command, {}, room);
    FARBLOCK_TRY(done);
    if (done->status() == nvme::Status::kSuccess) return done->result.get();
    return fail(Errc::kProtocol, "it has failed a command of discovery, with status {:#x}",
                static_cast<unsigned>(done->status()));
  }

  Result<> read_part(std::uint64_t offset_bytes, std::span<std::byte> room) {
    const auto last_dword = static_cast<std::uint32_t>(room.size() / 4 - 1);
    FARBLOCK_TRY(run({.opcode = nvme_admin_get_log_page,
                      .cdw10 = last_dword << 16 | NVME_LOG_LID_DISCOVER,
                      .cdw12 = static_cast<std::uint32_t>(offset_bytes),
                      .cdw13 = static_cast<std::uint32_t>(offset_bytes >> 32)},
                     room));
    return {};
  }

  Result<LogHeader> read_header() {
    std::array<std::byte, sizeof(nvmf_discovery_log)> room{};
    FARBLOCK_TRY(read_part(0, room));
    Bytes bytes = room;
    const LogHeader header = take<LogHeader>(bytes).value_or(LogHeader{});
    if (header.entries <= kMaxLogEntries) return header;
    return fail(Errc::kProtocol, "its discovery log has more than {} entries", kMaxLogEntries);
  }

  Result<std::vector<DiscoveredPath>> read_entries(std::uint64_t count) {
    std::vector<DiscoveredPath> paths;
    const std::uint64_t end = sizeof(nvmf_discovery_log) + count * sizeof(nvmf_disc_log_entry);
    for (std::uint64_t at = sizeof(nvmf_discovery_log); at < end; at += kLogPartBytes) {
      std::vector<std::byte> part(std::min<std::uint64_t>(kLogPartBytes, end - at));
      FARBLOCK_TRY(read_part(at, part));
      for (std::size_t i = 0; i < part.size(); i += sizeof(nvmf_disc_log_entry)) {
        nvmf_disc_log_entry entry{};
        std::memcpy(&entry, &part[i], sizeof(entry));
        if (auto path = path_in(entry, address_)) paths.push_back(std::move(*path));
      }
    }
    return paths;
  }

  NvmeAdminQueue queue_;
  os::IpAddress address_;
};

}  // namespace

std::string own_host_nqn() {
  const std::string nqn = net::first_word_in("/etc/nvme/hostnqn");
  return nvme::check_host_nqn(nqn) ? nqn : nvme::default_nqn(0);
}

Result<std::vector<DiscoveredPath>> discover(const std::string& host, std::uint16_t port,
                                             const std::string& host_nqn, Duration timeout) {
  const auto addresses = os::resolve(host, port);
  FARBLOCK_TRY(addresses);
  std::optional<Error> first_failure;
  for (const os::IpAddress& address : *addresses) {
    auto queue = NvmeAdminQueue::open(address, timeout);
    if (!queue) {
      if (!first_failure) first_failure = queue.error();
      continue;
    }
    DiscoveryController controller(std::move(*queue), address);
    FARBLOCK_TRY(controller.connect(host_nqn));
    FARBLOCK_TRY(controller.enable(timeout));
    auto paths = controller.read_log();
    // Only so that the target does not log a lost host.
    if (paths) static_cast<void>(controller.configure(kShutDown));
    return paths;
  }
  return fail(first_failure.value_or(Error{}));
}

}  // namespace farblock::tools
