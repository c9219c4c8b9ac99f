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
    if (done_bytes_ == 0) return;
    draw();
    std::fputc('\n', stderr);
  }

  void update(std::uint64_t done_bytes, std::optional<std::uint64_t> total_bytes) {
    if (done_bytes <= done_bytes_) {
      draw();
      std::fputs("\nreading the source again, to see that it has not changed\n", stderr);
      start_ = os::now();
    }
    done_bytes_ = done_bytes;
    total_bytes_ = total_bytes;
    if (os::now() - drawn_ >= std::chrono::milliseconds(200)) draw();
  }

 private:
  void draw() {
    drawn_ = os::now();
    const auto done = static_cast<double>(done_bytes_);
    std::string line = format_size(done_bytes_);
    if (total_bytes_) {
      line += fmt::format(" of {} ({}%)", format_size(*total_bytes_),
                          static_cast<int>(done / static_cast<double>(*total_bytes_) * 100));
    }
    const auto rate = static_cast<std::uint64_t>(done / in_seconds(drawn_ - start_));
    std::fprintf(stderr, "\r%s, %s/s\x1b[K", line.c_str(), format_size(rate).c_str());
  }

  TimePoint start_ = os::now();
  TimePoint drawn_;
  std::uint64_t done_bytes_ = 0;
  std::optional<std::uint64_t> total_bytes_;
};

Result<> run_copy(tools::CopyOptions options) {
  ProgressLine line;
  if (isatty(STDERR_FILENO) != 0) {
    options.progress = [&line](auto done, auto total) { line.update(done, total); };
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
