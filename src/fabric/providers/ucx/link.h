// One connection over UCX.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fabric/provider.h"
#include "fabric/providers/ucx/am_receiver.h"
#include "fabric/providers/ucx/am_sender.h"
#include "fabric/providers/ucx/checked_blob.h"
#include "fabric/providers/ucx/poll_group.h"
#include "fabric/providers/ucx/transfers.h"
#include "fabric/providers/ucx/ucp_endpoint.h"

namespace farblock::fabric::ucx {

/// By worker address, UCX pairs the nth endpoint from A to B with the nth from B to A. Both ends of
/// a link must be such a pair, or closing ours would not end the peer's access. So the caller makes
/// an engine for just this link, and knocks. The worker that takes the link connects back and says
/// who it is; if that is not the listener's, the caller connects to it in turn.
class UcxLink final : public Link, public Engine::Receiver, private Channel::Observer {
 public:
  UcxLink(Agenda& agenda, LinkEvents& sink, std::string peer_name);
  ~UcxLink() override;

  // One of these four comes first.
  Result<> connect(Engine& engine, const os::IpAddress& peer,
                   const std::optional<os::IpAddress>& source);
  Result<> accept(Engine& engine, ucp_conn_request_h request);
  Result<> knock(const Context& context, const Sealed& listener);
  Result<> welcome(Engine& engine, Bytes caller);

  [[nodiscard]] LinkLimits limits() const override;
  [[nodiscard]] std::string peer_name() const override { return peer_name_; }
  [[nodiscard]] std::optional<os::IpAddress> local_address() const override {
    return channel_.local_address();
  }
  Posted send(WorkId id, const Frame& frame) override;
  Posted write(WorkId id, const Transfer& transfer) override;
  Posted read(WorkId id, const Transfer& transfer) override;
  Posted write_word(WorkId id, Import& region, std::uint64_t offset_bytes,
                    std::uint64_t word) override;
  std::unique_ptr<Export> export_region(Registration& region) override;
  Result<std::unique_ptr<Import>> import_region(Bytes key, std::uint64_t size_bytes,
                                                Access access) override;
  void drop_work() override;
  void close() override;

  // For the worker, when the link is taken from the agenda's list of that name.
  void submit();
  void serve();
  /// Whether the link has drained.
  bool watch();

  void on_message(Topic topic, ucp_ep_h sender, Bytes message) override;

 private:
  enum class Stage : std::uint8_t { kKnocking, kOpen, kFailed, kLeaving, kDraining, kDrained };

  void on_change() override;
  [[nodiscard]] bool takes_posts() const { return stage_ == Stage::kOpen && channel_.usable(); }
  [[nodiscard]] std::uint64_t headway() const;
  Posted posted(Posted outcome);
  Result<> enlist(Result<> opened);
  Result<> follow_welcome();
  void learn_transport();
  void advance();
  [[nodiscard]] std::optional<Error> problem() const;
  void give_up(Error error);
  void leave();
  void hang_up();

  Agenda& agenda_;
  LinkEvents& sink_;
  std::string peer_name_;
  std::string source_name_;  // Empty unless the caller chose its own address.
  Stage stage_ = Stage::kOpen;
  bool called_ = false;  // By us, not by the peer.
  bool said_goodbye_ = false;
  bool to_submit_ = false;
  bool to_serve_ = false;
  bool to_watch_ = false;
  std::optional<bool> has_rdma_;
  TimePoint leave_by_;
  std::optional<std::uint64_t> refused_at_;  // The headway when a post was refused.

  Engine* engine_ = nullptr;  // The worker's, or our own.
  std::unique_ptr<Engine> own_engine_;
  std::vector<std::byte> listener_address_;
  std::vector<std::byte> greeting_;  // Our knock or welcome.
  std::optional<std::vector<std::byte>> answer_;
  Channel channel_{*this};
  Request greeting_request_;
  Transfers transfers_{channel_, agenda_.counters};
  Outbox outbox_{channel_, transfers_, agenda_.counters};
  Inbox inbox_{sink_};
};

}  // namespace farblock::fabric::ucx
