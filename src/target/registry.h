// A target's volumes and sessions: the control steps, rights, claims and fences, and the state that
// must be saved.
#pragma once

#include <functional>
#include <list>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "export/claim.h"
#include "export/connection_id.h"
#include "export/exported_volume.h"
#include "protocol/native/control.h"
#include "target/history.h"
#include "target/target.h"
#include "volume/cluster_lock.h"

namespace farblock::target {

using namespace exports;

/// Who is at the other end of a connection.
struct Peer {
  std::string address;
  std::string transport;
  std::optional<Key> key;  ///< That it has proved to hold.
  std::string key_name;
};

/// Events come in as calls, and all that it does goes out through Effects: it reads no clock and
/// does no I/O. Thread: one.
class Registry {
 public:
  using Event = std::function<void(Registry&)>;
  /// May block, and owns all that it touches.
  using Job = std::function<Event()>;
  /// Is handed the registry's share of a volume that nothing uses any more.
  using LetGo = std::function<void(std::shared_ptr<ExportedVolume>)>;

  /// None may call the registry before it returns. A worker acts on them in the order given.
  class Effects {
   public:
    virtual void reply(ConnectionId link, protocol::Control reply) = 0;
    virtual void hang_up(ConnectionId link) = 0;
    /// If it is admitted, exactly one on_queue_closed() follows.
    virtual void admit(ConnectionId link, Result<exports::QueueGrant> admission) = 0;
    virtual void close_queues(std::uint64_t session) = 0;
    /// on_saved() follows.
    virtual void save(const ExportedVolume& volume, const VolumeState& state) = 0;
    /// Runs it on another thread, and then applies the event that it gives.
    virtual void run(Job job) = 0;
    /// Nothing of a session is left.
    virtual void session_over() = 0;
    /// Unpredictable, and not 0.
    virtual std::uint64_t new_session_id() = 0;

   protected:
    ~Effects() = default;
  };

  struct Options {
    std::uint64_t boot = 0;
    Duration control_timeout{};
    LogCallback log;
    ConnectionLimits limits;
  };

  Registry(Options options, Effects& effects) : options_(std::move(options)), effects_(effects) {}

  // From the target. Neither of the first two takes the name of a volume that is served.
  void announce(const std::string& name, std::string why_not_open);
  void add(std::shared_ptr<ExportedVolume> volume, TimePoint now);
  /// `let_go` is called only for a volume that was added.
  void remove(const std::string& name, LetGo let_go);
  void set_access(AccessConfig access);
  /// Takes nobody in any more, and hangs up on each initiator once its queues have closed.
  void stop() { stopping_ = true; }

  // From the workers.
  void on_connected(ConnectionId link, Peer peer);
  void on_request(ConnectionId link, const protocol::Control& request);
  void on_disconnected(ConnectionId link, std::string cause);
  void on_queue_request(ConnectionId link, std::uint64_t session, const std::optional<Key>& key);
  /// Nothing of that queue can touch the volume or the initiator's memory any more.
  void on_queue_closed(std::uint64_t session);

  // About a volume, by ExportedVolume::id.
  void on_sync_failed(std::uint64_t volume);
  void on_saved(std::uint64_t volume, const Result<>& outcome);
  /// See volume::Cluster::Events.
  void on_grown(std::uint64_t volume);
  void on_lost(std::uint64_t volume, const std::string& why);

  /// Call it after every event, and no later than the time that it returns.
  TimePoint advance(TimePoint now);
  /// No session is left, nothing is being saved, and no cluster's claim is held.
  [[nodiscard]] bool idle() const;
  /// Without the workers' part.
  [[nodiscard]] Status status() const;

 private:
  struct Session;

  struct Shelf {
    std::shared_ptr<ExportedVolume> served;
    Claim claim;  // With a cluster, which judges claims itself, only a record of the last grant.
    VolumeState durable;
    History history;            // With a cluster, the same.
    std::uint64_t counter = 0;  // See protocol::WriteMark.
    std::optional<VolumeState> saving;
    bool save_wanted = false;
    bool save_failed = false;
    TimePoint save_again_at{};     // If the state is still unsaved by then.
    std::uint64_t claimed_on = 0;  // Client::serial of the last grant.
    std::vector<Session*> sessions;
    bool busy = false;  // With a Job.
    LetGo let_go;       // Set once it is removed.
    std::uint64_t attaches = 0;
    std::uint64_t reconnects = 0;
    SharedNotes shared_notes;

    // With a cluster.
    bool locked = false;              // It has granted a claim that we have not dropped.
    std::optional<std::string> lost;  // Why it has to be reopened.
    std::uint64_t losses = 0;
    std::optional<TimePoint> try_again_at;
    bool failed = false;  // The last drop or reopening did, and is not yet timed for another try.
  };

  struct Name {
    Shelf* shelf = nullptr;
    std::string why_not_open;
  };

  struct Session {
    std::uint64_t id;
    Shelf* shelf;
    Peer peer;
    std::string initiator;
    std::string holder;  // holder_of() both.
    std::string whereabouts;
    std::uint64_t instance;
    bool writable;             // Not while it is paused.
    std::uint64_t generation;  // 0 without a claim.
    std::optional<ConnectionId> link;
    std::uint32_t queues = 0;
    bool open = true;             // Its queues may go on.
    std::uint32_t inherited = 0;  // See protocol::Inheritance::flags.
  };

  // A control connection.
  struct Client {
    Peer peer;
    std::uint64_t serial = 0;  // Rises with each connection.
    protocol::Step expected = protocol::Step::kQuery;
    std::optional<protocol::Control> pending;       // The request that is being worked on.
    bool awaits_job = false;                        // Whose event goes on with `pending`.
    std::optional<protocol::Control> mark_request;  // May be worked on beside `pending`.
    bool awaits_mark = false;                       // From a job.
    std::optional<std::string> gone;                // Why.
    std::optional<TimePoint> attach_by;
    Shelf* shelf = nullptr;
    std::uint64_t session = 0;
    std::uint64_t told_size_bytes = 0;
    bool has_attached = false;
  };

  // Each gives the reply's body and text, or nothing if the step has to wait.
  using Outcome = std::optional<Result<protocol::Control>>;

  // Connections and sessions; in registry.cpp.
  void answer(ConnectionId link, const Client& client, const protocol::Control& request,
              Result<protocol::Control> outcome);
  void report_refusal(const Client& client, const protocol::Control& request, const Error& cause);
  void finish_step(ConnectionId link, Client& client, Result<protocol::Control> outcome);
  /// Null if it has gone.
  Client* end_wait_for_job(ConnectionId link);
  void tend(ConnectionId link, Client& client, TimePoint now);
  void dismiss(ConnectionId link, Client& client, std::string why);
  void close(Session& session);
  void end_session(Client& client, TimePoint now);
  std::size_t forget_ended_sessions();
  void wake_by(TimePoint time) { wake_at_ = std::min(wake_at_, time); }

  // The control steps; in registry_steps.cpp.
  Outcome work_on(ConnectionId link, Client& client, TimePoint now);
  Outcome query(Client& client);
  Outcome list(const Client& client);
  Outcome resize(ConnectionId link, Client& client);
  void on_resized(Shelf& shelf, ConnectionId link, const Result<>& outcome);
  Outcome drain(Client& client);
  Outcome detach(Client& client, TimePoint now);
  void let_go_of_claim(Shelf& shelf, const Session& session, const protocol::Control& request,
                       TimePoint now);
  [[nodiscard]] Right right_of(const Client& client, const std::string& volume) const;
  [[nodiscard]] Result<std::string> find_name(const Client& client, const std::string& asked) const;
  [[nodiscard]] protocol::VolumeDescriptor facts_for(const Client& client,
                                                     const Shelf& shelf) const;
  protocol::Control tell_facts(Client& client) const;

  // The attach; in registry_attach.cpp. Those that give false have to wait.
  Outcome attach(ConnectionId link, Client& client, TimePoint now);
  Result<bool> open_session(ConnectionId link, Client& client, TimePoint now);
  [[nodiscard]] Result<> check_attach(const Client& client) const;
  [[nodiscard]] Result<> check_room(const Client& client, const std::string& holder) const;
  [[nodiscard]] Result<> check_order(const Client& client, const std::string& holder) const;
  Result<bool> judge(const Shelf& shelf, const Claim::Request& ask, TimePoint now);
  [[nodiscard]] static Applicant applicant_of(const Client& client);
  [[nodiscard]] CacheEpoch epoch_of(const Shelf& shelf) const;
  /// `claim` is null for a session without one.
  void begin_session(ConnectionId link, Client& client, const Claim::Request* claim,
                     const Succession& succession = {});
  void fence(Session& session, const std::string& by);
  static bool excludes(const Session& newer, const Session& older);

  // Write marks; in registry_marks.cpp.
  void tend_mark(ConnectionId link, Client& client);
  void ask_cluster_for_mark(ConnectionId link, Client& client);
  void finish_mark(ConnectionId link, Client& client, const Result<protocol::WriteMark>& mark);
  static bool has_writer(const Shelf& shelf);
  /// By what this target has seen.
  static protocol::WriteMark mark_of(const Shelf& shelf);
  static protocol::WriteMark mark_in_cluster(protocol::WriteMark own,
                                             const volume::Cluster::Record& record);

  // Volumes; in registry_volumes.cpp.
  /// Whether the session must not begin before the state has been saved with success.
  static bool needs_saved_state(const Session& session);
  /// Whether a change of the history has yet to have its first try at being saved.
  static bool is_saving_history(const Shelf& shelf);
  Shelf* shelf_of(std::uint64_t volume);
  void dismiss_all_of(const Shelf& shelf, const std::string& why);
  void save(Shelf& shelf, TimePoint now);
  void tend_shelves(TimePoint now);

  // Claims that a cluster keeps; in registry_cluster.cpp.
  struct ClusterGrant {
    std::uint64_t generation = 0;
    Succession succession;
    History history;
  };
  void ask_cluster(ConnectionId link, Client& client);
  /// Blocks. `history` gives all of the new note but the writer's part.
  static Result<ClusterGrant> take_from_cluster(volume::Cluster& cluster,
                                                const Applicant& applicant,
                                                const protocol::WriteMark& own_mark,
                                                History history);
  void on_cluster_answer(Shelf& shelf, ConnectionId link, const std::string& holder,
                         const Result<ClusterGrant>& grant);
  static bool owes_drop(const Shelf& shelf);
  void tend_cluster(Shelf& shelf, TimePoint now);
  void drop_claim(Shelf& shelf);
  void reopen(Shelf& shelf);

  // In registry_status.cpp.
  [[nodiscard]] VolumeStatus status_of(const Shelf& shelf) const;

  const Options options_;
  Effects& effects_;
  AccessConfig access_;
  std::list<Shelf> shelves_;  // A removed one stays until nothing uses it.
  std::map<std::string, Name> names_;
  std::map<ConnectionId, Client> clients_;
  std::map<std::uint64_t, Session> sessions_;
  std::uint64_t connections_ = 0;
  decltype(Status::refusals) refusals_{};
  std::set<std::string> reported_;  // Recent refusals, so that a retry is not warned of again.
  TimePoint reported_since_;
  TimePoint wake_at_;  // Gathered during advance().
  bool stopping_ = false;
};

}  // namespace farblock::target
