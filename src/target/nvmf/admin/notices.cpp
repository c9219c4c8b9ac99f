#include "target/nvmf/admin/notices.h"

#include <algorithm>

namespace farblock::target::nvmf {
namespace {

struct NoticeKind {
  std::uint32_t enable_bit;
  std::uint8_t information;
  std::uint8_t log_id;
};

// By Notice.
constexpr auto kNoticeKinds = std::to_array<NoticeKind>(
    {{NVME_CTRL_OAES_NA, NVME_AER_NOTICE_NS_CHANGED, NVME_LOG_LID_CHANGED_NS},
     {NVME_CTRL_OAES_ANA, NVME_AER_NOTICE_ANA, NVME_LOG_LID_ANA},
     {1U << 31, NVME_AER_NOTICE_DISC_CHANGED, NVME_LOG_LID_DISCOVER}});

constexpr std::uint32_t enable_bit(Notice notice) {
  return kNoticeKinds[static_cast<std::size_t>(notice)].enable_bit;
}

}  // namespace

std::uint32_t Notices::supported(bool discovery) {
  return discovery ? enable_bit(Notice::kDiscoveryChanged)
                   : enable_bit(Notice::kNamespaceChanged) | enable_bit(Notice::kAnaChanged);
}

bool Notices::add_request(const nvme::Command& request) {
  if (requests_.size() == kMaxRequests) return false;
  requests_.push_back(request);
  return true;
}

std::optional<nvme::Command> Notices::take_request(std::optional<std::uint16_t> id) {
  const auto found = std::ranges::find_if(
      requests_, [&](const nvme::Command& request) { return !id || request.id == *id; });
  if (found == requests_.end()) return std::nullopt;
  const nvme::Command request = *found;
  requests_.erase(found);
  return request;
}

void Notices::raise(Notice notice) {
  State& state = states_[static_cast<std::size_t>(notice)];
  if (state == State::kNone) state = State::kRaised;
}

void Notices::on_log_read(std::uint8_t log_id) {
  for (std::size_t i = 0; i < states_.size(); ++i) {
    if (kNoticeKinds[i].log_id == log_id) states_[i] = State::kNone;
  }
}

std::optional<Notices::Report> Notices::take_report(std::uint32_t enabled) {
  for (std::size_t i = 0; i < states_.size(); ++i) {
    const NoticeKind& kind = kNoticeKinds[i];
    if (states_[i] != State::kRaised || (enabled & kind.enable_bit) == 0) continue;
    const std::optional<nvme::Command> request = take_request();
    if (!request) break;
    states_[i] = State::kReported;
    return Report{*request, static_cast<std::uint32_t>(NVME_AER_NOTICE | kind.information << 8 |
                                                       kind.log_id << 16)};
  }
  return std::nullopt;
}

}  // namespace farblock::target::nvmf
