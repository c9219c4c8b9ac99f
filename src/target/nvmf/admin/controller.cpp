#include "target/nvmf/admin/controller.h"

#include <utility>

#include "target/nvmf/admin/data.h"
#include "target/nvmf/admin/identify.h"
#include "target/nvmf/admin/log_pages.h"

namespace farblock::target::nvmf {
namespace {

// How long a host should wait for a reset, which waits for the volume's I/O. In units of 500 ms.
constexpr std::uint64_t kReadyTimeout = 60;

constexpr std::uint64_t kControllerCapabilities =
    (nvme::kMaxQueueEntries - 1) | 1U << NVME_CAP_CQR_SHIFT | kReadyTimeout << NVME_CAP_TO_SHIFT |
    std::uint64_t{NVME_CAP_CSS_NVM} << NVME_CAP_CSS_SHIFT |
    std::uint64_t{NVME_CAP_CRWMS} << NVME_CAP_CRMS_SHIFT;

// A host may ask for more of a log page than there is, but it cannot make us send much more.
constexpr std::uint64_t kMaxLogPaddingBytes = 64 << 10;

// Only the NVM command set, pages of 4 KiB and round-robin arbitration, which all have the value 0.
constexpr bool is_supported_configuration(std::uint32_t value) {
  return NVME_CC_CSS(value) == 0 && NVME_CC_MPS(value) == 0 && NVME_CC_AMS(value) == 0;
}

constexpr bool has_property_size(const nvme::Command& command) {
  return (command.cdw10 & 7) == (command.cdw11 == NVME_REG_CAP ? 1 : 0);
}

}  // namespace

Controller::Controller(ControllerInfo info, Owner& owner)
    : info_(std::move(info)), owner_(owner), features_(info_) {}

void Controller::on_command(const nvme::Command& command) {
  const bool may_wait =
      command.opcode == nvme_admin_async_event && !command.is_fused() && is_enabled();
  if (!may_wait) {
    owner_.complete(command, execute(command));
  } else if (!notices_.add_request(command)) {
    owner_.complete(command, refusal(NVME_SC_ASYNC_LIMIT, NVME_SCT_CMD_SPECIFIC));
  }
  report_notices();
}

nvme::Reply Controller::execute(const nvme::Command& command) {
  if (command.is_fused()) return refusal(NVME_SC_INVALID_FIELD);
  if (command.is_fabrics()) {
    if (command.fabrics_type() == nvme_fabrics_type_property_get) return get_property(command);
    if (command.fabrics_type() == nvme_fabrics_type_property_set) return set_property(command);
    return refusal(NVME_SC_INVALID_OPCODE);
  }
  if (!is_enabled()) return refusal(NVME_SC_CMD_SEQ_ERROR);
  switch (command.opcode) {
    case nvme_admin_identify: return identify(command);
    case nvme_admin_get_log_page: return get_log_page(command);
    case nvme_admin_get_features: return features_.get(info_, command);
    case nvme_admin_set_features: {
      const std::uint32_t old_timeout_ms = features_.keep_alive_ms;
      nvme::Reply reply = features_.set(info_, command);
      if (features_.keep_alive_ms != old_timeout_ms) owner_.on_keep_alive();
      return reply;
    }
    case nvme_admin_keep_alive:
      notices_.on_keep_alive(features_.enabled_events);
      owner_.on_keep_alive();
      return {};
    case nvme_admin_abort_cmd: return abort(command);
    default: return refusal(NVME_SC_INVALID_OPCODE);
  }
}

nvme::Reply Controller::get_property(const nvme::Command& command) const {
  if (!has_property_size(command)) return refusal(NVME_SC_INVALID_FIELD);
  switch (command.cdw11) {
    case NVME_REG_CAP: return reply_with_result(kControllerCapabilities);
    case NVME_REG_VS: return reply_with_result(kSpecificationVersion);
    case NVME_REG_CC: return reply_with_result(configuration_);
    case NVME_REG_CSTS: return reply_with_result(status());
    case NVME_REG_CRTO: return reply_with_result(kReadyTimeout);
    default: return refusal(NVME_SC_INVALID_FIELD);
  }
}

nvme::Reply Controller::set_property(const nvme::Command& command) {
  const std::uint32_t value = command.cdw12;
  if (command.cdw11 != NVME_REG_CC || !has_property_size(command) ||
      (NVME_CC_EN(value) != 0 && !is_supported_configuration(value))) {
    return refusal(NVME_SC_INVALID_FIELD);
  }
  configure(value);
  return {};
}

void Controller::configure(std::uint32_t value) {
  const std::uint32_t old = std::exchange(configuration_, value);
  if (NVME_CC_EN(old) != 0 && NVME_CC_EN(value) == 0) reset();
  if (NVME_CC_EN(old) == 0 && NVME_CC_EN(value) != 0) {
    shutdown_ = Shutdown::kNone;
    look();
  }
  // A host may reset with the bits of its earlier shutdown still set.
  const bool is_new_request = NVME_CC_SHN(old) == 0 || NVME_CC_EN(value) != 0;
  if (NVME_CC_SHN(value) == 0 || !is_new_request || shutdown_ != Shutdown::kNone) return;
  shutdown_ = info_.is_discovery() ? Shutdown::kComplete : Shutdown::kStarted;
  if (!info_.is_discovery() && !std::exchange(awaits_shutdown_, true)) owner_.on_shutdown();
}

void Controller::reset() {
  // A real controller drops it, but a transport holds resources for it until it is answered.
  if (const auto request = notices_.take_request()) {
    owner_.complete(*request, refusal(NVME_SC_ABORT_QUEUE));
  }
  notices_ = {};
  const std::uint32_t keep_alive_ms = features_.keep_alive_ms;  // Its timer goes on.
  features_ = Features(info_);
  features_.keep_alive_ms = keep_alive_ms;
  shutdown_ = Shutdown::kNone;
  namespace_changed_ = false;
  if (!info_.is_discovery() && !std::exchange(awaits_reset_, true)) owner_.on_reset();
}

void Controller::finish_reset() { awaits_reset_ = false; }

void Controller::finish_shutdown(bool flushed) {
  awaits_shutdown_ = false;
  if (shutdown_ != Shutdown::kStarted) return;
  shutdown_ = flushed ? Shutdown::kComplete : Shutdown::kFailed;
}

bool Controller::is_enabled() const { return NVME_CC_EN(configuration_) != 0 && !awaits_reset_; }

bool Controller::is_ready() const {
  return is_enabled() && shutdown_ == Shutdown::kNone && !awaits_shutdown_;
}

std::uint32_t Controller::status() const {
  // The bit "ready" follows the bit "enable" only once the I/O queues are gone.
  const bool ends_earlier_shutdown = awaits_shutdown_ && shutdown_ == Shutdown::kNone;
  const bool ready = (NVME_CC_EN(configuration_) != 0) != (awaits_reset_ || ends_earlier_shutdown);
  const std::uint32_t progress = shutdown_ == Shutdown::kNone       ? NVME_CSTS_SHST_NORMAL
                                 : shutdown_ == Shutdown::kComplete ? NVME_CSTS_SHST_CMPLT
                                                                    : NVME_CSTS_SHST_OCCUR;
  return (ready ? 1U : 0U) | (shutdown_ == Shutdown::kFailed ? 1U << NVME_CSTS_CFS_SHIFT : 0U) |
         progress << NVME_CSTS_SHST_SHIFT;
}

nvme::Reply Controller::identify(const nvme::Command& command) {
  if (!info_.is_discovery()) look();
  nvme::Reply reply = answer_identify(command, info_, namespace_);
  if (reply.status == nvme::Status::kSuccess && identifies_namespace(command)) {
    owner_.on_namespace_identified();
  }
  return reply;
}

nvme::Reply Controller::get_log_page(const nvme::Command& command) {
  constexpr std::uint32_t kRetainEvent = 1 << 15;
  constexpr std::uint32_t kOffsetIsIndex = 1 << 23;
  const std::uint8_t log_id = command.cdw10 & 0xff;
  const std::uint64_t size_bytes =
      4 * (std::uint64_t{(command.cdw11 & 0xffff) << 16 | command.cdw10 >> 16} + 1);
  const std::uint64_t offset_bytes = std::uint64_t{command.cdw13} << 32 | command.cdw12;
  if (!has_log_page(info_, log_id)) return refusal(NVME_SC_INVALID_LOG_PAGE, NVME_SCT_CMD_SPECIFIC);
  if (!is_valid_scope(command.nsid)) return refusal(NVME_SC_INVALID_NS);
  if (command.sgl.length_bytes() != size_bytes) return refusal(NVME_SC_SGL_INVALID_DATA);

  // A host reads a long page in many parts, and the first has the generation counter.
  if (offset_bytes == 0) look();
  const bool is_discovery = log_id == NVME_LOG_LID_DISCOVER;
  std::vector<std::byte> data = log_page(log_id, command);
  const std::uint64_t page_bytes =
      is_discovery ? (discovery_.size() + pool_discovery_.size() + 1) * kDiscoveryRecordBytes
                   : data.size();
  // The discovery log page can shrink while it is read. The host then finds a new generation.
  const std::uint64_t last_offset = is_discovery ? UINT32_MAX : page_bytes;
  if ((command.cdw14 & kOffsetIsIndex) != 0 || offset_bytes % 4 != 0 ||
      offset_bytes > last_offset ||
      size_bytes >
          std::min<std::uint64_t>(page_bytes + kMaxLogPaddingBytes, nvme::kMaxTransferBytes)) {
    return refusal(NVME_SC_INVALID_FIELD);
  }
  if (is_discovery) {
    data = discovery_log(discovery_, change_count_, offset_bytes, size_bytes, pool_discovery_);
  } else {
    data.erase(data.begin(), data.begin() + offset_bytes);
    data.resize(size_bytes);
  }
  if ((command.cdw10 & kRetainEvent) == 0) {
    notices_.on_log_read(log_id);
    if (log_id == NVME_LOG_LID_CHANGED_NS) namespace_changed_ = false;
  }
  return reply_with_data(command, std::move(data));
}

std::vector<std::byte> Controller::log_page(std::uint8_t log_id, const nvme::Command& command) {
  constexpr std::uint32_t kGroupsOnly = 1 << 8;
  switch (log_id) {
    case NVME_LOG_LID_SUPPORTED_LOG_PAGES: return supported_pages_log(info_);
    // No status has the bit "more", so there is never an entry.
    case NVME_LOG_LID_ERROR: return data_of(nvme_error_log_page{});
    case NVME_LOG_LID_SMART: return health_log(owner_.io_counts());
    case NVME_LOG_LID_FW_SLOT: return firmware_log();
    case NVME_LOG_LID_CHANGED_NS: return changed_namespaces_log(namespace_changed_);
    case NVME_LOG_LID_CMD_EFFECTS: return command_effects_log();
    case NVME_LOG_LID_ANA:
      return ana_log(namespace_.optimized, change_count_, (command.cdw10 & kGroupsOnly) != 0);
    case NVME_LOG_LID_FID_SUPPORTED_EFFECTS: return feature_effects_log(info_);
    // The page is mandatory, and the commands that it would list are not.
    case NVME_LOG_LID_MI_CMD_SUPPORTED_EFFECTS: return std::vector<std::byte>(4096);
    default: return {};
  }
}

// Only a command that waits for an event can be aborted. Any other is on its way to completion.
nvme::Reply Controller::abort(const nvme::Command& command) {
  constexpr std::uint32_t kNotAborted = 1;
  if ((command.cdw10 & 0xffff) != 0) return reply_with_result(kNotAborted);
  const std::optional<nvme::Command> request = notices_.take_request(command.cdw10 >> 16);
  if (!request) return reply_with_result(kNotAborted);
  owner_.complete(*request, {nvme::transient_error(NVME_SC_ABORT_REQ), 0, {}});
  return {};
}

void Controller::refresh() {
  if (!is_enabled()) return;
  // A host that has yet to read a changed discovery log gets the newest when it does.
  if (!notices_.is_pending(Notice::kDiscoveryChanged)) look();
  report_notices();
}

void Controller::look() {
  const bool compares = std::exchange(has_looked_, true);
  if (info_.is_discovery()) {
    const std::vector<DiscoveryEntry> old = std::exchange(discovery_, owner_.discovery_entries());
    const PoolDiscovery old_pool = std::exchange(pool_discovery_, owner_.pool_discovery());
    if (!compares || (old == discovery_ && old_pool == pool_discovery_)) return;
    ++change_count_;
    return notices_.raise(Notice::kDiscoveryChanged);
  }
  const NamespaceState old = std::exchange(namespace_, owner_.namespace_state());
  if (!compares) return;
  if (old.size_bytes != namespace_.size_bytes || old.active != namespace_.active ||
      old.write_protected != namespace_.write_protected) {
    namespace_changed_ = true;
    notices_.raise(Notice::kNamespaceChanged);
  }
  if (old.optimized != namespace_.optimized) {
    ++change_count_;
    notices_.raise(Notice::kAnaChanged);
  }
}

void Controller::report_notices() {
  while (const auto report = notices_.take_report(features_.enabled_events)) {
    owner_.complete(report->request, reply_with_result(report->result));
  }
}

}  // namespace farblock::target::nvmf
