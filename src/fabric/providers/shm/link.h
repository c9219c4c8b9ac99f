// One shm connection, and what the links of a worker share.
#pragma once

#include <optional>

#include "fabric/providers/shm/region.h"
#include "fabric/providers/shm/ring.h"
#include "fabric/providers/socket_listener.h"

namespace farblock::fabric::shm {

class ShmLink;

/// Every poll reads the rings of the `polled` links. The other links have asked for a doorbell.
struct PollGroup {
  net::SocketSet sockets;
  Counters& counters;
  os::IntrusiveList<ShmLink> polled;
  os::IntrusiveList<ShmLink> unsubmitted;
  std::size_t link_count = 0;
  std::size_t polled_count = 0;
  bool check_sockets_soon = false;
};

class ShmLink final : public Link, private net::SocketSet::Member {
 public:
  /// If `channel` has no memory yet, the link waits for the peer's proof or hello.
  static Result<std::unique_ptr<Link>> start(PollGroup& group, std::shared_ptr<Channel> channel,
                                             LinkEvents& events);
  ~ShmLink() override;

  [[nodiscard]] LinkLimits limits() const override {
    return {.frame_payload_bytes = kFramePayloadBytes,
            .one_sided = true,
            .ordered_writes = true,
            .batches = true};
  }
  [[nodiscard]] std::string peer_name() const override {
    return os::peer_process_name(channel_->socket());
  }
  [[nodiscard]] bool authenticates() const override { return true; }
  Posted send(WorkId id, const Frame& frame) override;
  Posted write(WorkId id, const Transfer& transfer) override;
  Posted read(WorkId id, const Transfer& transfer) override;
  Posted write_word(WorkId id, Import& region, std::uint64_t offset_bytes,
                    std::uint64_t word) override;
  Posted atomic(WorkId id, Import& region, std::uint64_t offset_bytes, const Atomic& change,
                std::uint64_t& old_value) override;
  Posted write_batch(Import& region, std::span<const BatchRange> ranges) override;
  Posted read_batch(Import& region, std::span<const BatchRange> ranges) override;
  std::unique_ptr<Export> export_region(Registration& region) override;
  Result<std::unique_ptr<Import>> import_region(Bytes rkey, std::uint64_t size_bytes,
                                                Access access) override;
  void close() override;

  [[nodiscard]] int socket() const { return channel_->socket(); }
  /// Clears the hazard flags of this batch, and wakes the peer.
  void submit();
  /// This and the next two are only for a polled link. Returns whether anything happened.
  bool poll();
  /// Asks for a doorbell, until the next poll(). Returns false if there is work now.
  bool arm();
  /// Leaves the polled links if it has done nothing since the last call.
  void stop_polling_if_idle();

 private:
  enum class State : std::uint8_t { kHandshaking, kOpen, kFailed, kClosing, kDrained };

  struct ReceivedFd {
    std::uint32_t id;
    os::Fd fd;
  };

  ShmLink(PollGroup& group, std::shared_ptr<Channel> channel, LinkEvents& events);
  void open();
  void start_polling();
  void stop_polling();
  void fail(Error error);
  Posted fail_for_missing_page(const Import& region);
  [[nodiscard]] bool peer_ended() const { return hung_up_ || channel_->peer_closed(); }
  [[nodiscard]] bool is_drained() const { return hung_up_ || !channel_->peer_has_hazard(); }
  bool poll_open();
  bool receive();
  Posted busy();
  Posted refuse_access(const Import& region);

  std::byte* begin_access(Import& region);
  Posted end_access(Import& region, std::size_t size_bytes, std::uint64_t& counter);

  void on_ready(std::uint32_t events) override;
  enum class Read : std::uint8_t { kNothing, kDoorbell, kOther };
  Read read_message();
  Result<> handle_message(Bytes bytes, std::vector<os::Fd>& fds);
  Result<> handle_hello(std::uint32_t version, const std::vector<os::Fd>& fds);
  Result<> send_answer(const ProofOutcome& outcome);
  Result<> handle_proof(Bytes message);
  os::Fd take_fd(std::uint32_t id);

  PollGroup& group_;
  LinkEvents& events_;
  std::shared_ptr<Channel> channel_;
  State state_ = State::kHandshaking;
  bool owes_writable_ = false;  // A post has returned kBusy.
  bool armed_ = false;
  bool hung_up_ = false;
  bool worked_ = false;
  std::uint32_t owed_wakes_ = 0;  // For submit().
  std::uint32_t last_grant_id_ = 0;
  os::IntrusiveList<ShmLink>::Entry polled_{this};
  os::IntrusiveList<ShmLink>::Entry unsubmitted_{this};
  os::IntrusiveList<ShmImport> batch_;
  std::optional<RingReader> reader_;
  std::optional<RingWriter> writer_;
  std::vector<ReceivedFd> received_fds_;  // Those whose rkeys have not come yet, oldest first.
};

}  // namespace farblock::fabric::shm
