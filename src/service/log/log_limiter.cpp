#include "service/log/log_limiter.h"

#include <algorithm>
#include <cctype>

namespace farblock::service {
namespace {

constexpr std::size_t kLevels = static_cast<std::size_t>(LogLevel::kError) + 1;
constexpr std::size_t kMaxWords = 24;
constexpr std::size_t kMaxVariants = 8;  // Of one word, before the others count as one.
constexpr std::size_t kMaxNodes = 8192;
constexpr std::string_view kAnyWord = "*";

bool is_number_or_address(std::string_view word) {
  const auto first = std::find_if(word.begin(), word.end(),
                                  [](unsigned char letter) { return std::isalnum(letter) != 0; });
  return (first != word.end() && *first <= '9') || word.find("://") != std::string_view::npos;
}

}  // namespace

LogLimiter::Kind& LogLimiter::kind_of(LogLevel level, std::string_view line) {
  if (kinds_.empty()) kinds_.resize(kLevels);
  auto at = static_cast<std::size_t>(level);
  for (std::size_t depth = 0; depth < kMaxWords && !line.empty(); ++depth) {
    std::string_view word = line.substr(0, line.find(' '));
    line.remove_prefix(std::min(word.size() + 1, line.size()));
    auto& next = kinds_[at].next;
    if (is_number_or_address(word) || (next.size() >= kMaxVariants && !next.contains(word))) {
      word = kAnyWord;
    }
    if (const auto known = next.find(word); known != next.end()) {
      at = known->second;
      continue;
    }
    // A full trie still distinguishes the first three words, which have few variants.
    if (kinds_.size() >= kMaxNodes && depth >= 3) break;
    at = kinds_.size();
    next.emplace(word, at);
    kinds_.emplace_back();
  }
  return kinds_[at];
}

bool LogLimiter::admit(LogLevel level, std::string_view line) {
  Kind& kind = kind_of(level, line);
  if (kind.written < (level >= LogLevel::kWarning ? kMaxWarnings : kMaxInfoLines)) {
    ++kind.written;
    return true;
  }
  kind.summary = {level, kind.summary.suppressed + 1, std::string(line)};
  has_suppressed_ = true;
  return false;
}

std::vector<LogLimiter::Summary> LogLimiter::end_period() {
  std::vector<Summary> summaries;
  for (Kind& kind : kinds_) {
    if (kind.summary.suppressed != 0) summaries.push_back(std::move(kind.summary));
  }
  *this = {};
  return summaries;
}

}  // namespace farblock::service
