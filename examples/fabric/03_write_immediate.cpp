// Write with immediate: the client writes each word into a slot of the server's memory, and the
// immediate tells the server which slot is full. No receive is needed.
#include <farblock/fabric_pool.h>
#include <farblock/fabric_session.h>

#include <cstring>

#include "example.h"

using namespace farblock::fabric;

constexpr std::uint32_t kSlots = 64;
constexpr std::size_t kSlotBytes = 256;

void serve(const Domain& domain, const char* address) {
  const Region slots = must(domain.allocate(kSlots * kSlotBytes, Access::kWrite));
  const RemoteRegion::Descriptor descriptor = slots.remote().serialize();
  ServerSession server = must(ServerSession::listen(domain, address, {.private_data = descriptor}));
  server.handlers().immediate_received = [&](const Event& event) {
    // Both numbers come from the peer.
    if (event.immediate >= kSlots || event.size_bytes > kSlotBytes) return event.channel.abort();
    std::printf("slot %u: %.*s\n", event.immediate, static_cast<int>(event.size_bytes),
                reinterpret_cast<const char*>(slots.data() + event.immediate * kSlotBytes));
  };
  server.handlers().disconnected = [&](Endpoint&) { server.close(); };
  announce(server.address());
  must(server.run());
}

void use(const Domain& domain, const char* address, std::span<char*> words) {
  const BufferPool buffers = must(BufferPool::create(domain, kSlots, kSlotBytes));
  ClientSession client = must(ClientSession::create(domain));
  client.handlers().after_connect = [&](Endpoint& channel) {
    const RemoteRegion slots = must(RemoteRegion::parse(channel.peer_data()));
    std::uint32_t slot = 0;
    for (const char* word : words) {
      const std::optional<std::uint32_t> index = buffers.take();
      if (!index) die("too many words");
      const Slice buffer = buffers.slice(*index, strnlen(word, kSlotBytes));
      std::memcpy(buffer.data, word, buffer.size_bytes);
      must(channel.write_with_immediate(buffer, slots, slot * kSlotBytes, slot,
                                        {.context = *index}));
      ++slot;
    }
    channel.close();  // What was posted still finishes.
  };
  client.handlers().write_done = [&](const Event& event) {
    must(buffers.give_back(event.context));
  };
  must(client.connect(address));
  must(client.run());
}

int main(int argc, char** argv) {
  const std::string_view role = argc > 1 ? argv[1] : "";
  if (role == "server" && argc == 3) {
    serve(must(Domain::open(argv[2])), argv[2]);
  } else if (role == "client" && argc > 3) {
    use(must(Domain::open(argv[2])), argv[2], std::span(argv + 3, argv + argc));
  } else {
    die("usage: 03_write_immediate server ADDRESS | client ADDRESS WORD...");
  }
}
