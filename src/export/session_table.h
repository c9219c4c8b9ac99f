// The clients of all front ends, and their sessions: rights, limits, claims and fences.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>

#include "export/cluster_claim.h"
#include "export/export_table.h"

namespace farblock::exports {

/// A volume as one client may use it.
struct VolumeView {
  const ExportedVolume* volume;  ///< Valid until the next SessionTable::advance().
  std::uint64_t size_bytes;
  bool read_only;  ///< For everyone, or for this key.
};

/// As SessionTable::query(), but it looks for the name in the pool's storage and waits for a pool's
/// volume to open. Errors: also kRefused if that fails or takes several seconds.
struct QueryRequest {
  std::string name;
};
/// Brings all of the pool's volumes up to date. Errors: kRefused.
struct LookUpRequest {
  Duration timeout{};
};
struct ResizeRequest {
  std::uint64_t size_bytes = 0;
};
/// Closes the session's queues, and completes when none is left.
struct DrainRequest {};

using ControlRequest =
    std::variant<AttachRequest, ResizeRequest, DrainRequest, DetachRequest, PathRequest,
                 TakeOverRequest, LeaveRequest, QueryRequest, LookUpRequest>;
/// An attach gives Attached or PathAttached, and a query or a resize gives VolumeView.
using ControlReply = std::variant<std::monostate, Attached, VolumeView, PathAttached>;

/// Asks which parts of a range hold data; see Volume::extents().
struct ExtentsRequest {
  block::Extent range;
  std::size_t max_extents = 0;
  /// Called once, unless the client ends first. It may not change a table.
  std::function<void(const Result<block::ExtentMap>&)> done;
};

class ExtentJobs;
class PathTable;
class SessionViews;

/// A protocol's side of its clients. No method may change a table before it returns.
class FrontEnd {
 public:
  virtual void on_reply(ConnectionId client, const Result<ControlReply>& reply) = 0;
  virtual void on_mark(ConnectionId client, const Result<block::WriteMark>& mark) = 0;
  /// Only for an attached client with no request in progress.
  virtual void on_grown(ConnectionId client, const VolumeView& volume) = 0;
  /// The table has ended the client, and the front end closes its connection.
  virtual void on_evicted(ConnectionId client) = 0;

 protected:
  ~FrontEnd() = default;
};

/// Events come in as calls, and results go out through FrontEnd and Effects. An event visits only
/// the clients that it concerns. Thread: one.
class SessionTable {
 public:
  struct Options {
    std::uint64_t boot = 0;     ///< See boot_id().
    Duration attach_timeout{};  ///< A client with no session is evicted after this.
    LogCallback log;
    std::uint32_t max_sessions = UINT32_MAX;
    std::uint32_t max_sessions_per_key = UINT32_MAX;  ///< Only if the keys have several names.
  };

  SessionTable(Options options, ExportTable& volumes, Effects& effects);
  ~SessionTable();

  /// Evicts the clients that have lost the right to what they are doing.
  void set_acl(Acl acl);
  /// Admits no more queues, and evicts each client once its queues have closed.
  void stop();
  /// Call it after every event of either table, and again by the time that it returns.
  TimePoint advance(TimePoint now);
  /// Whether no session is left, nothing is being saved, and no cluster's claim is held.
  [[nodiscard]] bool idle() const { return sessions_.empty() && volumes_.idle(); }

  [[nodiscard]] bool has_sessions() const { return !sessions_.empty(); }

  // A client exists from connect() until disconnect() or FrontEnd::on_evicted(). Until then each
  // submit() and request_mark() gets one answer, and one of each may be in progress.
  /// For a client that exists, it replaces the peer and the front end.
  void connect(ConnectionId id, Peer peer, FrontEnd& front_end);
  void disconnect(ConnectionId id, std::string why);
  void evict(ConnectionId id, std::string why);
  /// Selects the volume for later requests; see ExportTable::find(). Not with a session.
  Result<VolumeView> query(ConnectionId id, const std::string& name);
  /// See ExportTable::list().
  void list(ConnectionId id, const std::string& after, bool whole_pool,
            const std::function<bool(const ListedVolume&)>& visit);
  /// A client that waits for a long command is not evicted for having no session.
  void set_busy(ConnectionId id, bool busy);
  /// The order is query(), attach, drain, detach. A resize may come at any point after query().
  /// For a stateless client it is query(), PathRequest, perhaps TakeOverRequest, and LeaveRequest.
  void submit(ConnectionId id, ControlRequest request);
  /// A `lasting` mark is comparable after a restart, which may cost a save.
  void request_mark(ConnectionId id, bool lasting);
  /// For the volume or snapshot of the client's session, one at a time, beside any other request.
  /// After a failure, `done` is not called.
  Result<> request_extents(ConnectionId id, ExtentsRequest request);
  /// A stateless client has been told the volume's identity, so it expects no other any more.
  void confirm_volume(ConnectionId id);

  [[nodiscard]] std::optional<ConnectionId> connection_of(std::uint64_t session) const;
  /// After a success, call on_queue_closed() once. Errors: kDisconnected, kNoResources.
  Result<QueueGrant> open_queue(std::uint64_t session_id, std::uint32_t max_queues);
  /// Nothing of the queue can touch the volume or the initiator's memory any more.
  void on_queue_closed(std::uint64_t session_id);

 private:
  friend ExtentJobs;
  friend PathTable;
  friend SessionViews;

  struct Demand;
  struct Client {
    ConnectionId id;
    Peer peer;
    FrontEnd* front_end;
    std::uint64_t serial;  // Rises with each connection.
    std::optional<ControlRequest> request;
    bool awaits_job = false;           // The job's completion goes on with `request`.
    std::optional<bool> lasting_mark;  // Set from request_mark() until the mark is being read.
    std::optional<std::string> gone;   // Why it has ended.
    std::optional<TimePoint> attach_by;
    ExportState* state = nullptr;
    Session* session = nullptr;
    std::uint64_t told_size_bytes = 0;
    bool has_attached = false;
    std::optional<bool> expects_other_volume;  // Set once its alias has been checked.
    std::string left_as;             // The holder of the session that a LeaveRequest has ended.
    std::shared_ptr<Demand> demand;  // While `request` waits for the pool.
    bool busy = false;
  };
  // Empty if the request has to wait. Whatever it waits for makes the client due again.
  using Outcome = std::optional<Result<ControlReply>>;

  void service_volume(ExportState& state, TimePoint now);
  void service_clients(TimePoint now);
  void service(Client& client, TimePoint now);
  void complete(Client& client, const Result<ControlReply>& reply);
  /// Returns null if the client has ended. Otherwise the client is due.
  Client* wake(ConnectionId id);
  static Outcome wait_for_change(Client& client);
  void select(Client& client, ExportState* state);
  [[nodiscard]] Right right_of(const Client& client, const ExportState& state) const;
  void evict_unless_allowed(const Client& client);
  VolumeView describe(Client& client) const;

  Outcome step(Client& client, const AttachRequest& request, TimePoint now);
  Outcome step(Client& client, const ResizeRequest& request, TimePoint now);
  Outcome step(Client& client, const DrainRequest& request, TimePoint now);
  Outcome step(Client& client, const DetachRequest& request, TimePoint now);
  Outcome step(Client& client, const PathRequest& request, TimePoint now);
  Outcome step(Client& client, const TakeOverRequest& request, TimePoint now);
  Outcome step(Client& client, const LeaveRequest& request, TimePoint now);
  Outcome step(Client& client, const QueryRequest& request, TimePoint now);
  Outcome step(Client& client, const LookUpRequest& request, TimePoint now);
  void read_mark(Client& client);
  /// `deadline` is used only at the request's first call.
  Demand& demand_of(Client& client, TimePoint deadline);
  Outcome wait_for_storage(Client& client);

  Result<> try_to_attach(Client& client, const AttachRequest& request, TimePoint now);
  /// `replaced` is how many sessions the new one ends.
  [[nodiscard]] Result<> check_limits(const Client& client, std::size_t replaced) const;
  void ask_cluster(Client& client, const AttachRequest& request, const std::string& holder,
                   TimePoint now);
  void on_cluster_answer(ExportState& state, ConnectionId id, const std::string& holder,
                         const Result<ClusterGrant>& grant);
  /// For a cluster's grant that no session takes up.
  void abandon_grant(ExportState& state, const Claim::Request& granted);
  /// `claim` is null for a session without one.
  void begin_session(Client& client, const Claim::Request* claim, const Succession& succession);
  /// Fills in what the session has from its client.
  Session& add_session(Client& client, Session session);
  void fence_rivals(const Session& session);
  void fence(Session& session, const std::string& by);
  void close_queues(Session& session);
  void end_session(Client& client);
  void erase_if_over(Session& session);
  /// Runs the job as Effects::run() does. The session lasts until then, and its client is due.
  void run_job(Session& session, Effects::Job job);

  const Options options_;
  ExportTable& volumes_;
  Effects& effects_;
  const std::unique_ptr<PathTable> paths_;
  const std::unique_ptr<SessionViews> views_;
  const std::unique_ptr<ExtentJobs> extent_jobs_;
  std::map<ConnectionId, Client> clients_;
  std::map<std::uint64_t, Session*> sessions_;
  DueList<ConnectionId> due_;
  std::uint64_t last_serial_ = 0;
  std::uint32_t connected_ = 0;  // Sessions that have their connection.
  std::map<std::string, std::uint32_t> connected_by_key_;
};

}  // namespace farblock::exports
