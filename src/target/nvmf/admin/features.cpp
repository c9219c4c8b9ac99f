#include "target/nvmf/admin/features.h"

#include <optional>

#include "target/nvmf/admin/data.h"
#include "target/nvmf/admin/notices.h"

namespace farblock::target::nvmf {
namespace {

// What Get Features can tell of a feature's capabilities.
constexpr std::uint32_t kPerNamespace = 2;
constexpr std::uint32_t kChangeable = 4;

// Returns nothing for a feature that the controller does not have.
std::optional<std::uint32_t> capabilities_of(const ControllerInfo& info, std::uint8_t feature_id) {
  if (feature_id == NVME_FEAT_FID_ASYNC_EVENT || feature_id == NVME_FEAT_FID_KATO)
    return kChangeable;
  if (info.is_discovery()) return std::nullopt;
  switch (feature_id) {
    case NVME_FEAT_FID_NUM_QUEUES:
    case NVME_FEAT_FID_WRITE_ATOMIC: return kChangeable;
    case NVME_FEAT_FID_ERR_RECOVERY: return kPerNamespace;
    case NVME_FEAT_FID_ARBITRATION:
    case NVME_FEAT_FID_POWER_MGMT:
    case NVME_FEAT_FID_TEMP_THRESH:
    case NVME_FEAT_FID_VOLATILE_WC:
    case NVME_FEAT_FID_HOST_ID: return 0;
    default: return std::nullopt;
  }
}

constexpr std::uint8_t feature_of(const nvme::Command& command) { return command.cdw10 & 0xff; }

constexpr std::uint32_t round_keep_alive(std::uint32_t timeout_ms) {
  return std::min<std::uint64_t>(round_up(timeout_ms, Features::kKeepAliveStepMs),
                                 round_down(UINT32_MAX, Features::kKeepAliveStepMs));
}

// There is no sensor, so the thresholds are those that no temperature can cross.
nvme::Reply temperature_threshold(const nvme::Command& command) {
  constexpr std::uint32_t kUnder = 1 << 20;
  const std::uint32_t selection = command.cdw11 & 0x3f0000;
  if ((selection & ~kUnder) != 0) return refusal(NVME_SC_INVALID_FIELD);
  return reply_with_result(selection == kUnder ? kUnder : UINT16_MAX);
}

nvme::Reply value_of(const Features& features, const ControllerInfo& info,
                     const nvme::Command& command) {
  constexpr std::uint32_t kNoBurstLimit = 7;
  switch (feature_of(command)) {
    case NVME_FEAT_FID_ARBITRATION: return reply_with_result(kNoBurstLimit);
    case NVME_FEAT_FID_TEMP_THRESH: return temperature_threshold(command);
    case NVME_FEAT_FID_VOLATILE_WC: return reply_with_result(1);
    case NVME_FEAT_FID_NUM_QUEUES: return reply_with_result((features.io_queues - 1) * 0x10001);
    case NVME_FEAT_FID_WRITE_ATOMIC: return reply_with_result(features.relaxed_atomicity ? 1 : 0);
    case NVME_FEAT_FID_ASYNC_EVENT: return reply_with_result(features.enabled_events);
    case NVME_FEAT_FID_KATO: return reply_with_result(features.keep_alive_ms);
    case NVME_FEAT_FID_HOST_ID:
      // Over fabrics there is only the form with 128 bits.
      if ((command.cdw11 & 1) == 0) return refusal(NVME_SC_INVALID_FIELD);
      return reply_with_data(command, data_of(info.host_id));
    default: return reply_with_result(0);
  }
}

nvme::Reply set_queue_count(Features& features, const ControllerInfo& info,
                            const nvme::Command& command) {
  // Both count from 0. Over fabrics, each submission queue has its own completion queue.
  const std::uint32_t submission = command.cdw11 & 0xffff;
  const std::uint32_t completion = command.cdw11 >> 16;
  if (std::max(submission, completion) == UINT16_MAX) return refusal(NVME_SC_INVALID_FIELD);
  if (features.io_queues_in_use) return refusal(NVME_SC_CMD_SEQ_ERROR);
  features.io_queues = std::min(std::max(submission, completion) + 1, info.max_io_queues);
  return value_of(features, info, command);
}

}  // namespace

Features::Features(const ControllerInfo& info)
    : io_queues(info.max_io_queues), keep_alive_ms(round_keep_alive(info.keep_alive_ms)) {}

std::uint32_t Features::effects(const ControllerInfo& info, std::uint8_t feature_id) {
  const std::optional<std::uint32_t> capabilities = capabilities_of(info, feature_id);
  if (!capabilities) return 0;
  const std::uint32_t scope = (*capabilities & kPerNamespace) != 0
                                  ? NVME_FID_SUPPORTED_EFFECTS_SCOPE_NS
                                  : NVME_FID_SUPPORTED_EFFECTS_SCOPE_CTRL;
  return NVME_FID_SUPPORTED_EFFECTS_FSUPP | scope << NVME_FID_SUPPORTED_EFFECTS_SCOPE_SHIFT;
}

nvme::Reply Features::get(const ControllerInfo& info, const nvme::Command& command) const {
  const std::optional<std::uint32_t> capabilities = capabilities_of(info, feature_of(command));
  if (!capabilities) return refusal(NVME_SC_INVALID_FIELD);
  if (!is_valid_scope(command.nsid)) return refusal(NVME_SC_INVALID_NS);
  switch (command.cdw10 >> 8 & 7) {
    case NVME_GET_FEATURES_SEL_CURRENT: return value_of(*this, info, command);
    case NVME_GET_FEATURES_SEL_DEFAULT:
    case NVME_GET_FEATURES_SEL_SAVED: return value_of(Features(info), info, command);
    case NVME_GET_FEATURES_SEL_SUPPORTED: return reply_with_result(*capabilities);
    default: return refusal(NVME_SC_INVALID_FIELD);
  }
}

nvme::Reply Features::set(const ControllerInfo& info, const nvme::Command& command) {
  constexpr std::uint32_t kSave = 1U << 31;
  // The warnings of the health log. They can be enabled, and none ever occurs.
  constexpr std::uint32_t kHealthEvents = 0xff;
  if (!capabilities_of(info, feature_of(command))) return refusal(NVME_SC_INVALID_FIELD);
  if (!is_valid_scope(command.nsid)) return refusal(NVME_SC_INVALID_NS);
  if ((command.cdw10 & kSave) != 0) {
    return refusal(NVME_SC_FEATURE_NOT_SAVEABLE, NVME_SCT_CMD_SPECIFIC);
  }
  switch (feature_of(command)) {
    case NVME_FEAT_FID_NUM_QUEUES: return set_queue_count(*this, info, command);
    case NVME_FEAT_FID_WRITE_ATOMIC: relaxed_atomicity = (command.cdw11 & 1) != 0; return {};
    case NVME_FEAT_FID_KATO: keep_alive_ms = round_keep_alive(command.cdw11); return {};
    case NVME_FEAT_FID_ASYNC_EVENT:
      if ((command.cdw11 & ~(kHealthEvents | Notices::supported(info.is_discovery()))) != 0) {
        return refusal(NVME_SC_INVALID_FIELD);
      }
      enabled_events = command.cdw11;
      return {};
    case NVME_FEAT_FID_HOST_ID: return refusal(NVME_SC_CMD_SEQ_ERROR);  // Connect has set it.
    default: break;
  }
  // A fixed feature takes only the value that it has. So the write cache cannot be turned off.
  nvme::Reply current = value_of(*this, info, command);
  if (current.status != nvme::Status::kSuccess) return current;
  if (current.result == command.cdw11) return {};
  return refusal(NVME_SC_FEATURE_NOT_CHANGEABLE, NVME_SCT_CMD_SPECIFIC);
}

}  // namespace farblock::target::nvmf
