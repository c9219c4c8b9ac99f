// Choosing the clients and the faults of a run.
#include "simulation/scenario.h"

#include <algorithm>

#include "simulation/client.h"
#include "simulation/server.h"

namespace farblock::simulation {
namespace {

constexpr std::size_t kRounds = 10;
constexpr std::size_t kMostClients = 3;
constexpr std::size_t kLargestBurst = 10;
// Faults strike within this, while a burst or an attach is under way.
constexpr Duration kBurstTakes = 2ms;
// Without a deadline, a queue whose link has died in silence waits 30 s.
constexpr Duration kHang = 100s;

class Scenario {
 public:
  Scenario(std::uint64_t seed, bool traced)
      : world_(seed, traced),
        model_(world_, world_.one_in(6)),
        network_(world_, static_cast<Transport>(world_.below(3))),
        server_(network_, model_),
        seats_(1 + world_.below(kMostClients)) {
    world_.trace("transport {}, shared {}", static_cast<int>(network_.transport), model_.shared);
    choose_faults();
  }

  Outcome run() {
    for (std::size_t round = 0; round < kRounds; ++round) play_round();
    expect_recovery();
    for (Client& client : clients_) client.kill();
    if (!world_.run(kHang, [this] { return server_.empty(); })) {
      world_.violate("the target kept something of its dead clients");
    }
    for (Client& client : clients_) client.check_idle_buffers();
    return {world_.violation(), world_.digest(), model_.tally};
  }

 private:
  struct Fault {
    const char* name;
    std::function<void()> strike;
  };

  // Each run has only some kinds, so that each kind also occurs often and on its own.
  void choose_faults() {
    const std::vector<Fault> all = {
        {"a connection stalls", [this] { network_.stall_one(); }},
        {"a connection breaks", [this] { network_.break_one(); }},
        {"a partition", [this] { partition(anyone()); }},
        {"a client pauses", [this] { anyone().process().pause(); }},
        {"a client is killed", [this] { anyone().kill(); }},
        {"a bridge switches", [this] { anyone().switch_claim(); }},
        {"the target pauses", [this] { server_.pause(); }},
        {"the target is killed", [this] { server_.kill(); }},
        {"the target is stopped", [this] { server_.stop(); }},
        {"a power cut", [this] { server_.cut_power(); }},
        {"the volume grows", [this] { server_.grow(); }},
        {"the disk stalls", [this] { server_.disk.stall(); }},
        {"the next sync will fail", [this] { server_.disk.fails_next_sync = true; }},
        {"the next save will fail", [this] { server_.fails_next_save = true; }}};
    for (std::size_t count = 1 + world_.below(6); count > 0; --count) {
      faults_.push_back(all[world_.below(all.size())]);
    }
  }

  Client& anyone() { return *seats_[world_.below(seats_.size())]; }
  void partition(Client& client) { client.process().partitioned_until = world_.outage(); }

  void fill_seats() {
    for (Client*& seat : seats_) {
      if (seat != nullptr && seat->process().alive() && !seat->ended()) continue;
      const bool succeeds = seat != nullptr && seat->role() == Role::kBridge && !seat->ended();
      if (seat != nullptr) seat->kill();
      seat = succeeds
                 ? &clients_.emplace_back(network_, model_, seat->guest(), Role::kBridge, false)
                 : &newcomer();
    }
  }

  Client& newcomer() {
    constexpr std::array kRoles = {Role::kWriter, Role::kWriter, Role::kBridge, Role::kBridge,
                                   Role::kReader};
    const Role role = kRoles[world_.below(kRoles.size())];
    Guest& guest = guests_.emplace_back();
    guest.application.name = fmt::format("client{}", guests_.size());
    guest.application.has_deadline = world_.one_in(2);
    if (role != Role::kReader) model_.add_writer();
    return clients_.emplace_back(network_, model_, guest, role, world_.one_in(3));
  }

  void play_round() {
    fill_seats();
    for (Client* client : seats_) client->request(1 + world_.below(kLargestBurst));
    for (std::size_t count = world_.below(3); count > 0; --count) {
      world_.run(world_.up_to(kBurstTakes));
      const Fault& fault = faults_[world_.below(faults_.size())];
      world_.trace("FAULT: {}", fault.name);
      fault.strike();
    }
    // The next round may begin just as an outage ends, which is when clients attach again.
    if (world_.one_in(3)) world_.run(world_.healed_at() - world_.now());
    world_.run(world_.up_to(world_.one_in(4) ? 600ms : 4 * kBurstTakes));
  }

  void expect_recovery() {
    world_.run(kControlTimeout);  // A target that is stopping has gone by then.
    world_.run(world_.healed_at() - world_.now());
    fill_seats();
    expect_done();
    world_.trace("CALM");
    model_.declare_calm();
    for (Client* client : seats_) client->request(kLargestBurst);
    expect_done();
    const auto is_told = [this](const Client* client) {
      return client->knows_size(server_.disk.size_bytes());
    };
    if (!world_.run(kHang, [&] { return std::all_of(seats_.begin(), seats_.end(), is_told); })) {
      world_.violate("a client was not told that the volume has grown");
    }
  }

  void expect_done() {
    const auto is_done = [](const Client* client) { return client->done(); };
    if (!world_.run(kHang, [&] { return std::all_of(seats_.begin(), seats_.end(), is_done); })) {
      world_.violate("a client hangs, though every fault is over");
    }
  }

  World world_;
  Model model_;
  Network network_;
  std::deque<Guest> guests_;
  std::deque<Client> clients_;
  Server server_;
  std::vector<Client*> seats_;  // The clients of the moment.
  std::vector<Fault> faults_;
};

}  // namespace

Outcome simulate(std::uint64_t seed, bool traced) { return Scenario(seed, traced).run(); }

}  // namespace farblock::simulation
