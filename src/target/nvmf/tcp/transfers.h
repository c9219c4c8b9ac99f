// Keeps track of the data that a connection has asked its host for.
#pragma once

#include <list>
#include <vector>

#include "protocol/nvme/tcp_validation.h"
#include "target/nvmf/io_queue.h"

namespace farblock::target::nvmf::tcp {

/// Each write has a tag of its own. The other commands take turns with one tag and one buffer, so
/// that a host cannot make the target set memory aside for data that never comes.
/// Thread: its connection's.
class Transfers {
 public:
  static constexpr std::uint16_t kParameterTag = 0;

  struct Entry : nvme::tcp::Transfer {
    std::byte* data = nullptr;
    Request* write = nullptr;  ///< Null for kParameterTag.
    bool intact = true;
  };

  /// A command other than a write, with its data.
  struct Parameters {
    nvme::Command command;
    std::vector<std::byte> data;
  };

  void allow_writes(std::size_t depth) { entries_.resize(1 + depth); }
  /// `index` is below the depth.
  static std::uint16_t tag_of_write(std::size_t index) { return 1 + index; }
  void begin_write(std::uint16_t tag, Request& write) {
    entries_[tag] = {
        {write.id, static_cast<std::uint32_t>(write.length_bytes)}, write.data().data(), &write};
  }

  /// Returns false if a whole queue of them is waiting already.
  bool add_parameters(const nvme::Command& command) {
    if (waiting_.size() == nvme::kMaxQueueEntries) return false;
    waiting_.push_back({command});
    return true;
  }
  /// Returns the command whose turn has just come, or null.
  const nvme::Command* begin_parameters() {
    if (waiting_.empty() || entries_[kParameterTag].length_bytes != 0) return nullptr;
    Parameters& next = waiting_.front();
    next.data.resize(next.command.sgl.length_bytes());
    entries_[kParameterTag] = {{next.command.id, next.command.sgl.length_bytes()},
                               next.data.data()};
    return &next.command;
  }
  /// Call it when finish() has returned the entry of kParameterTag.
  Parameters take_parameters() {
    Parameters taken = std::move(waiting_.front());
    waiting_.pop_front();
    return taken;
  }

  /// As Receiver::Events::place_data().
  nvme::tcp::Checked<std::byte*> place(const nvme::tcp::DataPdu& pdu, std::uint32_t data_bytes) {
    const Entry entry = pdu.tag < entries_.size() ? entries_[pdu.tag] : Entry{};
    return nvme::tcp::check_data(pdu, data_bytes, entry).map([&] {
      return entry.data + pdu.offset_bytes;
    });
  }
  /// Counts a PDU that was placed and has arrived. Returns its transfer if that is now complete.
  std::optional<Entry> finish(const nvme::tcp::DataPdu& pdu, bool intact) {
    Entry& entry = entries_[pdu.tag];
    entry.intact &= intact;
    entry.received_bytes += pdu.length_bytes;
    if (entry.received_bytes < entry.length_bytes) return std::nullopt;
    return std::exchange(entry, {});
  }

 private:
  std::vector<Entry> entries_{1};  // By tag.
  std::list<Parameters> waiting_;  // The first has its turn.
};

}  // namespace farblock::target::nvmf::tcp
