// A server on several threads. Each client reserves slots in the server's table with an atomic,
// fills them with one batch, and asks a handler to put them in capitals. It reads them back with
// another batch.
#include <farblock/fabric_pool.h>

#include <cctype>
#include <condition_variable>
#include <cstring>
#include <future>
#include <stdexcept>
#include <utility>

#include "example.h"

using namespace farblock::fabric;

// The table starts with a word that counts the reserved slots.
constexpr std::size_t kSlots = 1024;
constexpr std::size_t kSlotBytes = 64;
std::size_t offset_of(std::uint64_t slot) { return (1 + slot) * kSlotBytes; }

/// The header of a client's request.
struct Slots {
  std::uint64_t first;
  std::uint64_t count;
};

struct Shared {
  Region table;
  std::mutex mutex{};
  std::condition_variable changed{};
  int clients_gone = 0;
  std::size_t words = 0;
};

/// One for each client, so its own members need no lock.
class Capitaliser : public PoolHandler {
 public:
  explicit Capitaliser(Shared& shared) : shared_(shared) {}

  void on_message(const SharedEndpoint& client, PoolMessage message) override {
    // An exception ends this client's connection, and no other.
    Slots slots{};
    if (message.header().size() != sizeof(slots)) throw std::runtime_error("a malformed request");
    std::memcpy(&slots, message.header().data(), sizeof(slots));
    if (slots.first > kSlots || slots.count > kSlots - slots.first) {
      throw std::runtime_error("no such slots");
    }
    auto* const start = reinterpret_cast<unsigned char*>(shared_.table.data());
    for (auto& letter : std::span(start + offset_of(slots.first), slots.count * kSlotBytes)) {
      letter = std::toupper(letter);
    }
    words_ += slots.count;
    if (client.send_active_copy(message.header()) != farblock::Errc::kOk) client.abort();
  }

  void on_closed(const SharedEndpoint&) override {
    const std::lock_guard lock(shared_.mutex);
    shared_.words += words_;
    ++shared_.clients_gone;
    shared_.changed.notify_one();
  }

 private:
  Shared& shared_;
  std::uint64_t words_ = 0;
};

void serve(const Domain& domain, const char* address, int clients) {
  Shared shared{must(domain.allocate(offset_of(kSlots), Access::kReadWrite))};
  const RemoteRegion::Descriptor descriptor = shared.table.remote().serialize();
  const WorkerPool pool = must(WorkerPool::create(domain, {.workers = 2}));
  const auto on_request = [&](const Request&) { return std::make_shared<Capitaliser>(shared); };
  const PoolServer server = must(pool.serve(address, {on_request, {.private_data = descriptor}}));
  announce(server.address());
  std::unique_lock lock(shared.mutex);
  shared.changed.wait(lock, [&] { return shared.clients_gone >= clients; });
  std::printf("changed %zu words\n", shared.words);
}

/// Tells the client's main thread whether its one request was answered.
struct Answer : PoolHandler {
  void on_message(const SharedEndpoint&, PoolMessage) override { settle(true); }
  void on_closed(const SharedEndpoint&) override { settle(false); }
  void settle(bool answered) {
    if (!std::exchange(settled, true)) came.set_value(answered);
  }

  std::promise<bool> came;
  bool settled = false;
};

void use(const Domain& domain, const char* address, std::span<char*> words) {
  const auto answer = std::make_shared<Answer>();
  std::future<bool> answered = answer->came.get_future();
  const WorkerPool pool = must(WorkerPool::create(domain));
  const SharedEndpoint server = must(pool.connect_with_handler(address, answer));
  const RemoteRegion table = must(RemoteRegion::parse(server.peer_data()));

  // No two clients get the same old value, so none share a slot.
  const Completion reserved = server.fetch_add(table, 0, words.size()).wait();
  must(reserved.status);
  const Slots slots{reserved.old_value, words.size()};

  const Region buffer = must(domain.allocate(words.size() * kSlotBytes));
  std::vector<BatchRange> ranges;
  for (std::size_t index = 0; index < words.size(); ++index) {
    const Slice room = buffer.slice(index * kSlotBytes, strnlen(words[index], kSlotBytes));
    std::memcpy(room.data, words[index], room.size_bytes);
    ranges.push_back({room, &table, offset_of(slots.first + index)});
  }
  must(server.write_batch(ranges).wait().status);
  must(server.send_active_copy(std::as_bytes(std::span(&slots, 1))));  // It follows the writes.
  if (!answered.get()) die("the server did not answer");

  must(server.read_batch(ranges).wait().status);
  for (const BatchRange& range : ranges) {
    std::printf("%.*s\n", static_cast<int>(range.local.size_bytes),
                reinterpret_cast<const char*>(range.local.data));
  }
}

int main(int argc, char** argv) {
  const std::string_view role = argc > 1 ? argv[1] : "";
  if (role == "server" && argc == 4 && std::atoi(argv[3]) > 0) {
    serve(must(Domain::open(argv[2])), argv[2], std::atoi(argv[3]));
  } else if (role == "client" && argc > 3) {
    use(must(Domain::open(argv[2])), argv[2], {argv + 3, argv + argc});
  } else {
    die("usage: 07_threaded_server server ADDRESS CLIENTS | client ADDRESS WORD...");
  }
}
