// Lets a volume's writer take back the space that unfinished snapshots hold on its filesystem.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>

namespace farblock::exports {

/// The same for all files that share free space.
enum class FilesystemId : std::uint64_t { kNone = 0 };

/// Gives kNone if `fd` is negative. May block.
FilesystemId filesystem_of(int fd);

/// The space of one file, which any writer in this process may recall. Thread: any.
class SpaceLoan {
 public:
  /// `give_back` frees the space and calls note_returned(). It runs on the thread of recall_all().
  SpaceLoan(FilesystemId filesystem, std::function<void()> give_back);
  SpaceLoan(const SpaceLoan&) = delete;
  ~SpaceLoan() { end(); }

  /// Call it before the file takes space.
  void note_taken() { entry_->holds_space = true; }
  void note_returned();
  [[nodiscard]] bool holds_space() const { return entry_->holds_space; }
  /// Waits for a `give_back` that is running. There is none after this.
  void end();

  /// Whether recall_all() would free anything. Does not block.
  static bool any_on(FilesystemId filesystem);
  /// Blocks until the space is free.
  static void recall_all(FilesystemId filesystem);
  /// Rises with each note_returned(), before any_on() shows it.
  static std::uint64_t returns();

 private:
  struct Entry {
    FilesystemId filesystem = FilesystemId::kNone;
    std::atomic<bool> holds_space{false};
    std::mutex mutex;  // Held while `give_back` runs.
    std::function<void()> give_back;
  };
  struct Ledger;

  static Ledger& ledger();

  const std::shared_ptr<Entry> entry_ = std::make_shared<Entry>();
};

}  // namespace farblock::exports
