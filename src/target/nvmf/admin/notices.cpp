#include "target/nvmf/admin/notices.h"

#include <utility>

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
  if (request_) return false;
  request_ = request;
  if (probe_ == Probe::kSent) probe_ = Probe::kAnswered;
  return true;
}

std::optional<nvme::Command> Notices::take_request(std::optional<std::uint16_t> id) {
  if (id && request_ && request_->id != *id) return std::nullopt;
  return std::exchange(request_, std::nullopt);
}

void Notices::probe() {
  if (probe_ == Probe::kNone) probe_ = Probe::kDue;
}

bool Notices::can_probe(std::uint32_t enabled) {
  return (enabled & enable_bit(Notice::kAnaChanged)) != 0;
}

// The first may have been under way for long. The host sends the next when that is answered.
void Notices::on_keep_alive(std::uint32_t enabled) {
  if (probe_ != Probe::kDue || can_probe(enabled)) return;
  if (++keep_alives_ == 2) probe_ = Probe::kAnswered;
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
    const bool probes = probe_ == Probe::kDue && kind.log_id == NVME_LOG_LID_ANA;
    if ((states_[i] != State::kRaised && !probes) || (enabled & kind.enable_bit) == 0) continue;
    const std::optional<nvme::Command> request = take_request();
    if (!request) break;
    states_[i] = State::kReported;
    if (probe_ == Probe::kDue) probe_ = Probe::kSent;
    return Report{*request, static_cast<std::uint32_t>(NVME_AER_NOTICE | kind.information << 8 |
                                                       kind.log_id << 16)};
  }
  return std::nullopt;
}

}  // namespace farblock::target::nvmf
