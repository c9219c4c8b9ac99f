// The authentication commands of one worker's connections, on their way to the control thread.
#pragma once

#include <list>
#include <map>
#include <optional>
#include <vector>

#include "export/session.h"
#include "protocol/nvme/command.h"

namespace farblock::target::nvmf {

/// Any stranger can send such a command, and it can cost the control thread milliseconds. That
/// thread also answers the keep-alive commands of all hosts. So it gets these one at a time, with
/// the connections taking turns, and never gets those of a connection that has gone.
/// Thread: its worker's.
class ProofLine {
 public:
  struct Item {
    exports::ConnectionId id;
    nvme::Command command;
    std::vector<std::byte> data;
  };

  void add(Item item) {
    const auto [place, is_new] = places_.try_emplace(item.id);
    if (is_new) place->second = line_.emplace(line_.end());
    place->second->push_back(std::move(item));
  }

  /// Drops what that connection has waiting.
  void remove(exports::ConnectionId id) {
    if (const auto place = places_.extract(id)) line_.erase(place.mapped());
  }

  /// Returns nothing if none waits, or until finish() has been called for the last one.
  std::optional<Item> begin_next() {
    if (line_.empty() || is_busy_) return std::nullopt;
    is_busy_ = true;
    Item next = std::move(line_.front().front());
    line_.front().pop_front();
    if (line_.front().empty()) {
      remove(next.id);
    } else {
      line_.splice(line_.end(), line_, line_.begin());
    }
    return next;
  }
  void finish() { is_busy_ = false; }

 private:
  using Line = std::list<std::list<Item>>;  // One list for each connection. None is empty.

  Line line_;
  std::map<exports::ConnectionId, Line::iterator> places_;
  bool is_busy_ = false;
};

}  // namespace farblock::target::nvmf
