// The part of SessionTable that serves stateless clients: it gives each path its role.
#pragma once

#include "export/session_table.h"

namespace farblock::exports {

/// Thread: its table's.
class PathTable {
 public:
  using Client = SessionTable::Client;
  using Outcome = SessionTable::Outcome;

  explicit PathTable(SessionTable& table)
      : table_(table), volumes_(table.volumes_), log_(table.options_.log) {}

  Outcome attach(Client& client, const PathRequest& request, TimePoint now);
  Outcome take_over(Client& client, TimePoint now);
  Outcome leave(Client& client, TimePoint now);

 private:
  /// Succeeds without beginning a session if the request has to wait.
  Result<> try_to_attach(Client& client, const PathRequest& request, TimePoint now);
  Result<> check_path(const Client& client, const std::string& holder, const std::string& path);
  void look_up_alias(Client& client, const AliasUse& use);
  /// Returns nothing if the request has to wait.
  std::optional<Verdict> judge(Client& client, const std::string& holder, TimePoint now);
  void ask_cluster(Client& client, const std::string& holder, TimePoint now);
  void on_cluster_answer(ExportState& state, ConnectionId id, const std::string& holder,
                         const Result<ClusterVerdict>& answer);
  void begin_session(Client& client, const std::string& holder, const Verdict& verdict);
  /// `generation` is the one that a cluster has granted, or 0.
  void activate(Client& client, std::uint64_t generation);
  Outcome answer_when_safe(Client& client);
  void end_in_order(Client& client, TimePoint now);

  SessionTable& table_;
  ExportTable& volumes_;
  const LogCallback& log_;
};

}  // namespace farblock::exports
