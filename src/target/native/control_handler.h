// The native protocol's control steps: checks their order and form, and translates them to and from
// the session table's requests.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "export/refusal_log.h"
#include "export/session_table.h"
#include "protocol/native/control.h"
#include "target/access_config.h"
#include "target/native/pool_steps.h"
#include "target/native/volume_lister.h"

namespace farblock::target::native {

/// Thread: its tables'. Call SessionTable::advance() after each event.
class ControlHandler final : private exports::FrontEnd, private PoolSteps::Clients {
 public:
  /// No method may call the handler before it returns. A worker acts on them in the order given.
  class Effects {
   public:
    virtual void reply(exports::ConnectionId id, protocol::Control reply) = 0;
    virtual void hang_up(exports::ConnectionId id) = 0;
    /// After a grant, exactly one SessionTable::on_queue_closed() follows.
    virtual void admit(exports::ConnectionId id, Result<exports::QueueGrant> grant) = 0;
    virtual void count_refusal(Errc /*cause*/) {}

   protected:
    ~Effects() = default;
  };

  ControlHandler(const exports::ExportTable& volumes, exports::SessionTable& sessions,
                 exports::RefusalLog& refusals, Effects& effects, exports::Effects& jobs)
      : volumes_(volumes),
        sessions_(sessions),
        refusals_(refusals),
        effects_(effects),
        lister_(volumes, sessions),
        pool_steps_(volumes, lister_, jobs, *this) {}

  /// Evicts the clients whose key is not among these.
  void set_keys(std::vector<NamedKey> keys);
  /// The clients that have proved this key.
  [[nodiscard]] std::set<exports::ConnectionId> users_of(const Key& key) const;

  /// Has listings tell of this listener, and of the NQNs.
  void add_nvme_listener(protocol::NvmeListener listener, VolumeLister::NqnSource nqn_of) {
    lister_.add_nvme_listener(std::move(listener), std::move(nqn_of));
  }
  /// Call it before the first client. `pool` must last until the last event.
  void serve_pool(PoolCommands& pool, PostEvent post) {
    pool_steps_.set_pool(pool, std::move(post));
  }

  /// `key` is the one that the peer has proved to hold.
  void on_connected(exports::ConnectionId id, const exports::Peer& peer,
                    const std::optional<Key>& key);
  void on_request(exports::ConnectionId id, const protocol::Control& request);
  void on_disconnected(exports::ConnectionId id, std::string cause);
  void on_queue_request(exports::ConnectionId id, std::uint64_t session,
                        const std::optional<Key>& key);

 private:
  struct ControlState {
    exports::Peer peer;
    std::optional<Key> key;
    protocol::Step expected = protocol::Step::kQuery;
    std::optional<protocol::Control> pending;  // The step that is in progress.
    std::optional<protocol::Control> mark;     // May be in progress beside `pending`.
    bool awaits_extents = false;               // So may these.
  };

  void on_reply(exports::ConnectionId id, const Result<exports::ControlReply>& reply) override;
  void on_mark(exports::ConnectionId id, const Result<block::WriteMark>& mark) override;
  void on_grown(exports::ConnectionId id, const exports::VolumeView& volume) override;
  void on_evicted(exports::ConnectionId id) override;

  [[nodiscard]] const exports::Peer* peer_of(exports::ConnectionId id) const override;
  void notify(exports::ConnectionId id, protocol::Control notice) override;
  void finish(exports::ConnectionId id, Result<protocol::Control> reply) override;

  void check_key(exports::ConnectionId id, const ControlState& state);
  Result<> start(exports::ConnectionId id, ControlState& state, const protocol::Control& request);
  Result<> start_extents(exports::ConnectionId id, ControlState& state,
                         const protocol::Control& request);
  void answer(exports::ConnectionId id, const protocol::Control& request, protocol::Control reply);
  void refuse(exports::ConnectionId id, const protocol::Control& request, const Error& cause);

  const exports::ExportTable& volumes_;
  exports::SessionTable& sessions_;
  exports::RefusalLog& refusals_;
  Effects& effects_;
  AccessConfig access_;  // Only its keys.
  VolumeLister lister_;
  PoolSteps pool_steps_;
  std::map<exports::ConnectionId, ControlState> states_;
};

}  // namespace farblock::target::native
