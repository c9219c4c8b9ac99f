// The fabric's provider interface, over the simulated network.
#include <algorithm>
#include <cstring>

#include "fabric/setup/providers.h"
#include "simulation/network.h"

namespace farblock::simulation {
namespace {

using fabric::LinkEvents;
using fabric::Posted;
using fabric::Slice;
using fabric::WorkId;
using Blob = std::vector<std::byte>;

Blob gather(std::span<const Slice> slices) {
  Blob bytes;
  for (const Slice& slice : slices)
    bytes.insert(bytes.end(), slice.data, slice.data + slice.size_bytes);
  return bytes;
}

void scatter(const std::byte* source, std::span<const Slice> slices) {
  for (const Slice& slice : slices) {
    std::memcpy(slice.data, source, slice.size_bytes);
    source += slice.size_bytes;
  }
}

// The clients' memory lasts as long as the run, so it needs no revoking.
struct SimRegistration final : fabric::Registration {
  std::span<std::byte> memory;
};

struct SimImport final : fabric::Import {
  SimImport(std::byte* memory, Socket& exporter, bool mapped)
      : start(memory), owner(exporter), lends(mapped) {}

  std::byte* hold() override {
    if (!lends || owner.closed) return nullptr;
    ++owner.holds;
    return start;
  }
  bool release() override {
    if (--owner.holds == 0 && owner.closed) owner.process->stir();
    return true;
  }

  std::byte* const start;
  Socket& owner;
  const bool lends;
};

class SimLink final : public fabric::Link {
 public:
  SimLink(Network& network, Socket& socket, LinkEvents& sink, std::vector<SimLink*>& links)
      : network_(network), socket_(socket), sink_(sink), links_(links) {
    links_.push_back(this);
  }
  ~SimLink() override {
    network_.close(socket_);
    std::erase(links_, this);
  }

  [[nodiscard]] fabric::LinkLimits limits() const override {
    return {.one_sided = network_.transport != Transport::kTcp};
  }
  [[nodiscard]] std::string peer_name() const override { return "a peer"; }

  Posted send(WorkId /*id*/, const fabric::Frame& frame) override {
    if (!network_.has_room(socket_)) return Posted::kBusy;
    Blob joined(frame.head.begin(), frame.head.end());
    joined.insert(joined.end(), frame.body.begin(), frame.body.end());
    Socket::Event arrival = [head = std::move(joined), payload = gather(frame.payload)](
                                LinkEvents& sink) { sink.on_frame(head, payload); };
    network_.transmit(socket_, [&to = *socket_.peer, event = std::move(arrival)]() mutable {
      to.raise(std::move(event));
    });
    return Posted::kDone;
  }

  Posted write(WorkId id, const fabric::Transfer& transfer) override {
    if (!can_reach()) return Posted::kBusy;
    std::byte* const remote = address_of(transfer);
    const Blob data = gather(transfer.local);
    const auto land = [remote, data] { std::memcpy(remote, data.data(), data.size()); };
    if (network_.transport == Transport::kShm) {
      land();
      return Posted::kDone;
    }
    return round_trip(id, land, [&world = network_.world, data, local = copy_of(transfer)] {
      if (gather(local) != data) world.violate("a fabric write's source changed before its end");
    });
  }

  Posted read(WorkId id, const fabric::Transfer& transfer) override {
    if (!can_reach()) return Posted::kBusy;
    const std::byte* const remote = address_of(transfer);
    if (network_.transport == Transport::kShm) {
      scatter(remote, transfer.local);
      return Posted::kDone;
    }
    const auto data = std::make_shared<Blob>(transfer.size_bytes);
    return round_trip(
        id, [remote, data] { std::memcpy(data->data(), remote, data->size()); },
        [data, local = copy_of(transfer)] { scatter(data->data(), local); });
  }

  std::unique_ptr<fabric::Export> export_region(fabric::Registration& region) override {
    const std::size_t index = network_.exports.size();
    network_.exports.push_back(static_cast<SimRegistration&>(region).memory);
    auto exported = std::make_unique<fabric::Export>();
    exported->rkey.assign(bytes_of(index).begin(), bytes_of(index).end());
    return exported;
  }

  Result<std::unique_ptr<fabric::Import>> import_region(Bytes key, std::uint64_t /*size_bytes*/,
                                                        fabric::Access /*access*/) override {
    return std::unique_ptr<fabric::Import>(
        new SimImport(network_.exports.at(take<std::size_t>(key).value()).data(), *socket_.peer,
                      network_.transport == Transport::kShm));
  }

  void close() override {
    network_.close(socket_);
    state_ = State::kDraining;
    socket_.process->stir();
  }

  bool poll() {
    if (state_ == State::kDraining && (socket_.holds == 0 || !socket_.process->alive())) {
      state_ = State::kDrained;
      sink_.on_drained();
      return true;
    }
    if (state_ != State::kInUse || socket_.events.empty()) return false;
    for (const Socket::Event& event : std::exchange(socket_.events, {})) event(sink_);
    return true;
  }

 private:
  enum class State : std::uint8_t { kInUse, kDraining, kDrained };

  static std::byte* address_of(const fabric::Transfer& transfer) {
    return static_cast<SimImport*>(transfer.region)->start + transfer.offset_bytes;
  }
  static std::vector<Slice> copy_of(const fabric::Transfer& transfer) {
    return {transfer.local.begin(), transfer.local.end()};
  }

  bool can_reach() {
    if (network_.transport != Transport::kShm) return network_.has_room(socket_);
    if (socket_.peer->closed) sink_.on_failed({Errc::kDisconnected, "the peer has revoked it"});
    return !socket_.closed && !socket_.peer->closed;
  }

  Posted round_trip(WorkId id, const Socket::Packet& there, const Socket::Packet& back) {
    network_.transmit(socket_, [&network = network_, &near = socket_, id, there, back] {
      there();
      network.transmit(*near.peer, [&near, id, back] {
        back();
        near.raise([id](LinkEvents& sink) { sink.on_done(id); });
      });
    });
    return Posted::kPending;
  }

  Network& network_;
  Socket& socket_;
  LinkEvents& sink_;
  std::vector<SimLink*>& links_;
  State state_ = State::kInUse;
};

struct SimIncoming final : fabric::Incoming {
  SimIncoming(Network& of, Socket& arrived) : network(of), socket(&arrived) {}
  ~SimIncoming() override {
    if (socket != nullptr) network.close(*socket);
  }

  Network& network;
  Socket* socket;  // Null once it is adopted.
};

struct SimListener final : fabric::ProviderListener {
  SimListener(Network& of, Process& process, fabric::OnIncoming callback, SimListener*& owners)
      : network(of), on_incoming(std::move(callback)), slot(owners) {
    slot = this;
    network.listener = [this, &process](Socket& socket) {
      socket.process = &process;
      backlog.push_back(std::make_unique<SimIncoming>(network, socket));
      process.stir();
    };
  }
  ~SimListener() override {
    network.listener = nullptr;
    slot = nullptr;
  }

  [[nodiscard]] fabric::ProviderAddress address() const override { return {.path = "target"}; }
  bool poll() {
    const bool any = !backlog.empty();
    for (auto& incoming : std::exchange(backlog, {})) on_incoming(std::move(incoming));
    return any;
  }

  Network& network;
  const fabric::OnIncoming on_incoming;
  SimListener*& slot;
  std::vector<std::unique_ptr<SimIncoming>> backlog;
};

class SimWorker final : public fabric::ProviderWorker {
 public:
  SimWorker(Network& network, Process& process) : network_(network), process_(process) {}

  Result<std::unique_ptr<fabric::ProviderListener>> listen(
      const fabric::ProviderAddress& /*place*/, fabric::OnIncoming on_incoming) override {
    return std::unique_ptr<fabric::ProviderListener>(
        new SimListener(network_, process_, std::move(on_incoming), listener_));
  }

  Result<std::unique_ptr<fabric::Link>> connect(const fabric::ProviderAddress& /*place*/,
                                                const std::optional<os::IpAddress>& /*source*/,
                                                LinkEvents& sink) override {
    return link_on(network_.connect(process_), sink);
  }

  Result<std::unique_ptr<fabric::Link>> adopt(std::unique_ptr<fabric::Incoming> incoming,
                                              LinkEvents& sink) override {
    return link_on(*std::exchange(static_cast<SimIncoming&>(*incoming).socket, nullptr), sink);
  }

  void submit() override {}
  bool poll() override {
    bool worked = listener_ != nullptr && listener_->poll();
    for (std::size_t i = 0; i < links_.size(); ++i) worked |= links_[i]->poll();  // It may grow.
    if (worked) process_.stir();
    return worked;
  }
  bool arm() override { return true; }
  [[nodiscard]] int fd() const override { return network_.never_readable.fd(); }
  [[nodiscard]] TimePoint now() const override { return network_.world.now(); }

 private:
  std::unique_ptr<fabric::Link> link_on(Socket& socket, LinkEvents& sink) {
    return std::make_unique<SimLink>(network_, socket, sink, links_);
  }

  Network& network_;
  Process& process_;
  SimListener* listener_ = nullptr;
  std::vector<SimLink*> links_;
};

class SimDomain final : public fabric::ProviderDomain {
 public:
  SimDomain(Network& network, Process& process) : network_(network), process_(process) {}

  Result<std::unique_ptr<fabric::ProviderWorker>> create_worker() override {
    return std::unique_ptr<fabric::ProviderWorker>(new SimWorker(network_, process_));
  }

  Result<std::unique_ptr<fabric::Registration>> register_memory(
      std::span<std::byte> memory, const fabric::RegionOptions& /*options*/) override {
    auto registration = std::make_unique<SimRegistration>();
    registration->memory = memory;
    return std::unique_ptr<fabric::Registration>(std::move(registration));
  }

 private:
  Network& network_;
  Process& process_;
};

}  // namespace

fabric::Domain Network::open_domain(Process& process) {
  return fabric::make_domain("tcp", std::make_unique<SimDomain>(*this, process));
}

}  // namespace farblock::simulation
