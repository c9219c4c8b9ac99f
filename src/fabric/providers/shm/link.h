// One shm connection, and what the links of a worker share.
#pragma once

#include <optional>

#include "fabric/providers/shm/region.h"
#include "fabric/providers/shm/ring.h"
#include "fabric/providers/socket_set.h"

namespace farblock::fabric::shm {

class ShmLink;

/// The rings of *hot* links are read at every poll. The others have asked their peers for a bell.
struct Links {
  SocketSet sockets;
  Counters& counters;
  os::IntrusiveList<ShmLink> hot;
  os::IntrusiveList<ShmLink> unsubmitted;
  std::size_t count = 0;
  std::size_t hot_count = 0;
  bool look_soon = false;  ///< The next poll should look at the sockets.
};

class ShmLink final : public Link, private SocketSet::Member {
 public:
  /// Without memory, `channel` is waiting for the peer's proof or hello.
  static Result<std::unique_ptr<Link>> start(Links& links, std::shared_ptr<Channel> channel,
                                             LinkEvents& sink);
  ~ShmLink() override;

  [[nodiscard]] LinkLimits limits() const override;
  [[nodiscard]] std::string peer_name() const override;
  [[nodiscard]] bool authenticates() const override { return true; }
  Posted send(WorkId id, const Frame& frame) override;
  Posted write(WorkId id, const Transfer& transfer) override;
  Posted read(WorkId id, const Transfer& transfer) override;
  Posted write_word(WorkId id, Import& region, std::uint64_t offset_bytes,
                    std::uint64_t word) override;
  std::unique_ptr<Export> export_region(Registration& region) override;
  Result<std::unique_ptr<Import>> import_region(Bytes key, std::uint64_t size_bytes,
                                                Access access) override;
  void close() override;

  /// For a link of Links::unsubmitted: clears its marks, and wakes the peer.
  void submit();
  /// For a hot link; whether anything happened.
  bool poll();
  /// For a hot link: asks for a bell, until the next poll(). False if there is work now.
  bool doze();
  /// For a hot link: leaves the hot ones if it has done nothing since this was last asked.
  void cool_if_idle();

 private:
  enum class State : std::uint8_t { kGreeting, kOpen, kFailed, kClosing, kDrained };

  struct ReceivedFd {
    std::uint32_t id;
    os::Fd fd;
  };

  ShmLink(Links& links, std::shared_ptr<Channel> channel, LinkEvents& sink);
  void open();
  void heat();
  void cool();
  void fail(Error error);
  void fail_for_missing_page(const Import& region);
  [[nodiscard]] bool peer_ended() const { return hung_up_ || channel_->peer_closed(); }
  [[nodiscard]] bool is_drained() const { return hung_up_ || !channel_->is_marked(); }
  bool poll_open();
  bool receive();
  Posted refuse();
  Posted refuse_access(const Import& region);

  std::byte* begin_access(Import& region);
  Posted end_access(Import& region, std::size_t size_bytes, std::uint64_t& counter);

  // In notes.cpp.
  void on_ready(std::uint32_t events) override;
  enum class Read : std::uint8_t { kNothing, kBell, kOther };
  Read read_note();
  Result<> take_note(Bytes bytes, std::vector<os::Fd>& fds);
  Result<> take_hello(std::uint32_t version, const std::vector<os::Fd>& fds);
  Result<> follow(const ProofOutcome& outcome);
  Result<> take_proof(Bytes message);
  os::Fd take_fd(std::uint32_t id);

  Links& links_;
  LinkEvents& sink_;
  std::shared_ptr<Channel> channel_;
  State state_ = State::kGreeting;
  bool refused_ = false;  // A post was given kBusy, so on_writable() is owed.
  bool dozing_ = false;
  bool hung_up_ = false;
  bool worked_ = false;
  std::uint32_t owed_wakes_ = 0;  // For submit().
  std::uint32_t last_grant_id_ = 0;
  os::IntrusiveList<ShmLink>::Entry hot_{this};
  os::IntrusiveList<ShmLink>::Entry unsubmitted_{this};
  os::IntrusiveList<ShmImport> batch_;
  std::optional<RingReader> reader_;
  std::optional<RingWriter> writer_;
  std::vector<ReceivedFd> received_fds_;  // Whose keys have not come yet, oldest first.
};

/// The process at the other end of a Unix socket. Its id is 0 if it is outside our PID namespace.
ucred credentials_of(int socket);

}  // namespace farblock::fabric::shm
