// One connection over UCX.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fabric/provider.h"
#include "fabric/providers/ucx/io/am_receiver.h"
#include "fabric/providers/ucx/io/am_sender.h"
#include "fabric/providers/ucx/io/transfers.h"
#include "fabric/providers/ucx/poll_group.h"
#include "fabric/providers/ucx/setup/checked_blob.h"
#include "fabric/providers/ucx/ucp/ucp_endpoint.h"

namespace farblock::fabric::ucx {

/// By worker address, UCX pairs the nth endpoint from A to B with the nth from B to A. Both ends of
/// a link must be such a pair, or closing ours would not end the peer's access. So the client
/// creates a UCP worker for just this link, and sends a connect request. The worker that adopts the
/// link connects back and replies with its address. If that is not the listener's, the client
/// connects to it in turn.
class UcxLink final : public Link, public UcpWorker::AmHandler, private UcpEndpoint::Observer {
 public:
  UcxLink(PollGroup& group, LinkEvents& events, std::string peer_name)
      : group_(group), events_(events), peer_name_(std::move(peer_name)) {}
  ~UcxLink() override;

  // Call one of these four first.
  Result<> connect(UcpWorker& ucp_worker, const os::IpAddress& peer,
                   const std::optional<os::IpAddress>& source);
  Result<> accept(UcpWorker& ucp_worker, ucp_conn_request_h request);
  Result<> connect_to_worker(const Context& context, const CheckedBlob& listener);
  Result<> accept_from_worker(UcpWorker& ucp_worker, Bytes client);

  [[nodiscard]] LinkLimits limits() const override;
  [[nodiscard]] std::string peer_name() const override { return peer_name_; }
  [[nodiscard]] std::optional<os::IpAddress> local_address() const override {
    return endpoint_.local_address();
  }
  Posted send(WorkId id, const Frame& frame) override;
  Posted write(WorkId id, const Transfer& transfer) override;
  Posted read(WorkId id, const Transfer& transfer) override;
  Posted write_word(WorkId id, Import& region, std::uint64_t offset_bytes,
                    std::uint64_t word) override;
  std::unique_ptr<Export> export_region(Registration& region) override;
  Result<std::unique_ptr<Import>> import_region(Bytes rkey, std::uint64_t size_bytes,
                                                Access access) override;
  void drop_work() override;
  void close() override;

  // The worker calls these three for the links that it takes from the PollGroup's lists.
  void submit();
  void handle_changes();
  /// Returns true when the link has drained.
  bool poll_transition();

  void on_message(AmId am_id, ucp_ep_h sender, Bytes message) override;

 private:
  enum class State : std::uint8_t { kAwaitingReply, kOpen, kFailed, kClosing, kDraining, kDrained };

  void on_change() override { group_.changed.add(changed_); }
  [[nodiscard]] bool takes_posts() const { return state_ == State::kOpen && endpoint_.usable(); }
  [[nodiscard]] std::uint64_t progress_count() const;
  Posted after_post(Posted outcome);
  Result<> add_to_group(Result<> opened);
  Result<> handle_reply();
  void detect_transport();
  void advance();
  [[nodiscard]] std::optional<Error> problem() const;
  void report_failure(Error error);
  void continue_closing();
  void close_endpoint();

  PollGroup& group_;
  LinkEvents& events_;
  std::string peer_name_;
  std::string source_name_;  // Empty unless the client chose its own address.
  State state_ = State::kOpen;
  bool is_client_ = false;
  bool sent_last_ = false;
  os::IntrusiveList<UcxLink>::Entry to_submit_{this};
  os::IntrusiveList<UcxLink>::Entry changed_{this};
  os::IntrusiveList<UcxLink>::Entry in_transition_{this};
  std::optional<bool> has_rdma_;
  TimePoint close_deadline_;
  std::optional<std::uint64_t> refused_at_;  // The progress_count() when a post returned kBusy.

  UcpWorker* ucp_worker_ = nullptr;  // The worker's, or our own.
  std::unique_ptr<UcpWorker> own_ucp_worker_;
  std::vector<std::byte> listener_address_;
  std::vector<std::byte> setup_message_;  // Our connect request or reply.
  std::optional<std::vector<std::byte>> reply_;
  UcpEndpoint endpoint_{*this};
  Request setup_request_;
  Transfers transfers_{endpoint_, group_.counters};
  AmSender sender_{endpoint_, transfers_, group_.counters};
  AmReceiver receiver_{events_};
};

}  // namespace farblock::fabric::ucx
