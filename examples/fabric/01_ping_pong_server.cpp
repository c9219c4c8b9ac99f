// Ping-pong, the server: answers each number that one client sends with the next.
#include <farblock/fabric_session.h>

#include "example.h"

using namespace farblock::fabric;

int main(int argc, char** argv) {
  if (argc != 2) die("usage: 01_ping_pong_server ADDRESS");
  std::uint64_t ping = 0;
  std::uint64_t pong = 0;
  const Domain domain = must(Domain::open(argv[1]));
  ServerSession server = must(ServerSession::listen(domain, argv[1]));

  SessionHandlers& on = server.handlers();
  on.after_connect = [&](Endpoint& channel) { must(channel.receive(Slice(&ping, sizeof(ping)))); };
  on.message_received = [&](const Event& event) {
    pong = ping + 1;
    must(event.channel.send(Slice(&pong, sizeof(pong))));
  };
  // `pong` is borrowed until its send is done. A ping that comes sooner waits for this receive,
  // which is refused if the client has left.
  on.send_done = [&](const Event& event) {
    (void)event.channel.receive(Slice(&ping, sizeof(ping)));
  };
  on.error = [](Endpoint&, const farblock::Error& error) { die(error.message); };
  on.disconnected = [&](Endpoint&) { server.stop(); };

  announce(server.address());
  must(server.run());
}
