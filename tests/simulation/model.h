// What the volume holds, what each client was told, and the rules that tie the two together.
#pragma once

#include <array>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "initiator/backend.h"
#include "simulation/world.h"

namespace farblock::simulation {

inline constexpr std::size_t kBlockBytes = 512;
/// Few, so that requests collide. The volume is larger, but keeps nothing past these.
inline constexpr std::size_t kBlocks = 12;
inline constexpr std::size_t kMaxRequestBlocks = 10;  ///< More than a frame holds.

/// Counts what the model is told, to order it.
using Moment = std::uint64_t;

/// An application, which may outlive the processes that serve it as a guest outlives its bridge.
struct Application {
  std::string name;
  std::size_t number = 0;
  bool has_deadline = false;
  bool is_nvme_host = false;    ///< One mount of it.
  bool is_restored = false;     ///< From a saved state, and has made no request since.
  bool may_lose_claim = false;  ///< It has let go, or there is a copy of it that has as much right.
  /// It relies on the volume's being as it was after this many writes had landed, but for its own.
  std::optional<std::size_t> relies_on;
  std::uint64_t session = 0;  ///< The last that it has attached with.
  std::uint64_t tenure = 0;   ///< Names its hold on the claim, through pauses and migrations; or 0.
  std::vector<struct Io*> unflushed;
};

/// One request. Each block that it writes holds its id, and each write-zeroes ends `id` blocks past
/// kBlocks, so the disk can tell whose it is.
struct Io {
  std::uint64_t id = 0;
  Application* owner = nullptr;
  block::Op kind = block::Op::kRead;
  std::size_t first_block = 0;
  std::size_t blocks = 0;
  bool force_unit_access = false;

  std::uint64_t tenure = 0;
  std::size_t landed_before = 0;  ///< How many writes had, when it started.
  Moment started = 0;
  Moment ended = 0;
  std::optional<Errc> status;                  ///< None if its process died first.
  std::uint64_t last_session = 0;              ///< Its owner's when it ended.
  Moment loss_reported = 0;                    ///< When a flush failed that owned up to losing it.
  std::array<std::size_t, kBlocks> version{};  ///< Of each block, when it last landed; or 0.
};

/// All but its id.
Io choose_request(World& world, Application& owner, bool may_write);

/// Counts of what has happened. The faults among them excuse errors.
struct EventCounts {
  std::uint64_t reads = 0;  ///< These three count successes.
  std::uint64_t writes = 0;
  std::uint64_t flushes = 0;
  std::uint64_t replayed_writes = 0;
  std::uint64_t reported_losses = 0;
  std::uint64_t timeouts = 0;
  std::uint64_t takeovers = 0;
  std::uint64_t failed_syncs = 0;
  std::uint64_t power_cuts = 0;
  /// Restarts of a target whose state was never saved, or is gone.
  std::uint64_t lost_records = 0;
  std::uint64_t failed_saves = 0;
  std::uint64_t lost_states = 0;
  std::uint64_t restored_volumes = 0;
  std::uint64_t pauses = 0;
  std::uint64_t migrations = 0;
  std::uint64_t restored_guests = 0;
  std::uint64_t unwritten_spans = 0;  ///< Pairs of write marks with no write between them.
  std::uint64_t reopenings = 0;       ///< Of a pool's volume, by one run of the target.
  // These three are of NVMe hosts.
  std::uint64_t failovers = 0;
  std::uint64_t superseded_hosts = 0;
  std::uint64_t failed_host_flushes = 0;

  EventCounts& operator+=(const EventCounts& other);
};

class Model {
 public:
  Model(World& world, bool shared_volume);

  // From the clients.
  [[nodiscard]] std::uint64_t next_id() const { return ios_.size(); }
  Io& begin(const Io& request);
  /// `data` is a read's buffer.
  void end(Io& io, Errc status, std::span<const std::byte> data);
  /// Its process has died.
  void orphan(Io& io);
  void attached(Application& application, std::uint64_t session);
  void claimed(Application& application);
  Application& new_application();
  /// Another that goes on from the present state of `saved`.
  Application& restore(Application& saved);
  /// How many writes have.
  [[nodiscard]] std::size_t landed() const { return landed_.size(); }
  /// An application that may come to write has started.
  void add_writer() { ++writers_; }
  void fenced(const Application& application);
  /// What `io` writes to `block`.
  static void fill(const Io& io, std::size_t block, std::span<std::byte> out);

  // From the target.
  void claim_granted(std::uint64_t session) { claimant_ = session; }
  [[nodiscard]] std::uint64_t claimant() const { return claimant_; }
  void restore_volume();

  // From the disk. `claimant` is who had the claim when the disk was handed the write.
  void land(std::uint64_t id, std::size_t first_block, std::span<const std::byte> data,
            std::uint64_t claimant);
  void read(std::size_t block, std::span<std::byte> out) const;
  /// The cache's content of a block reaches stable storage, or is dropped.
  void persist(std::size_t block);
  void drop(std::size_t block);

  const bool shared;
  /// No process or link fails and nobody uses force, so no claim lapses.
  bool is_orderly = false;
  EventCounts counts;
  /// No fault excuses the timeout of a request that starts from now on.
  void declare_calm() { calm_since_ = ++moment_; }

 private:
  struct Version {
    const Io* writer;
    Moment since;
    bool lost = false;
  };
  struct Block {
    std::vector<Version> history;  // The last is in the cache.
    std::size_t durable = 0;
  };

  void check_fence(const Io& io, std::uint64_t claimant);
  /// Fails the run if another has written among the first `landed` what `io`'s owner cannot know.
  void check_view(const Io& io, std::size_t landed);
  void check_read(const Io& io, std::span<const std::byte> data);
  void check_write(Io& io);
  void check_flush(const Io& flush);
  void check_failure(const Io& io);
  void note_reported_losses(const Io& flush);
  [[nodiscard]] bool is_lost(const Io& write) const;
  [[nodiscard]] bool is_durable(const Io& write) const;

  World& world_;
  std::deque<Io> ios_;  // By id. The first has zeroed the volume.
  std::deque<Application> applications_;
  std::vector<const Application*> landed_;  // Each write's owner; null for a restore.
  std::array<Block, kBlocks> blocks_;
  Moment moment_ = 0;
  Moment calm_since_ = UINT64_MAX;
  std::uint64_t claimant_ = 0;
  std::map<std::uint64_t, const Application*> owners_;  // Of sessions.
  std::uint64_t tenures_ = 0;
  std::uint64_t writing_tenure_ = 0;
  std::set<std::uint64_t> past_tenures_;
  std::size_t writers_ = 0;
};

}  // namespace farblock::simulation
