// Stands between a client and its listener, on loopback or a Unix socket, and tampers with all that
// they share: bytes on `tcp`, and on `shm` notes, descriptors and the rings.
#pragma once

#include <array>
#include <deque>
#include <optional>
#include <string>

#include "fuzz/input.h"
#include "os/memory/mapping.h"
#include "os/socket/socket.h"

namespace farblock::fuzz {

class Wire {
 public:
  explicit Wire(const std::string& listener_address);

  /// For the client.
  [[nodiscard]] const std::string& address() const { return address_; }
  /// Passes on all that has been sent; whether there was anything.
  bool pump();
  void tamper(Input& input);
  /// The head of what the client (0) or the listener (1) has just sent.
  void damage_latest(std::size_t sender, Input& input);
  /// Writes into the memory that the two ends share, if they do.
  void scribble(Input& input);
  /// Ends the connection, remembers what it carried, and is ready for another.
  void cut();

 private:
  struct Packet {
    Buffer bytes;
    std::vector<os::Fd> fds;
  };
  struct End {
    os::Fd socket;
    std::deque<Packet> sent;  // By it, and not yet passed on.
    bool hung_up = false;
  };

  void accept();
  bool collect(End& from);
  bool pass_on(End& from, std::size_t most_packets);
  Packet invent(Input& input);
  void replay_ring(Input& input);
  End& opposite(const End& end) { return ends_[&end == ends_.data() ? 1 : 0]; }

  std::string listener_path_;  // Empty on tcp.
  std::uint16_t listener_port_ = 0;
  std::string address_;
  os::Fd tcp_proxy_;
  std::optional<os::UnixListener> shm_proxy_;
  std::array<End, 2> ends_;  // The client's first.
  bool accepted_ = false;
  std::vector<Buffer> history_;
  os::Mapping shared_;
  os::Mapping shared_before_;
};

}  // namespace farblock::fuzz
