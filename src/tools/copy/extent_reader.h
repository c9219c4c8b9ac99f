// A disk's extents, fetched ahead of their use by a thread of its own.
#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "tools/copy/data_map.h"

namespace farblock::tools {

/// Thread: one at a time.
class ExtentReader final : public DataMap {
 public:
  /// Describes `disk`, which must outlive it, from `start` to `end`. All after that counts as data.
  static Result<std::unique_ptr<ExtentReader>> create(Disk& disk, std::uint64_t start,
                                                      std::uint64_t end);
  ExtentReader(Disk& disk, std::uint64_t start, std::uint64_t end)
      : disk_(disk), end_(end), known_end_(start) {}
  /// Waits for the answer that is on its way.
  ~ExtentReader() override;

  Result<Extent> next_data(std::uint64_t start, std::uint64_t end) override;
  /// The same without waiting: what has not been fetched yet counts as data.
  Extent next_known_data(std::uint64_t start, std::uint64_t end);

 private:
  void fetch_all();
  void skip_to(std::uint64_t start);
  [[nodiscard]] Extent first_data(std::uint64_t start, std::uint64_t end) const;

  Disk& disk_;
  const std::uint64_t end_;
  std::mutex mutex_;
  std::condition_variable fetched_;
  std::condition_variable consumed_;
  std::deque<Extent> data_;  // All that is still of use before `known_end_`.
  std::uint64_t known_end_;
  std::optional<Error> failure_;
  bool stopping_ = false;
  std::jthread thread_;
};

}  // namespace farblock::tools
