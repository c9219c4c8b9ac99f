#include "service/log/log.h"

#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <optional>

#include "os/error.h"
#include "os/file.h"
#include "os/thread/thread.h"
#include "service/log/log_limiter.h"
#include "service/log/log_text.h"

namespace farblock::service {
namespace {

constexpr std::size_t kMaxLineBytes = 3000;
constexpr std::size_t kMaxPendingBytes = std::size_t{1} << 20U;
constexpr Duration kWaitForLine = std::chrono::milliseconds(100);
constexpr Duration kWaitForFlush = std::chrono::seconds(1);

struct LevelStyle {
  const char* name;
  int priority;  // syslog's.
  int colour;
};
constexpr std::array<LevelStyle, 4> kLevelStyles = {
    {{"debug", 7, 36}, {"info", 6, 32}, {"warning", 4, 33}, {"error", 3, 31}}};

std::string local_time() {
  timespec now{};
  clock_gettime(CLOCK_REALTIME, &now);
  tm parts{};
  localtime_r(&now.tv_sec, &parts);
  std::array<char, 32> text{};
  strftime(text.data(), text.size(), "%FT%T", &parts);
  const long minutes = std::labs(parts.tm_gmtoff) / 60;
  return fmt::format("{}.{:03}{}{:02}:{:02}", text.data(), now.tv_nsec / 1'000'000,
                     parts.tm_gmtoff < 0 ? '-' : '+', minutes / 60, minutes % 60);
}

// A line that cannot be written is lost: there is nowhere to say so.
void write_to_standard_error(std::string_view text) {
  os::write_all(STDERR_FILENO, bytes_of_text(text));
}

// Standard error's one writer. It is never destroyed, since its thread may be blocked for ever.
class LogWriter {
 public:
  static LogWriter& get() {
    static auto* const writer = new LogWriter;
    return *writer;
  }

  void add(LogLevel level, std::string_view line) {
    std::string text = one_line(line.substr(0, kMaxLineBytes));
    if (line.size() > kMaxLineBytes) text += "...";
    std::unique_lock lock(mutex_);
    if (const TimePoint now = os::now(); now >= period_end_) {
      summarise();
      period_end_ = now + LogLimiter::kPeriod;
    }
    const bool had_suppressed = limiter_.has_suppressed();
    if (!limiter_.admit(level, text)) {
      if (!had_suppressed) work_.notify_one();
      return;
    }
    push(level, text);
    // A line should be written before its effects show. After one timeout, no caller waits.
    if (!backlogged_ && (is_file_ || gettid() == getpid()))
      backlogged_ = !drain(lock, kWaitForLine);
  }

  void flush() {
    std::unique_lock lock(mutex_);
    summarise();
    if (stalled_at_ != written_ && !drain(lock, kWaitForFlush)) stalled_at_ = written_;
  }

 private:
  LogWriter() {
    struct stat status {};
    fstat(STDERR_FILENO, &status);
    is_file_ = S_ISREG(status.st_mode);
    const char* const journal = secure_getenv("JOURNAL_STREAM");
    is_journal_ =
        journal != nullptr && journal == fmt::format("{}:{}", status.st_dev, status.st_ino);
    is_terminal_ = isatty(STDERR_FILENO) != 0 && secure_getenv("NO_COLOR") == nullptr;
    if (auto thread = os::start_thread("log", [this] { run(); })) {
      thread->detach();
      has_thread_ = true;
    }
  }

  [[nodiscard]] std::string format_line(LogLevel level, std::string_view text) const {
    const LevelStyle& style = kLevelStyles[static_cast<std::size_t>(level)];
    if (is_journal_) return fmt::format("<{}>{}\n", style.priority, text);
    if (!is_terminal_) return fmt::format("{} {}: {}\n", local_time(), style.name, text);
    return fmt::format("{} \033[{}m{}\033[m: {}\n", local_time(), style.colour, style.name, text);
  }

  void push(LogLevel level, std::string_view text) {
    if (!has_thread_) return write_to_standard_error(format_line(level, text));
    if (pending_bytes_ >= kMaxPendingBytes || lost_ != 0) {
      ++lost_;
      return;
    }
    pending_bytes_ += pending_.emplace_back(format_line(level, text)).size();
    work_.notify_one();
  }

  void summarise() {
    for (const LogLimiter::Summary& summary : limiter_.end_period()) {
      push(summary.level,
           fmt::format("left out {} more like this: {}", summary.suppressed, summary.last));
    }
  }

  bool drain(std::unique_lock<std::mutex>& lock, Duration limit) {
    const std::uint64_t goal = written_ + pending_.size();
    return progress_.wait_for(lock, limit, [&] { return written_ >= goal; });
  }

  [[noreturn]] void run() {
    std::unique_lock lock(mutex_);
    for (;;) {
      if (!pending_.empty()) {
        write_first(lock);
      } else if (!limiter_.has_suppressed()) {
        work_.wait(lock);
      } else if (const TimePoint end = period_end_; os::now() < end) {
        work_.wait_until(lock, end);
      } else {
        summarise();
      }
    }
  }

  void write_first(std::unique_lock<std::mutex>& lock) {
    const std::string line = std::move(pending_.front());
    lock.unlock();
    write_to_standard_error(line);
    lock.lock();
    pending_.pop_front();
    pending_bytes_ -= line.size();
    ++written_;
    progress_.notify_all();
    if (!pending_.empty()) return;
    backlogged_ = false;
    if (const std::uint64_t lost = std::exchange(lost_, 0); lost != 0) {
      push(LogLevel::kWarning, fmt::format("lost {} lines while standard error was blocked", lost));
    }
  }

  bool is_file_ = false;
  bool is_journal_ = false;
  bool is_terminal_ = false;
  bool has_thread_ = false;

  std::mutex mutex_;  // Never held while the thread writes.
  std::condition_variable work_;
  std::condition_variable progress_;
  LogLimiter limiter_;
  TimePoint period_end_;
  std::deque<std::string> pending_;  // The first stays while it is being written.
  std::size_t pending_bytes_ = 0;
  std::uint64_t written_ = 0;
  std::uint64_t lost_ = 0;
  bool backlogged_ = false;
  std::optional<std::uint64_t> stalled_at_;  // The line at which a flush has timed out.
};

}  // namespace

LogCallback open_log(LogLevel min_level) {
  const std::shared_ptr<LogWriter> writer(&LogWriter::get(),
                                          [](LogWriter* last) { last->flush(); });
  return [writer, min_level](LogLevel level, std::string_view line) {
    if (level >= min_level) writer->add(level, line);
  };
}

void flush_log() { LogWriter::get().flush(); }

}  // namespace farblock::service
