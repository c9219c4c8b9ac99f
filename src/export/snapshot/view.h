// A read-only volume that shows one moment of another, for as long as it is open.
//
// A read goes to the source, as any other does. If none of its units is saved when it completes,
// then no change of them was admitted, and it is right. Otherwise a thread puts the old content in.
#pragma once

#include <deque>

#include "export/snapshot/kept_blocks.h"
#include "volume/blocking_executor.h"

namespace farblock::exports::snapshots {

class View final : public volume::Volume {
 public:
  /// As open_view(), but it never uses the storage's own snapshots. A view that is not `for_reader`
  /// is the target's own: it does not count against the readers' limits, and logs nothing.
  static Result<std::shared_ptr<View>> open(ExportedVolume& source, std::uint64_t size_bytes,
                                            bool for_reader, const LogCallback& log,
                                            const std::stop_token& stop);
  View(ExportedVolume& source, std::uint64_t size_bytes,
       std::shared_ptr<volume::BlockingExecutor::Pool> pool);

  [[nodiscard]] const volume::Info& info() const override { return info_; }
  [[nodiscard]] std::optional<Damage> damage() const override;
  [[nodiscard]] std::string storage_name() const override { return source_.storage_name(); }
  Result<block::ExtentMap> extents(block::Extent range, std::size_t max_extents) override;
  void execute(volume::Request& request) override;

  /// Fails, with the cause, once the view has lost its moment. Does not block.
  [[nodiscard]] Result<> check() const;
  /// Says that the range, which is whole steps, will not be read again. Does not block.
  void forget(Range range);

 private:
  struct SourceRead : volume::Request {
    View* view = nullptr;
    volume::Request* parent = nullptr;
  };
  // Those of one channel.
  struct SourceReads {
    std::deque<SourceRead> all;
    std::vector<SourceRead*> free;
  };

  void on_source_read(volume::Request& request, Errc result);
  void restore(volume::Request& request);
  [[nodiscard]] Errc result_of_read() const;

  volume::Volume& source_;
  const volume::Info info_;
  volume::MappedFile* const mapped_file_;
  const SourceCheck check_;
  std::unique_ptr<KeptBlocks> kept_;  // Null if the source is read-only.
  const volume::PerChannel<SourceReads> reads_;
  volume::BlockingExecutor restorer_;
};

}  // namespace farblock::exports::snapshots
