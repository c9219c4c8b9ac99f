#include "export/flush_records.h"

#include <algorithm>
#include <tuple>

#include "export/flush_ledger.h"

namespace farblock::exports {
namespace {

constexpr std::uint32_t kUnflushed = block::WriterNote::kUnflushed;
constexpr std::uint64_t kFlagBits = kUnflushed | block::WriterNote::kLost;

// One Le64 follows for each client: the hash of its name, with its flags as the lowest bits.
struct StoredEpoch {
  Le64 boot;
  Le64 failed_syncs;
};
static_assert(sizeof(StoredEpoch) == 16);

// The lowest bits of this hash can be all that tells two similar names apart, so they are moved up.
std::uint64_t record_key(const std::string& holder) { return stable_hash(holder) << 2; }

}  // namespace

FlushRecords::FlushRecords(std::string_view stored, CacheEpoch epoch) {
  Bytes rest = bytes_of_text(stored);
  const auto then = take<StoredEpoch>(rest);
  if (!then) return;
  const bool cache_lost = then->boot != epoch.boot || then->failed_syncs != epoch.failed_syncs;
  while (const auto word = take<Le64>(rest)) {
    auto flags = static_cast<std::uint32_t>(*word & kFlagBits);
    if (cache_lost && (flags & kUnflushed) != 0) flags |= block::WriterNote::kLost;
    records_[*word & ~kFlagBits] = {std::make_shared<FlushLedger>(flags, epoch.failed_syncs)};
  }
}

std::string FlushRecords::stored(CacheEpoch epoch) {
  std::string words;
  for (auto next = records_.begin(); next != records_.end();) {
    const auto& [key, record] = *next;
    const std::uint32_t flags =
        record.ledger->flags(epoch.failed_syncs) | (record.writers != 0 ? kUnflushed : 0);
    if (flags != 0) words += raw_text_of(Le64(key | flags));
    next = flags == 0 && record.sessions == 0 ? records_.erase(next) : std::next(next);
  }
  return words.empty() ? words : raw_text_of(StoredEpoch{epoch.boot, epoch.failed_syncs}) + words;
}

bool FlushRecords::is_unflushed_in(std::string_view stored, const std::string& holder) {
  Bytes rest = bytes_of_text(stored);
  if (!take<StoredEpoch>(rest)) return false;
  const std::uint64_t key = record_key(holder);
  while (const auto word = take<Le64>(rest)) {
    if ((*word & ~kFlagBits) == key) return (*word & kUnflushed) != 0;
  }
  return false;
}

std::shared_ptr<FlushLedger> FlushRecords::find(const std::string& holder) const {
  const auto found = records_.find(record_key(holder));
  return found == records_.end() ? nullptr : found->second.ledger;
}

bool FlushRecords::has_room_for(const std::string& holder) const {
  return records_.size() < kMaxClients || records_.contains(record_key(holder)) ||
         std::ranges::any_of(records_, [](const auto& each) { return each.second.sessions == 0; });
}

std::shared_ptr<FlushLedger> FlushRecords::open(const std::string& holder, CacheEpoch epoch) {
  const std::uint64_t key = record_key(holder);
  if (records_.size() >= kMaxClients && !records_.contains(key)) {
    records_.erase(std::ranges::min_element(records_, {}, [](const auto& each) {
      return std::tuple(each.second.sessions, each.second.closed_at);
    }));
  }
  Record& record = records_[key];
  if (!record.ledger) record.ledger = std::make_shared<FlushLedger>(0, epoch.failed_syncs);
  ++record.sessions;
  return record.ledger;
}

void FlushRecords::start_writing(const std::string& holder) {
  Record& record = records_.at(record_key(holder));
  ++record.writers;
  record.flush_tried = false;
}

void FlushRecords::close(const std::string& holder, bool was_writing) {
  Record& record = records_.at(record_key(holder));
  --record.sessions;
  if (was_writing) --record.writers;
  record.closed_at = ++closes_;
}

bool FlushRecords::Record::needs_flush(CacheEpoch epoch) const {
  return writers == 0 && !flush_tried && (ledger->flags(epoch.failed_syncs) & kUnflushed) != 0;
}

bool FlushRecords::begin_flush(CacheEpoch epoch) {
  if (flushing_) return false;
  for (auto& [key, record] : records_) {
    if (!record.needs_flush(epoch)) continue;
    record.flush = record.ledger->begin_flush();
    flushing_ = record.flush_tried = true;
  }
  return flushing_;
}

void FlushRecords::end_flush(Errc result, CacheEpoch epoch) {
  flushing_ = false;
  for (auto& [key, record] : records_) {
    if (record.flush == 0) continue;
    record.ledger->end_own_flush(std::exchange(record.flush, 0), result, epoch.failed_syncs);
  }
}

bool FlushRecords::awaits_flush(const std::string& holder, CacheEpoch epoch) const {
  const auto found = records_.find(record_key(holder));
  return found != records_.end() && (found->second.flush != 0 || found->second.needs_flush(epoch));
}

}  // namespace farblock::exports
