#include "fabric/providers/ucx/ucp/runtime.h"

#include <dlfcn.h>
#include <sys/utsname.h>
#include <ucs/debug/debug.h>
#include <ucs/debug/log_def.h>

#include <array>
#include <csignal>
#include <cstdarg>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <vector>

#include "fabric/providers/host.h"
#include "fabric/setup/providers.h"
#include "os/error.h"
#include "os/text/units.h"

namespace farblock::fabric::ucx {
namespace {

struct Routes {
  std::mutex mutex;
  std::vector<const LogCallback*> callbacks;
};

// Never destroyed: UCX's thread and its exit handlers may log after static destructors have run.
Routes& routes() {
  static auto* const all = new Routes;
  return *all;
}

thread_local LogCapture* current_capture = nullptr;

bool is_set(const char* variable) { return std::getenv(variable) != nullptr; }

bool user_chose_log_file() {
  const char* const file = std::getenv("UCX_LOG_FILE");
  return file != nullptr && std::strcmp(file, kUcxLogWhileLoading) != 0;
}

void pass_on(LogLevel level, const char* text) {
  const std::lock_guard lock(routes().mutex);
  if (!routes().callbacks.empty()) {
    log(*routes().callbacks.back(), level, "UCX: {}", printable(text));
  } else if (is_set("UCX_LOG_LEVEL")) {
    std::fprintf(stderr, "UCX: %s\n", text);
  }
}

bool is_needless(std::string_view line) {
  // Only our own defaults are reported so, when the user has left their transport out.
  if (line.starts_with("invalid configuration")) return true;
  const bool about_fork = line.starts_with("IB: ibv_fork_init() was disabled") ||
                          line.starts_with("IB: data corruption might occur");
  return about_fork && fork_copies_pinned_pages();
}

ucs_log_func_rc_t on_log(const char* /*file*/, unsigned /*line*/, const char* /*function*/,
                         ucs_log_level_t level, const ucs_log_component_config_t* /*component*/,
                         const char* format, va_list arguments) {
  const int system_error = errno;
  std::array<char, 1024> text{};
  std::vsnprintf(text.data(), text.size(), format, arguments);
  const bool serious = level <= UCS_LOG_LEVEL_WARN;
  const bool kept = level <= UCS_LOG_LEVEL_ERROR && current_capture != nullptr;
  if (kept && current_capture->text.empty()) {
    current_capture->text = printable(text.data());
    current_capture->system_error = system_error;
  }
  const bool needless = is_needless(text.data());
  const bool to_file = user_chose_log_file();
  if (!to_file && !kept && !needless) {
    pass_on(serious ? LogLevel::kWarning : LogLevel::kInfo, text.data());
  }
  errno = system_error;
  return to_file ? UCS_LOG_FUNC_RC_CONTINUE : UCS_LOG_FUNC_RC_STOP;
}

const void* library_of(const void* address) {
  Dl_info info{};
  return dladdr(address, &info) != 0 ? info.dli_fbase : nullptr;
}

void restore_handler(int signal) {
  struct sigaction action {};
  sigaction(signal, nullptr, &action);
  if (library_of(reinterpret_cast<void*>(action.sa_handler)) ==
      library_of(reinterpret_cast<void*>(&ucs_debug_disable_signal))) {
    ucs_debug_disable_signal(signal);
  }
}

}  // namespace

void configure_runtime() {
  ucs_log_push_handler(on_log);
  if (!is_set("UCX_HANDLE_ERRORS") && !is_set("UCX_ERROR_SIGNALS")) {
    for (const int signal : {SIGILL, SIGSEGV, SIGBUS, SIGFPE}) restore_handler(signal);
  }
  if (!is_set("UCX_DEBUG_SIGNO")) restore_handler(SIGHUP);
}

LogRoute::LogRoute(LogCallback callback) : callback_(std::move(callback)) {
  const std::lock_guard lock(routes().mutex);
  if (callback_) routes().callbacks.push_back(&callback_);
}

LogRoute::~LogRoute() {
  const std::lock_guard lock(routes().mutex);
  std::erase(routes().callbacks, &callback_);
}

std::string capture_report(const std::function<void(FILE*)>& print) {
  char* text = nullptr;
  std::size_t size_bytes = 0;
  FILE* stream = open_memstream(&text, &size_bytes);
  if (stream == nullptr) return {};
  print(stream);
  std::fclose(stream);
  std::string report(text, size_bytes);
  std::free(text);
  return report;
}

Error error_of(ucs_status_t status) {
  const auto with = [&](Errc code) {
    return make_error(code, "UCX reports '{}'", ucs_status_string(status));
  };
  switch (status) {
    case UCS_ERR_NO_MEMORY:
    case UCS_ERR_EXCEEDS_LIMIT: return with(Errc::kNoResources);
    case UCS_ERR_INVALID_PARAM:
    case UCS_ERR_INVALID_ADDR: return with(Errc::kInvalidArgument);
    case UCS_ERR_NO_DEVICE:
    case UCS_ERR_UNSUPPORTED: return with(Errc::kUnsupported);
    case UCS_ERR_BUSY: return with(Errc::kBusy);
    default: return with(Errc::kIo);
  }
}

bool fork_copies_pinned_pages() {
  utsname system{};
  return uname(&system) == 0 && strverscmp(system.release, "5.12") >= 0;
}

LogCapture::LogCapture() { current_capture = this; }

LogCapture::~LogCapture() { current_capture = nullptr; }

Error LogCapture::explain(ucs_status_t status) const {
  Error error = error_of(status);
  if (!text.empty()) error.message = fmt::format("UCX reports '{}'", text);
  // An RDMA device pins its queues and buffers too, so any step can run into the limit.
  if (system_error == ENOMEM && memlock_limit_bytes() != RLIM_INFINITY) {
    return make_error(Errc::kNoResources,
                      "{}; the locked-memory limit is {}; raise it with `ulimit -l`, or "
                      "LimitMEMLOCK= in the systemd unit",
                      error.message, format_size(memlock_limit_bytes()));
  }
  return error;
}

}  // namespace farblock::fabric::ucx
