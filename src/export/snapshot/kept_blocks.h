// What a view keeps of the blocks that writers replace: an unnamed file, and the saver that fills
// it.
#pragma once

#include <memory>
#include <stop_token>

#include "export/snapshot/block_saver.h"
#include "export/snapshot/source.h"
#include "os/fd.h"

namespace farblock::exports::snapshots {

/// Thread: any. Making and destroying it blocks.
class KeptBlocks {
 public:
  /// In the whole process, since each costs memory and threads. SessionViews limits each volume's.
  static constexpr unsigned kMaxForReaders = 64;

  /// Fixes the moment. `source` and `check` must outlive the result. Errors: see open_view().
  static Result<std::unique_ptr<KeptBlocks>> start(ExportedVolume& source, std::uint64_t size_bytes,
                                                   const SourceCheck& check, bool for_reader,
                                                   const LogCallback& log,
                                                   const std::stop_token& stop);
  KeptBlocks(const KeptBlocks&) = delete;
  ~KeptBlocks();

  [[nodiscard]] BlockSaver& saver() const { return *saver_; }
  /// Replaces the saved units in a completed read of the source with their old content. Blocks.
  Result<> restore(const volume::Request& read) const;

 private:
  KeptBlocks() = default;
  Result<> open_file(const ExportedVolume& source, std::uint64_t size_bytes);

  bool is_counted_ = false;
  os::Fd fd_;
  std::optional<CopyFile> file_;
  std::shared_ptr<BlockSaver> saver_;
};

}  // namespace farblock::exports::snapshots
