// Message: accepting an active message's payload, and keeping it after its handler returns.
#include "fabric/core/connection.h"

namespace farblock::fabric {

using detail::ReceiveMatcher;

class detail::KeptMessage {
 public:
  /// Takes over from `original`, whose handler is still running.
  KeptMessage(Bytes header, ReceiveMatcher::Arrival& original)
      : bytes_(header.begin(), header.end()),
        header_bytes_(header.size()),
        arrival_(original),
        matcher_(original.matcher->weak_self()),
        connection_(original.matcher->connection().ref()) {
    bytes_.insert(bytes_.end(), original.payload.begin(), original.payload.end());
    arrival_.payload = Bytes(bytes_).subspan(header_bytes_);
    original.matcher->connection().count_copy(original.payload.size());
    if (!std::exchange(original.accepted, true))
      original.matcher->on_kept(cost_bytes(), !arrival_.offer);
  }
  KeptMessage(const KeptMessage&) = delete;

  // Thread: any.
  ~KeptMessage() {
    if (arrival_.accepted || process_.inherited()) return;
    const auto offer = arrival_.offer ? std::optional(arrival_.offer_id) : std::nullopt;
    connection_.post([cost = cost_bytes(), offer](Connection& connection) {
      if (offer) connection.matcher.release_offer(*offer);
      connection.matcher.on_no_longer_kept(cost, !offer);
      connection.schedule();
    });
  }

  Errc accept(std::span<const Slice> buffer, std::uint64_t context) {
    if (matcher_.expired()) return Errc::kDisconnected;
    ReceiveMatcher& matcher = *arrival_.matcher;
    const Errc status = matcher.accept(arrival_, buffer, context);
    if (status != Errc::kOk) return status;
    matcher.on_no_longer_kept(cost_bytes(), !arrival_.offer);
    matcher.connection().schedule();
    return Errc::kOk;
  }

  [[nodiscard]] Bytes header() const { return Bytes(bytes_).first(header_bytes_); }
  [[nodiscard]] Bytes payload() const { return arrival_.payload; }

 private:
  [[nodiscard]] std::size_t cost_bytes() const {
    return bytes_.size() + wire::kMessageOverheadBytes;
  }

  std::vector<std::byte> bytes_;
  std::size_t header_bytes_;
  ReceiveMatcher::Arrival arrival_;
  std::weak_ptr<void> matcher_;
  ConnectionRef connection_;
  os::ProcessMark process_;
};

Message::Message(const Message& other) : payload_bytes_(other.payload_bytes_) {
  if (!other.kept_) {
    other.kept_ = std::make_shared<detail::KeptMessage>(
        other.header_, *static_cast<ReceiveMatcher::Arrival*>(other.arrival_));
  }
  kept_ = other.kept_;
  header_ = kept_->header();
  payload_ = kept_->payload();
}

Message& Message::operator=(const Message& other) {
  if (this == &other) return *this;
  Message copy(other);
  header_ = copy.header_;
  payload_ = copy.payload_;
  payload_bytes_ = copy.payload_bytes_;
  kept_ = std::move(copy.kept_);
  return *this;
}

Errc Message::accept(Slices buffer, std::uint64_t context) {
  if (kept_) return kept_->accept(buffer, context);
  auto& arrival = *static_cast<ReceiveMatcher::Arrival*>(arrival_);
  return arrival.matcher->accept(arrival, buffer, context);
}

}  // namespace farblock::fabric
