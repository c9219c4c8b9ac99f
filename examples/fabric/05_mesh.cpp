// A mesh of N peers, each connected to every other by one worker. None knows an address beforehand:
// each leaves its worker's address in a shared, empty folder, as a job launcher would pass it on.
#include <algorithm>

#include "example.h"

using namespace farblock::fabric;
using namespace std::chrono_literals;

struct Peer : Handler {
  explicit Peer(std::uint32_t own_rank) : rank(own_rank), sum(own_rank) {}

  void on_connected(Endpoint& endpoint) override {
    must(endpoint.send_active(std::as_bytes(std::span(&rank, 1)), {}, {.silent = true}));
  }
  void on_message(Endpoint& endpoint, Message& message) override {
    std::uint32_t theirs = 0;
    if (message.header().size() != sizeof(theirs)) die("a peer sent something else");
    std::copy_n(message.header().begin(), sizeof(theirs), reinterpret_cast<std::byte*>(&theirs));
    sum += theirs;
    ++heard;
    endpoint.close();  // After our own message, which was posted before.
  }
  void on_error(Endpoint&, const farblock::Error& error) override { die(error.message); }
  void on_closed(Endpoint&) override { ++closed; }

  std::uint32_t rank;
  std::uint32_t sum;
  std::uint32_t heard = 0;
  std::uint32_t closed = 0;
};

void publish(const std::string& path, const std::string& address) {
  const std::string draft = path + ".new";
  std::FILE* file = std::fopen(draft.c_str(), "w");
  if (file == nullptr || std::fputs(address.c_str(), file) < 0 || std::fclose(file) != 0 ||
      std::rename(draft.c_str(), path.c_str()) != 0) {
    die("cannot write " + path);
  }
}

std::string look_up(const std::string& path, Worker& worker) {
  std::FILE* file = nullptr;
  while ((file = std::fopen(path.c_str(), "r")) == nullptr) worker.wait(20ms);
  std::string address(1 << 16, '\0');
  address.resize(std::fread(address.data(), 1, address.size(), file));
  std::fclose(file);
  return address;
}

int main(int argc, char** argv) {
  if (argc != 5) die("usage: 05_mesh SCHEME[://OWN_HOST] FOLDER PEERS RANK");
  const std::string folder = std::string(argv[2]) + "/";
  const std::uint32_t peers = std::strtoul(argv[3], nullptr, 10);
  Peer self(std::strtoul(argv[4], nullptr, 10));
  if (self.rank >= peers) die("RANK counts from 0, and is less than PEERS");

  const auto worker = must(Worker::create(must(Domain::open(argv[1]))));
  const Listener listener =
      must(worker->listen({.on_request = [&](Request request) { must(request.accept(self)); }}));
  publish(folder + std::to_string(self.rank), listener.address());
  // Each pair needs one connection: the higher rank makes it.
  for (std::uint32_t lower = 0; lower < self.rank; ++lower) {
    must(worker->connect(look_up(folder + std::to_string(lower), *worker), self));
  }
  while (self.closed < peers - 1) worker->wait(1s);
  std::printf("peer %u heard from %u others; the ranks add up to %u\n", self.rank, self.heard,
              self.sum);
}
