// Choosing the clients and the faults of a run.
#include "simulation/scenario.h"

#include <algorithm>

#include "export/claim.h"
#include "simulation/client.h"
#include "simulation/nvme_host.h"
#include "simulation/server.h"

namespace farblock::simulation {
namespace {

constexpr std::size_t kRounds = 10;
constexpr std::size_t kMaxClients = 3;
constexpr std::size_t kMaxHosts = 2;
constexpr std::size_t kMaxBurst = 10;
// Faults strike within this, while a burst or an attach is under way.
constexpr Duration kBurstTakes = 2ms;
// The target keeps a dead writer's claim for 1 s.
constexpr Duration kHandoverTakes = 2s;
// The same, after twice an NVMe host's keep-alive timeout.
constexpr Duration kHostClaimLasts = 3s;
// Without a deadline, a queue whose link has died in silence waits 30 s.
constexpr Duration kHang = 100s;
constexpr std::string_view kLostState = "the state is lost";

class Scenario {
 public:
  Scenario(std::uint64_t seed, bool traced)
      : world_(seed, traced),
        model_(world_, world_.one_in(6)),
        network_(world_, static_cast<Transport>(world_.below(3))),
        server_(network_, model_, seed % 3 == 0),
        host_slots_(world_.one_in(3) ? 1 + world_.below(kMaxHosts) : 0),
        slots_(world_.below(kMaxClients) + (host_slots_.empty() ? 1 : 0)) {
    world_.trace("transport {}, shared {}", static_cast<int>(network_.transport), model_.shared);
    model_.is_orderly = !model_.shared && world_.one_in(5);
    choose_faults();
  }

  Outcome run() {
    for (std::size_t round = 0; round < kRounds; ++round) play_round();
    expect_recovery();
    for (Client& client : clients_) client.kill();
    expect_a_way_back_in();
    for (NvmeHost& host : hosts_) host.kill();
    if (!world_.run(kHang, [this] { return server_.empty(); })) {
      world_.violate("the target kept something of its dead clients");
    }
    for (Client& client : clients_) client.check_idle_buffers();
    return {world_.violation(), world_.digest(), model_.counts};
  }

 private:
  struct Fault {
    std::string_view name;
    std::function<void()> strike;
    bool needs_client = false;  // A native one.
  };
  static constexpr bool kNeedsClient = true;

  // Each run has only some kinds, so that each kind also occurs often and on its own.
  void choose_faults() {
    std::vector<Fault> all = {
        {"a guest pauses", [this] { anyone().pause(); }, kNeedsClient},
        {"a bridge is stopped", [this] { anyone().stop(); }, kNeedsClient},
        {"a guest migrates", [this] { migrate(); }, kNeedsClient},
        {"a guest migrates", [this] { migrate(); }, kNeedsClient},
        {"the next sync will fail", [this] { server_.disk.fails_next_sync = true; }}};
    // Beside a holder that has died, the target cannot tell an old state of it from its last.
    const Fault save = {"a guest is saved", [this] { save_guest(); }, kNeedsClient};
    const std::vector<Fault> failures = {
        {"a connection stalls", [this] { network_.stall_one(); }},
        {"a connection breaks", [this] { network_.break_one(); }},
        {"a partition", [this] { partition(anyone()); }, kNeedsClient},
        {"a client pauses", [this] { anyone().process().pause(); }, kNeedsClient},
        {"a client is killed", [this] { anyone().kill(); }, kNeedsClient},
        {"a guest migrates from a dead bridge", [this] { migrate_from_dead_bridge(); },
         kNeedsClient},
        {"a client's host dies", [this] { destroy_host(anyone()); }, kNeedsClient},
        {"a guest is restored after a crash", [this] { restore_after_crash(); }, kNeedsClient},
        {"the target pauses", [this] { server_.pause(); }},
        {"the target is killed", [this] { server_.kill(); }},
        {"the target is stopped", [this] { server_.stop(); }},
        {"a power cut", [this] { server_.cut_power(); }},
        {"the volume grows", [this] { server_.grow(); }},
        {"the disk stalls", [this] { server_.disk.stall_until(world_.outage()); }},
        {"a long outage",
         [this] {
           if (world_.one_in(8)) server_.long_outage();
         }},
        {kLostState, [this] { server_.lose_state(); }},
        {"the volume is restored",
         [this] {
           if (world_.one_in(3)) server_.restore_volume();
         }},
        {"the next save will fail", [this] { server_.fails_next_save = true; }}};
    if (model_.is_orderly) {
      all.push_back(save);
    } else {
      all.insert(all.end(), failures.begin(), failures.end());
    }
    if (!host_slots_.empty()) add_host_faults(all);
    for (std::size_t count = 1 + world_.below(6); count > 0; --count) {
      faults_.push_back(all[world_.below(all.size())]);
    }
  }

  void add_host_faults(std::vector<Fault>& all) {
    // An NVMe host cannot tell the target what that has forgotten.
    std::erase_if(all, [&](const Fault& fault) {
      return fault.name == kLostState || (fault.needs_client && slots_.empty());
    });
    all.push_back({"a host connects anew", [this] { any_host().connect_anew(); }});
    if (model_.is_orderly) return;
    const Fault stall = {"a path stalls", [this] { any_host().stall_a_path(); }};
    const Fault drop = {"a host drops a path", [this] { any_host().drop_a_path(); }};
    all.insert(all.end(),
               {stall,
                stall,
                drop,
                drop,
                {"the next sync will fail", [this] { server_.disk.fails_next_sync = true; }},
                {"a host is cut off",
                 [this] { any_host().process().partitioned_until = world_.outage(); }},
                {"a host is cut off until its claim has lapsed", [this] { let_claim_lapse(); }},
                {"a writer comes with force, and dies", [this] { intrude(); }},
                {"a host pauses", [this] { any_host().process().pause(); }},
                {"a host dies", [this] { any_host().kill(); }}});
  }

  void let_claim_lapse() {
    any_host().process().partitioned_until = world_.outage_of(kHostClaimLasts + 1s);
    world_.run(kHostClaimLasts);
  }

  void intrude() {
    Application& application = model_.new_application();
    Guest& guest = guests_.emplace_back(application, guests_.size(), application.number);
    model_.add_writer();
    Client& writer = clients_.emplace_back(network_, model_, guest, Role::kWriter, true);
    writer.request(kMaxBurst);
    world_.run(world_.up_to(8 * kBurstTakes));
    writer.kill();
  }

  NvmeHost& any_host() { return *host_slots_[world_.below(host_slots_.size())]; }
  Client& anyone() { return *slots_[world_.below(slots_.size())]; }
  void partition(Client& client) { client.process().partitioned_until = world_.outage(); }

  [[nodiscard]] bool can_migrate(const Client& client) const {
    return client.role() == Role::kBridge && !client.ended() && !model_.shared;
  }

  // Null unless the guest of a slot has come to a pause, or its bridge is dead.
  Client** pause_a_guest() {
    Client*& slot = slots_[world_.below(slots_.size())];
    if (!can_migrate(*slot)) return nullptr;
    slot->pause();
    world_.run(kControlTimeout, [&] { return slot->is_paused(); });
    return slot->is_paused() || !slot->process().alive() ? &slot : nullptr;
  }

  Client& start_bridge(Guest& guest) {
    return clients_.emplace_back(network_, model_, guest, Role::kBridge, false);
  }

  void migrate() {
    if (Client** const slot = pause_a_guest()) move_guest(*slot);
  }

  // Only the target can then tell the guest what became of its unflushed writes.
  void migrate_from_dead_bridge() {
    Client*& slot = slots_[world_.below(slots_.size())];
    if (!can_migrate(*slot)) return;
    slot->kill();
    move_guest(slot);
    if (world_.one_in(2)) return;
    if (world_.one_in(2)) {
      slot->resume();
      world_.run(kHandoverTakes, [&] { return slot->done(); });
    }
    server_.cut_power();
  }

  // It stays paused until the next round. Its source stays, exits or dies.
  void move_guest(Client*& slot) {
    Client& source = *slot;
    Application& application = source.guest().application;
    source.guest().has_left = true;
    // It then looks like a state that was saved at its last pause.
    if (source.guest().is_idle_since_start() && !source.pause_was_heard()) {
      application.may_lose_claim = true;
    }
    slot = &start_bridge(guests_.emplace_back(application, guests_.size(), source.guest()));
    ++model_.counts.migrations;
    // The target may have heard neither of the guest's last requests nor of its last pause.
    if (model_.counts.timeouts + model_.counts.failed_saves != 0) application.may_lose_claim = true;
    if (world_.one_in(2)) {
      application.may_lose_claim |= slots_.size() + host_slots_.size() > 1;
      source.stop();
    } else if (!model_.is_orderly && world_.one_in(4)) {
      source.kill();
    }
  }

  Guest& copy_of(const Guest& original) {
    return guests_.emplace_back(model_.restore(original.application), guests_.size(), original);
  }

  // The copy waits for a slot, while the original goes on.
  void save_guest() {
    Client** const slot = pause_a_guest();
    if (slot != nullptr) saved_ = &copy_of((*slot)->guest());
  }

  static void destroy_host(Client& client) {
    client.guest().is_dead = true;
    client.kill();
  }

  // The state is that of the last pause on the target's record, which it can tell from a later one.
  void restore_after_crash() {
    Client** const slot = pause_a_guest();
    if (slot == nullptr || !(*slot)->pause_was_heard()) return;
    if (server_.fails_next_save || model_.counts.failed_saves != 0) return;
    Guest& saved = copy_of((*slot)->guest());
    (*slot)->resume();
    (*slot)->request(kMaxBurst);
    world_.run(world_.up_to(4 * kBurstTakes));
    destroy_host(**slot);
    if (world_.one_in(2)) server_.kill();
    *slot = &start_bridge(saved);
  }

  void fill_seats() {
    if (saved_ != nullptr && world_.one_in(2)) {
      slots_.push_back(&start_bridge(*std::exchange(saved_, nullptr)));
    }
    for (Client*& slot : slots_) {
      if (slot != nullptr && slot->process().alive() && !slot->ended()) continue;
      const bool succeeds = slot != nullptr && slot->role() == Role::kBridge &&
                            !slot->guest().is_dead && (!slot->ended() || slot->has_stopped());
      if (slot != nullptr) slot->kill();
      slot = succeeds ? &start_bridge(slot->guest()) : &newcomer();
    }
    for (NvmeHost*& host : host_slots_) {
      if (host == nullptr || host->ended()) host = &hosts_.emplace_back(network_, model_, server_);
    }
  }

  Client& newcomer() {
    constexpr std::array kRoles = {Role::kWriter, Role::kBridge, Role::kBridge, Role::kBridge,
                                   Role::kReader};
    const Role role = kRoles[world_.below(kRoles.size())];
    Application& application = model_.new_application();
    application.has_deadline = world_.one_in(2);
    // Guests of one image put their rings at one address.
    const std::uint64_t ring_address = model_.is_orderly ? 0 : application.number;
    Guest& guest = guests_.emplace_back(application, guests_.size(), ring_address);
    if (role != Role::kReader) model_.add_writer();
    return clients_.emplace_back(network_, model_, guest, role,
                                 !model_.is_orderly && world_.one_in(3));
  }

  void play_round() {
    fill_seats();
    for (Client* client : slots_) {
      if (!world_.one_in(3)) client->resume();
      client->request(1 + world_.below(kMaxBurst));
    }
    for (NvmeHost* host : host_slots_) {
      if (host->is_shut_out() && world_.one_in(2)) host->connect_anew();
      host->request(1 + world_.below(kMaxBurst));
    }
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
    saved_ = nullptr;
    // The second time for the successors of bridges that were stopping.
    for (int turn = 0; turn < 2; ++turn) {
      fill_seats();
      for (Client* client : slots_) client->resume();
      expect_done();
    }
    world_.trace("CALM");
    model_.declare_calm();
    for (Client* client : slots_) client->request(kMaxBurst);
    for (NvmeHost* host : host_slots_) host->request(kMaxBurst);
    expect_done();
    const auto is_told = [this](const Client* client) {
      return client->knows_size(server_.disk.size_bytes());
    };
    if (!world_.run(kHang, [&] { return std::all_of(slots_.begin(), slots_.end(), is_told); })) {
      world_.violate("a client was not told that the volume has grown");
    }
  }

  // Once all its rivals are dead, a superseded host stays out until it has connected anew.
  void expect_a_way_back_in() {
    if (host_slots_.empty() || !any_host().is_shut_out()) return;
    NvmeHost& last = **std::ranges::find_if(host_slots_, &NvmeHost::is_shut_out);
    for (NvmeHost& host : hosts_) {
      if (&host != &last) host.kill();
    }
    server_.fails_next_save = false;
    world_.run(exports::Claim::kKeptForStateless);
    last.drop_a_path();
    last.request(kMaxBurst);
    world_.run(kHang, [&] { return last.done(); });
    last.connect_anew();
    last.request(kMaxBurst);
    if (!world_.run(kHang, [&] { return last.done(); }) || (!last.ended() && last.is_shut_out())) {
      world_.violate("a host stays shut out, though it has no rival and has connected anew");
    }
  }

  void expect_done() {
    const auto are_done = [this] {
      return std::ranges::all_of(slots_, &Client::done) &&
             std::ranges::all_of(host_slots_, &NvmeHost::done);
    };
    if (!world_.run(kHang, are_done)) {
      world_.violate("a client hangs, though every fault is over");
    }
  }

  World world_;
  Model model_;
  Network network_;
  std::deque<Guest> guests_;
  std::deque<Client> clients_;
  std::deque<NvmeHost> hosts_;
  Server server_;
  std::vector<NvmeHost*> host_slots_;
  std::vector<Client*> slots_;  // The clients of the moment.
  Guest* saved_ = nullptr;
  std::vector<Fault> faults_;
};

}  // namespace

Outcome simulate(std::uint64_t seed, bool traced) { return Scenario(seed, traced).run(); }

}  // namespace farblock::simulation
