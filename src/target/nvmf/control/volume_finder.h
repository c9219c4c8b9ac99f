// Finds the volume that a new admin queue asks for, and has it opened if it is a pool's.
#pragma once

#include <optional>
#include <string>

#include "target/nvmf/control/context.h"

namespace farblock::target::nvmf {

/// While it waits it is a client of the session table, under the admin queue's id. An answer makes
/// that id due in ControlContext::due.
class VolumeFinder final : private exports::FrontEnd {
 public:
  /// The volume is null for discovery. It is valid until the next SessionTable::advance().
  using Outcome = std::optional<Result<const exports::ExportedVolume*>>;

  VolumeFinder(ControlContext& context, ConnectionId admin_queue)
      : context_(context), id_(admin_queue) {}

  /// Returns nothing while it waits. Errors: those of Subsystems::find().
  Outcome advance(const Host& host);
  /// Call it at the end, unless a VolumeSession has taken the client over.
  void end();

 private:
  void on_reply(ConnectionId id, const Result<exports::ControlReply>& reply) override;
  void on_mark(ConnectionId /*id*/, const Result<block::WriteMark>& /*mark*/) override {}
  void on_grown(ConnectionId /*id*/, const exports::VolumeView& /*volume*/) override {}
  void on_evicted(ConnectionId id) override;

  Outcome ask(exports::Peer peer, exports::ControlRequest request);

  ControlContext& context_;
  const ConnectionId id_;
  bool waiting_ = false;
  bool evicted_ = false;
  bool has_looked_up_ = false;
  std::string queried_;
  std::optional<Error> error_;  // Of the last request.
};

}  // namespace farblock::target::nvmf
