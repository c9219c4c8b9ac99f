// One NVMe/TCP connection, which carries one queue.
#pragma once

#include "target/nvmf/tcp/poll_group.h"
#include "target/nvmf/tcp/receiver.h"
#include "target/nvmf/tcp/sender.h"
#include "target/nvmf/tcp/transfers.h"

namespace farblock::target::nvmf::tcp {

/// Thread: its server's.
class TcpConnection final : public Connection,
                            private net::SocketSet::Member,
                            private Receiver::Events {
 public:
  TcpConnection(Server& server, ConnectionInfo info, net::Stream stream);

  // For its poll group. net::BusySockets describes the first two.
  bool poll();
  bool watch_again();
  /// Does what no socket event announces, or what could not be done inside another call.
  void visit();

  // For its IoQueue, which describes them.
  static constexpr bool kCpuCopies = true;
  bool send_data(Request& read) { return sender_.send_data(read, !tells_head()); }
  bool fetch_data(Request& write);
  /// So a write is staged, and is applied only when all of it has arrived with the right digests.
  static bool can_tear_sector(const Request& /*write*/) { return true; }
  bool has_room() { return sender_.has_room(); }
  void send_completion(Request& request, const nvme::Completion& completion);
  void submit();
  void wake() { group_.wake(); }
  [[nodiscard]] bool has_sent_all() const { return sender_.has_sent_all(); }

 private:
  enum class State : std::uint8_t { kAwaitsFirstByte, kHandshaking, kOpen, kClosing };

  Result<> start() override;
  void abort() override;
  void send_reply(const nvme::Command& command, const nvme::Completion& completion,
                  std::vector<std::byte> data) override;
  std::unique_ptr<IoPath> create_io(const IoGrant& grant,
                                    std::shared_ptr<exports::StagingQuota> staging) override;

  void on_ready(std::uint32_t events) override;
  void look_at_first_bytes();
  void start_tls();
  void continue_handshake();
  bool receive();
  void flush();
  void watch();
  void finish_closing();

  void on_initialized(const nvme::tcp::Format& format) override;
  void on_capsule(const nvme::Command& command, Bytes data, bool intact) override;
  nvme::tcp::Checked<std::byte*> place_data(const nvme::tcp::DataPdu& pdu,
                                            std::uint32_t data_bytes) override;
  void on_data(const nvme::tcp::DataPdu& pdu, bool intact) override;
  void on_terminated(const nvme::tcp::TerminationPdu& pdu) override;
  void on_fault(const nvme::tcp::Fault& fault, Bytes header) override;
  void take_other_command(const nvme::Command& command, const nvme::tcp::CommandData& data);
  void ask_for_parameters();
  void refuse(const nvme::Command& command, nvme::Status status);
  void check_backlog();

  TcpPollGroup& group_;
  net::Stream stream_;
  State state_ = State::kAwaitsFirstByte;
  IoQueue<TcpConnection>* queue_ = nullptr;
  net::BusySockets<TcpConnection>::Entry busy_{*this};
  os::IntrusiveList<TcpConnection>::Entry to_visit_{this};
  Transfers transfers_;
  Sender sender_;
  Receiver receiver_;
  unsigned batch_commands_ = 0;  // The reads and writes that this receive() has brought.
};

}  // namespace farblock::target::nvmf::tcp
