// Peers with no fabric above them, which say only what a test has them say: bare sockets on tcp and
// shm, and the provider's links on the others. That is where each carries its proof of a key.
#pragma once

#include <deque>
#include <memory>

#include "fabric/fixture.h"
#include "fabric/provider.h"

namespace farblock::fabric {

/// One read of a socket, or one frame.
struct Packet {
  std::string head;
  std::string payload;
  std::shared_ptr<std::vector<os::Fd>> fds = std::make_shared<std::vector<os::Fd>>();
};

class BarePeer {
 public:
  virtual ~BarePeer() = default;
  /// Sends what is in `unsent`, as far as it can, and takes what has come.
  virtual void poll() = 0;

  std::deque<Packet> unsent;
  std::vector<Packet> heard;
  bool closed = false;  ///< By the other end.
};

/// Owns its peers.
class BareNetwork {
 public:
  /// `address` is the test's parameter.
  explicit BareNetwork(const std::string& address);
  ~BareNetwork();

  BarePeer& dial(const std::string& address);
  /// Where callers reach us. Each is added to `callers`.
  std::string listen();
  void poll();

  std::vector<BarePeer*> callers;

 private:
  std::string address_;
  std::string scheme_;
  test::Scratch scratch_;
  std::unique_ptr<ProviderDomain> domain_;
  std::unique_ptr<ProviderWorker> worker_;
  std::unique_ptr<ProviderListener> listener_;
  std::vector<std::unique_ptr<Incoming>> incoming_;
  std::shared_ptr<void> socket_owner_;
  int socket_ = -1;
  std::vector<std::unique_ptr<BarePeer>> peers_;
};

/// All the bytes, in order.
std::string joined(const std::vector<Packet>& packets);

/// Tests that choose the keys of both ends, and can stand between them.
class GuardedTest : public FabricTest {
 protected:
  void SetUp() override;
  void TearDown() override;

  /// Replaces the listener with one that has `ring`, and notes whom it turns away.
  void guard(ListenOptions options = {});
  void start_connect(Recorder& near, const std::optional<Key>& key,
                     const std::string& address = "");
  /// Connects the two, and gives the listener's name for the key.
  std::string authenticate(Recorder& near, Recorder& far, const std::optional<Key>& key);
  /// As run_until(), and polls the bare peers and the relay too.
  bool run_all_until(const std::function<bool()>& done);
  /// Has `client` connect to the listener by way of `near_tap` and `far_tap`.
  void start_connect_through_relay(const std::optional<Key>& key);
  void authenticate_through_relay(const std::optional<Key>& key);

  static constexpr std::string_view kPrivateData = "the name of a volume";

  const Key alice = key_number(1);
  const Key bob = key_number(2);
  KeyRing ring;
  std::vector<Errc> turned_away;
  std::optional<BareNetwork> bare;
  BarePeer* near_tap = nullptr;  ///< Hears the client.
  BarePeer* far_tap = nullptr;   ///< Hears the listener.
  /// May change, or add to, what is passed on to the listener.
  std::function<void(std::deque<Packet>&)> meddle;

 private:
  std::size_t passed_up_ = 0;
  std::size_t passed_down_ = 0;
};

}  // namespace farblock::fabric
