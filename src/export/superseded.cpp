#include "export/superseded.h"

#include <algorithm>

namespace farblock::exports {
namespace {

// The multiplication spreads a difference in a name's last byte to the highest bits.
std::uint64_t bit_of_name(std::uint64_t name) {
  return std::uint64_t{1} << (name * 0x9e3779b97f4a7c15 >> 58);
}

}  // namespace

Superseded Superseded::parse(std::string_view stored) {
  Bytes rest = bytes_of_text(stored);
  Superseded parsed;
  parsed.older_ = take<Entry>(rest).value_or(Entry{});
  while (const auto entry = take<Entry>(rest)) parsed.latest_.push_back(*entry);
  return parsed;
}

std::string Superseded::stored() const {
  if (older_.name == 0 && latest_.empty()) return "";
  std::string text = raw_text_of(older_);
  for (const Entry& entry : latest_) text += raw_text_of(entry);
  return text;
}

void Superseded::add(const std::string& holder, std::uint64_t generation) {
  remove(holder);
  latest_.push_back({stable_hash(holder), generation});
  while (latest_.size() > kMaxExact) {
    older_ = {older_.name | bit_of_name(latest_.front().name), latest_.front().generation};
    latest_.erase(latest_.begin());
  }
}

void Superseded::remove(const std::string& holder) {
  std::erase_if(latest_,
                [name = stable_hash(holder)](const Entry& each) { return each.name == name; });
}

std::uint64_t Superseded::since(const std::string& holder) const {
  const std::uint64_t name = stable_hash(holder);
  const auto found =
      std::ranges::find_if(latest_, [&](const Entry& each) { return each.name == name; });
  if (found != latest_.end()) return found->generation;
  return (older_.name & bit_of_name(name)) != 0 ? older_.generation.get() : 0;
}

}  // namespace farblock::exports
