#include "capi/errors.h"

#include <array>
#include <cstdio>
#include <exception>
#include <new>
#include <stdexcept>
#include <system_error>

namespace farblock::capi {
namespace {

static_assert(FARBLOCK_TRUNCATED == static_cast<int>(Errc::kTruncated));

struct Refusal {
  const char* name;
  const char* problem;
  Errc code;
};

// It has no destructor, so a thread can still fail while it exits.
struct LastError {
  const char* function;  // Set while `text` has yet to be made from these three.
  const char* rule;
  Errc code;
  std::array<char, 2048> text;
};
thread_local LastError last_error;

template <typename... Texts>
farblock_status set_message(Errc code, const char* format, Texts... texts) {
  auto& text = last_error.text;
  last_error.function = nullptr;
  if (std::snprintf(text.data(), text.size(), format, texts...) >= std::ssize(text)) {
    std::snprintf(&text[text.size() - sizeof "..."], sizeof "...", "...");
  }
  return static_cast<farblock_status>(code);
}

const char* advice_for(const LastError& error) {
  switch (error.code) {
    case Errc::kInvalidArgument: return error.rule;
    case Errc::kQueueFull: return "try again when some operations have completed";
    case Errc::kReadOnly: return "open the disk with FARBLOCK_DISK_WRITABLE";
    case Errc::kAccessDenied: return "the region's owner does not grant that access";
    case Errc::kOutOfRange: return "the range must lie inside the remote region";
    case Errc::kDisconnected: return "the connection is closing, has ended, or is a parent's";
    case Errc::kNotFound: return "no unmatched receive has that context";
    case Errc::kUnsupported: return "the region is not persistent, or the peer is too old";
    case Errc::kBusy: return "an operation or a peer can still touch it: poll, and try again";
    default: return nullptr;
  }
}

}  // namespace

farblock_status report(const Error& error) {
  return set_message(error.code, "%s", error.message.c_str());
}

farblock_status report(const char* function, Errc code, const char* rule) {
  LastError& error = last_error;
  error.function = function;
  error.rule = rule;
  error.code = code;
  return static_cast<farblock_status>(code);
}

void rethrow_if_cancelled() {
  if (!std::current_exception()) throw;
}

farblock_status report_exception(const char* function) {
  rethrow_if_cancelled();
  try {
    throw;
  } catch (const Refusal& refusal) {
    return set_message(refusal.code, "%s: `%s` %s", function, refusal.name, refusal.problem);
  } catch (const std::bad_alloc&) {
    return set_message(Errc::kNoResources, "%s: out of memory", function);
  } catch (const std::length_error&) {
    return set_message(Errc::kNoResources, "%s: a size is too large for memory", function);
  } catch (const std::system_error& error) {  // Such as a thread that cannot be started.
    return set_message(Errc::kNoResources, "%s: %s", function, error.what());
  } catch (const std::exception& error) {
    return set_message(Errc::kIo, "%s: an exception was thrown: %s", function, error.what());
  } catch (...) {
    return set_message(Errc::kIo, "%s: an exception was thrown", function);
  }
}

void refuse(const char* name, const char* problem, Errc code) {
  throw Refusal{name, problem, code};
}

extern "C" const char* farblock_last_error() {
  const LastError& error = last_error;
  if (error.function != nullptr) {
    const char* advice = advice_for(error);
    set_message(error.code, "%s: %s%s%s", error.function, describe(error.code).data(),
                advice != nullptr ? "; " : "", advice != nullptr ? advice : "");
  }
  return error.text.data();
}

// These two texts are string literals, so they end in a zero.

extern "C" const char* farblock_describe(farblock_status status) {
  const bool fits = status >= 0 && status <= UINT16_MAX;
  return describe(static_cast<Errc>(fits ? status : UINT16_MAX)).data();
}

extern "C" const char* farblock_version() { return version().data(); }

}  // namespace farblock::capi
