#include "os/text/spelling.h"

#include <algorithm>
#include <numeric>

#include "os/text/lists.h"

namespace farblock {
namespace {

constexpr std::size_t kMaxWord = 64;
constexpr std::size_t kMinPart = 3;

std::string normal_spelling(std::string_view word) {
  std::string normal = lower_case(word);
  std::ranges::replace(normal, '_', '-');
  return normal;
}

/// How many letters must be added, dropped, replaced or swapped with their neighbour.
std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::vector<std::size_t>> cost(from.size() + 1,
                                             std::vector<std::size_t>(to.size() + 1));
  std::iota(cost[0].begin(), cost[0].end(), 0);
  for (std::size_t i = 1; i <= from.size(); ++i) {
    cost[i][0] = i;
    for (std::size_t j = 1; j <= to.size(); ++j) {
      const std::size_t replaced = cost[i - 1][j - 1] + (from[i - 1] == to[j - 1] ? 0 : 1);
      cost[i][j] = std::min({replaced, cost[i - 1][j] + 1, cost[i][j - 1] + 1});
      if (i > 1 && j > 1 && from[i - 1] == to[j - 2] && from[i - 2] == to[j - 1]) {
        cost[i][j] = std::min(cost[i][j], cost[i - 2][j - 2] + 1);
      }
    }
  }
  return cost.back().back();
}

bool is_part_of(const std::string& part, const std::string& word) {
  return part.size() >= kMinPart &&
         (word.starts_with(part) || ("-" + word + "-").find("-" + part + "-") != std::string::npos);
}

}  // namespace

std::optional<std::string> nearest_word(std::string_view typed,
                                        const std::vector<std::string>& words) {
  if (typed.size() > kMaxWord) return std::nullopt;
  const std::string normal = normal_spelling(typed);
  std::optional<std::string> nearest;
  std::size_t least = SIZE_MAX;
  for (const std::string& word : words) {
    const std::string known = normal_spelling(word);
    const std::size_t distance = edit_distance(normal, known);
    const bool near =
        3 * distance <= std::max(normal.size(), known.size()) || is_part_of(normal, known);
    if (near && distance < least) {
      nearest = word;
      least = distance;
    }
  }
  return nearest;
}

}  // namespace farblock
