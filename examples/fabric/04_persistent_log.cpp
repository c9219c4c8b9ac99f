// A persistent log that survives a kill of either side. The client appends lines to a file on the
// server, which starts with the tail: how many bytes of lines there are. The tail moves only when
// its lines are durable, so whatever lies before it is whole.
#include <endian.h>
#include <farblock/fabric_session.h>

#include <cstring>

#include "example.h"

using namespace farblock::fabric;

constexpr std::size_t kLogBytes = 1 << 20;
constexpr std::size_t kLinesAt = 4096;

void serve(const Domain& domain, const char* address, const char* path) {
  const Region log = must(domain.map_file(path, kLogBytes, Access::kReadWrite));
  if (!log.remote().persistent) die("the file lives in RAM; put it on a disk");
  const RemoteRegion::Descriptor descriptor = log.remote().serialize();
  ServerSession server = must(ServerSession::listen(domain, address, {.private_data = descriptor}));
  // One writer at a time. Once it is disconnected, no write of its can land any more.
  bool taken = false;
  server.handlers().before_connect = [&](Handshake&) -> farblock::Result<> {
    if (!std::exchange(taken, true)) return {};
    return tl::unexpected(farblock::Error{farblock::Errc::kBusy, "the log has a writer"});
  };
  server.handlers().disconnected = [&](Endpoint&) { taken = false; };
  announce(server.address());
  must(server.run());
}

void append(const Domain& domain, const char* address, std::span<char*> lines) {
  const Region buffer = must(domain.allocate(4096));
  const Region newline = must(domain.allocate(1));
  *newline.data() = std::byte{'\n'};
  RemoteRegion log;
  std::uint64_t tail = 0;

  // Five operations and one completion, which proves that all succeeded and are durable.
  const auto append_next = [&](Endpoint& channel) {
    if (lines.empty()) return channel.close();
    const std::size_t size = strnlen(lines.front(), buffer.size_bytes());
    std::memcpy(buffer.data(), lines.front(), size);
    const Post silent{.silent = true};
    must(channel.write(buffer.slice(0, size), log, kLinesAt + tail, silent));
    must(channel.write(newline.slice(), log, kLinesAt + tail + size, silent));
    must(channel.flush_persistent(log, kLinesAt + tail, size + 1, silent));
    tail += size + 1;
    must(channel.atomic_write(tail, log, 0, silent));  // Starts when the flush has succeeded.
    must(channel.flush_persistent(log, 0, sizeof(tail)));
  };

  ClientSession client = must(ClientSession::create(domain));
  SessionHandlers& on = client.handlers();
  on.after_connect = [&](Endpoint& channel) {
    log = must(RemoteRegion::parse(channel.peer_data()));
    must(channel.read(buffer.slice(0, sizeof(tail)), log, 0));
  };
  on.read_done = [&](const Event& event) {
    std::memcpy(&tail, buffer.data(), sizeof(tail));
    tail = le64toh(tail);
    append_next(event.channel);
  };
  on.flush_done = [&](const Event& event) {
    std::printf("durable: %s\n", lines.front());
    std::fflush(stdout);
    lines = lines.subspan(1);
    append_next(event.channel);
  };
  must(client.connect(address));
  must(client.run());
  if (!lines.empty()) die("the server closed the connection");
}

int main(int argc, char** argv) {
  const std::string_view role = argc > 1 ? argv[1] : "";
  if (role == "server" && argc == 4) {
    serve(must(Domain::open(argv[2])), argv[2], argv[3]);
  } else if (role == "client" && argc > 3) {
    append(must(Domain::open(argv[2])), argv[2], std::span(argv + 3, argv + argc));
  } else {
    die("usage: 04_persistent_log server ADDRESS FILE | client ADDRESS LINE...");
  }
}
