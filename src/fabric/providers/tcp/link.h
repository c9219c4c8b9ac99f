// One tcp connection, and what the links of a worker share.
#pragma once

#include "fabric/provider.h"
#include "fabric/providers/socket_set.h"
#include "fabric/providers/tcp/receiver.h"
#include "fabric/providers/tcp/sender.h"
#include "os/intrusive_list.h"
#include "os/memory/mapping.h"
#include "os/process/fork.h"

namespace farblock::fabric::tcp {

class TcpLink;

/// A few busy links are *hot*: they are read at every poll, and are out of the epoll set, where
/// each arriving packet would cost a wake-up call.
struct Links {
  static constexpr unsigned kMaxHot = 4;

  SocketSet sockets;
  os::Mapping receive_buffer;
  Counters& counters;
  Buffers buffers;
  Pipes pipes;
  os::IntrusiveList<TcpLink> hot;
  os::IntrusiveList<TcpLink> unsent;  ///< They have frames for the next submit().
  os::IntrusiveList<TcpLink> due;     ///< They have something to tell their sinks.
  unsigned hot_count = 0;
  std::uint64_t sleeps = 0;
};

class TcpLink final : public Link, private SocketSet::Member {
 public:
  enum class State : std::uint8_t { kConnecting, kProving, kOpen, kFailed, kClosed };

  /// `state` is kConnecting, or kOpen for a stream that is connected.
  TcpLink(Links& links, Stream stream, State state, LinkEvents& sink);
  ~TcpLink() override { stop(); }

  [[nodiscard]] LinkLimits limits() const override;
  [[nodiscard]] std::string peer_name() const override { return stream_.peer().to_string(); }
  [[nodiscard]] std::optional<os::IpAddress> local_address() const override {
    return stream_.local();
  }
  [[nodiscard]] bool authenticates() const override { return true; }
  Posted send(WorkId id, const Frame& frame) override;
  void drop_work() override;
  void close() override;

  /// For a link of Links::unsent.
  void submit();
  /// For a link of Links::due.
  void report();
  /// For a hot link; whether anything happened.
  bool poll();
  /// For a hot link: whether it moved no byte since this was last asked.
  bool was_idle() { return !std::exchange(worked_, false); }
  /// Leaves a hot link to the epoll set; false if that made it fail.
  bool cool();

 private:
  void on_ready(std::uint32_t events) override;
  void finish_connecting();
  void prove();
  void open();
  void report_finished();
  bool receive();
  void flush();
  void consider_heating();
  void watch();
  void fail(Error error);
  void stop();

  Links& links_;
  LinkEvents& sink_;
  Stream stream_;
  std::optional<os::ForkHook> fork_hook_{os::close_in_child(stream_.fd())};
  State state_;
  bool established_ = false;  // It has been open.
  bool refused_ = false;      // A post was given kBusy, so on_writable() is owed.
  bool blocked_ = false;      // The socket took less than we had.
  bool worked_ = false;
  int send_error_ = 0;        // Reported once all that has arrived is delivered.
  unsigned streak_ = 0;       // Events since the worker last slept,
  std::uint64_t sleeps_ = 0;  // which it had then done this often.
  os::IntrusiveList<TcpLink>::Entry hot_{this};
  os::IntrusiveList<TcpLink>::Entry unsent_{this};
  os::IntrusiveList<TcpLink>::Entry due_{this};
  Sender sender_;
  Receiver receiver_;
};

}  // namespace farblock::fabric::tcp
