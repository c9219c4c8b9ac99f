// `farblock copy`, and its progress line.
#include <unistd.h>

#include <cstdio>

#include "cli/commands.h"
#include "cli/tool_flags.h"
#include "os/clock.h"
#include "os/text/units.h"
#include "tools/copy/copy.h"

namespace farblock::cli {
namespace {

/// Shows the progress in one line of a terminal, which it overwrites.
class ProgressLine {
 public:
  ~ProgressLine() {
    if (progress_.done_bytes == 0) return;
    draw();
    std::fputc('\n', stderr);
  }

  void update(const tools::CopyProgress& progress) {
    if (progress.done_bytes <= progress_.done_bytes) {
      draw();
      std::fputs("\nreading the source again, to see that it has not changed\n", stderr);
      start_ = os::now();
    }
    progress_ = progress;
    if (os::now() - drawn_ >= std::chrono::milliseconds(200)) draw();
  }

 private:
  void draw() {
    drawn_ = os::now();
    const auto [done_bytes, read_bytes, total_bytes] = progress_;
    std::string line = format_size(done_bytes);
    if (total_bytes) {
      const double part = static_cast<double>(done_bytes) / static_cast<double>(*total_bytes);
      line += fmt::format(" of {} ({}%)", format_size(*total_bytes), static_cast<int>(part * 100));
    }
    // Holes take next to no time, so the rate leaves them out.
    if (read_bytes != done_bytes) line += fmt::format(", {} of data", format_size(read_bytes));
    const auto rate =
        static_cast<std::uint64_t>(static_cast<double>(read_bytes) / in_seconds(drawn_ - start_));
    std::fprintf(stderr, "\r%s, %s/s\x1b[K", line.c_str(), format_size(rate).c_str());
  }

  TimePoint start_ = os::now();
  TimePoint drawn_;
  tools::CopyProgress progress_;
};

Result<> run_copy(tools::CopyOptions options) {
  ProgressLine line;
  if (isatty(STDERR_FILENO) != 0) {
    options.progress = [&line](const tools::CopyProgress& progress) { line.update(progress); };
    options.disk.log = [log = options.disk.log](LogLevel level, std::string_view text) {
      if (level >= LogLevel::kWarning) std::fputs("\r\x1b[K", stderr);
      log(level, text);
    };
  }
  return tools::copy(options);
}

}  // namespace

void add_copy(Command& program) {
  Command& command = program.subcommand("copy", "Copy between disks, files and pipes");
  auto& options = command.keep<tools::CopyOptions>();
  command
      .argument("SOURCE", options.source, "A file, a device, an address, or - for standard input")
      .required();
  command.argument("DESTINATION", options.destination, "The same, with - for standard output")
      .required();
  command.toggle("raw", options.raw, "Copy a VM image or a compressed file as it is");
  command.toggle("allow-inconsistent", options.allow_inconsistent,
                 "Succeed even if the source is written meanwhile");
  command.toggle("in-place", options.in_place,
                 "Write over an existing file; a failure leaves it damaged");
  add_io_flags(command, options.disk);
  add_connection_flags(command, options.disk);
  command.footer = kAddressForms;
  command.action = [&options] { return run_copy(options); };
}

}  // namespace farblock::cli
