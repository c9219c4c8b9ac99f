// A target's sessions: the control steps, claims and fences, and the state that must be saved.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "protocol/control.h"
#include "target/claim.h"
#include "target/served.h"

namespace farblock::target {

/// Events come in as calls, and all that it does goes out through Effects: it reads no clock and
/// does no I/O. Thread: one.
class Registry {
 public:
  /// None may call the registry before it returns. A worker acts on them in the order given.
  class Effects {
   public:
    virtual void reply(LinkId link, protocol::Control reply) = 0;
    virtual void hang_up(LinkId link) = 0;
    /// If it is admitted, exactly one on_queue_closed() follows.
    virtual void admit(LinkId link, Result<Admission> admission) = 0;
    virtual void close_queues(std::uint64_t session) = 0;
    /// on_saved() follows.
    virtual void save(const ServedVolume& volume, const VolumeState& state) = 0;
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
  };

  Registry(std::span<const ServedVolume> volumes, Options options, Effects& effects, TimePoint now);

  void on_connected(LinkId link, std::string peer);
  void on_request(LinkId link, const protocol::Control& request);
  void on_disconnected(LinkId link, std::string cause);
  void on_queue_request(LinkId link, std::uint64_t session);
  /// Nothing of that queue can touch the volume or the initiator's memory any more.
  void on_queue_closed(std::uint64_t session);
  void on_sync_failed(const ServedVolume& volume);
  void on_saved(const ServedVolume& volume, const Result<>& outcome);
  /// Takes nobody in any more, and hangs up on each initiator once its queues have closed.
  void stop() { stopping_ = true; }

  /// Call it after every event, and no later than the time that it returns.
  TimePoint advance(TimePoint now);
  /// No session is left, and nothing is being saved.
  [[nodiscard]] bool idle() const;

 private:
  struct Shelf {
    const ServedVolume* served;
    Claim claim;
    VolumeState durable;
    std::optional<VolumeState> saving;
    bool save_wanted = false;
    TimePoint save_again_at{};     // If a count of failed syncs is still unsaved by then.
    std::uint64_t claimed_on = 0;  // Client::serial of the last grant.
  };

  struct Session {
    Shelf* shelf;
    std::string name;
    std::uint64_t instance;
    bool writable;
    std::uint64_t generation;  // 0 without a claim.
    std::optional<LinkId> link;
    std::uint32_t queues = 0;
    bool open = true;  // Its queues may go on.
  };

  // A control connection.
  struct Client {
    std::string peer;
    std::uint64_t serial = 0;  // Rises with each connection.
    protocol::Step expected = protocol::Step::kQuery;
    std::optional<protocol::Control> pending;  // The request that is being worked on.
    std::optional<std::string> gone;           // Why.
    std::optional<TimePoint> attach_by;
    Shelf* shelf = nullptr;
    std::uint64_t session = 0;
  };

  // Each gives the reply's body and text, or nothing if the step has to wait.
  using Outcome = std::optional<Result<protocol::Control>>;
  Outcome work_on(LinkId link, Client& client, TimePoint now);
  Outcome query(Client& client);
  Outcome attach(LinkId link, Client& client, TimePoint now);
  Outcome drain(Client& client);
  Outcome detach(Client& client);
  /// False if it has to wait.
  Result<bool> open_session(LinkId link, Client& client, TimePoint now);
  Result<bool> judge(const Shelf& shelf, const std::string& name, const protocol::Attach& attach,
                     TimePoint now);
  [[nodiscard]] bool is_overtaken(const Client& client, const std::string& name) const;
  static bool excludes(const Session& newer, const Session& older);

  void answer(LinkId link, Client& client, const protocol::Control& request,
              Result<protocol::Control> outcome);
  void tend(LinkId link, Client& client, TimePoint now);
  void dismiss(LinkId link, Client& client, std::string why);
  void close(std::uint64_t id, Session& session);
  void end_session(Client& client, TimePoint now);
  void save(Shelf& shelf, TimePoint now);
  Shelf& shelf_of(const ServedVolume& volume) { return shelves_[&volume - shelves_[0].served]; }
  [[nodiscard]] std::string volume_names() const;

  const Options options_;
  Effects& effects_;
  std::vector<Shelf> shelves_;
  std::map<LinkId, Client> clients_;
  std::map<std::uint64_t, Session> sessions_;
  std::uint64_t connections_ = 0;
  TimePoint wake_at_;  // Gathered during advance().
  bool stopping_ = false;
};

}  // namespace farblock::target
