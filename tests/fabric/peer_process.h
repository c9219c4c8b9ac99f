// A peer in a process of its own, to be stopped and killed: this program, run again.
#pragma once

#include <sys/types.h>

#include "fabric/fixture.h"

namespace farblock::fabric {

/// The peer connects with the descriptor of a region of this size, filled with kPeerFill.
inline constexpr std::size_t kPeerRegionBytes = 64 * 1024;
inline constexpr unsigned char kPeerFill = 0x5a;

/// How many tickets the peer draws for Command::kDrawTickets.
inline std::size_t peer_tickets() { return scaled(2000, 20); }

/// An active message's header, with a region's descriptor as its payload. The peer carries it out
/// and then echoes the header.
enum class Command : char {
  kWriteOnce = 'w',     ///< Fill the region with kPeerFill.
  kWriteForEver = 'W',  ///< The same, over and over.
  kBorrow = 'b',
  kGiveBack = 'g',  ///< After filling it through the borrowed pointer.
  /// Add 1 to the region's first word, and set the byte at 8 + its old value to kPeerFill. The echo
  /// comes after the first of these.
  kDrawTickets = 't',
};

enum class Namespaces : std::uint8_t { kOurs, kItsOwn };

/// What main() does when the program is run as a peer; nothing if it is not.
std::optional<int> run_as_peer(std::span<char*> arguments);

/// Its `server` is connected to a peer process, which ends with the test.
class PeerProcessTest : public FabricTest {
 protected:
  void TearDown() override { kill_peer(); }

  /// False if the system forbids new namespaces.
  bool start_peer(const EndpointOptions& options = {}, Namespaces namespaces = Namespaces::kOurs);
  /// Waits for the echo.
  void command(Command what, const Region& region);
  void stop_peer() const;
  void resume_peer() const;
  void kill_peer();

  RemoteRegion peer_region;

 private:
  pid_t pid_ = 0;
};

}  // namespace farblock::fabric
