#include "target/key_rotation.h"

#include <set>

namespace farblock::target {

void add_key_users(const ControlPlane& control, Status& status) {
  for (const RotatingKey& rotating : control.rotating_keys) {
    std::set<exports::ConnectionId> users = control.handler.users_of(rotating.named.key);
    if (control.nvme) users.merge(control.nvme->users_of(rotating.named.key));
    KeyStatus& key = status.rotating_keys.emplace_back(
        KeyStatus{rotating.named.name, rotating.file, rotating.is_old});
    for (exports::VolumeStatus& volume : status.volumes) {
      for (exports::SessionStatus& session : volume.sessions) {
        if (!session.connection || !users.contains(*session.connection)) continue;
        session.uses_old_key |= rotating.is_old;
        key.users.push_back({session.initiator, session.peer, volume.name});
      }
    }
  }
}

}  // namespace farblock::target
