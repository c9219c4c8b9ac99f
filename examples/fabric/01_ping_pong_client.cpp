// Ping-pong, the client: sends each answer back until the count has reached 100.
#include <farblock/fabric_session.h>

#include "example.h"

using namespace farblock::fabric;

int main(int argc, char** argv) {
  if (argc != 2) die("usage: 01_ping_pong_client ADDRESS");
  std::uint64_t ping = 0;
  std::uint64_t pong = 0;
  int round_trips = 0;
  const Domain domain = must(Domain::open(argv[1]));
  ClientSession client = must(ClientSession::create(domain));

  SessionHandlers& on = client.handlers();
  on.after_connect = [&](Endpoint& channel) { must(channel.send(Slice(&ping, sizeof(ping)))); };
  on.send_done = [&](const Event& event) {
    must(event.channel.receive(Slice(&pong, sizeof(pong))));
  };
  on.message_received = [&](const Event& event) {
    ++round_trips;
    if (pong >= 100) return event.channel.close();
    ping = pong;
    must(event.channel.send(Slice(&ping, sizeof(ping))));
  };

  must(client.connect(argv[1]));
  must(client.run());  // Until its last channel has closed.
  std::printf("counted to %d in %d round trips\n", static_cast<int>(pong), round_trips);
}
