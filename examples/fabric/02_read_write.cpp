// Read and write: the client reads a text from the server's memory and writes it back in capitals,
// while the server's program sleeps. The client makes blocking calls, which any thread could.
#include <farblock/fabric_pool.h>
#include <farblock/fabric_session.h>

#include <cctype>

#include "example.h"

using namespace farblock::fabric;

void serve(const Domain& domain, const char* address, std::string text) {
  // Any memory will do. Its descriptor travels as the connection's private data.
  Region region = must(domain.register_memory(std::as_writable_bytes(std::span(text)),
                                              {.access = Access::kReadWrite}));
  const RemoteRegion::Descriptor descriptor = region.remote().serialize();
  ServerSession server = must(ServerSession::listen(domain, address, {.private_data = descriptor}));
  server.handlers().disconnected = [&](Endpoint&) { server.close(); };
  must(server.start());
  announce(server.address());
  must(server.join());
  must(region.withdraw());
  std::printf("%s\n", text.c_str());
}

void use(const Domain& domain, const char* address) {
  const WorkerPool pool = must(WorkerPool::create(domain));
  const SharedEndpoint server = must(pool.connect(address));
  const RemoteRegion remote = must(RemoteRegion::parse(server.peer_data()));
  const Region buffer = must(domain.allocate(remote.size_bytes));

  must(server.read(buffer.slice(), remote, 0).wait().status);
  const std::span text(reinterpret_cast<unsigned char*>(buffer.data()), buffer.size_bytes());
  std::printf("%.*s\n", static_cast<int>(text.size()), text.data());
  for (unsigned char& letter : text) letter = std::toupper(letter);

  // A write's completion frees its buffer. It takes the flush's to prove that the data is there.
  const Pending write = server.write(buffer.slice(), remote, 0);
  must(server.flush().wait().status);
}

int main(int argc, char** argv) {
  const std::string_view role = argc > 1 ? argv[1] : "";
  if (role == "server" && argc == 4) {
    serve(must(Domain::open(argv[2])), argv[2], argv[3]);
  } else if (role == "client" && argc == 3) {
    use(must(Domain::open(argv[2])), argv[2]);
  } else {
    die("usage: 02_read_write server ADDRESS TEXT | client ADDRESS");
  }
}
