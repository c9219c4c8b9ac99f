#include "os/error.h"

#include <cstdio>
#include <cstdlib>
#include <system_error>

namespace farblock {
namespace {

// The code's name in JSON and metrics, and its words in messages.
std::pair<std::string_view, std::string_view> name_and_words(Errc code) {
  switch (code) {
    case Errc::kOk: return {"", "success"};
    case Errc::kInvalidArgument: return {"invalid_argument", "invalid argument"};
    case Errc::kQueueFull: return {"queue_full", "the queue is full"};
    case Errc::kTimedOut: return {"timed_out", "timed out"};
    case Errc::kDisconnected: return {"disconnected", "disconnected"};
    case Errc::kCancelled: return {"cancelled", "cancelled"};
    case Errc::kRefused: return {"refused", "refused"};
    case Errc::kNotFound: return {"not_found", "not found"};
    case Errc::kAccessDenied: return {"access_denied", "access denied"};
    case Errc::kOutOfRange: return {"out_of_range", "past the end"};
    case Errc::kReadOnly: return {"read_only", "read-only"};
    case Errc::kNoSpace: return {"no_space", "no space left"};
    case Errc::kIo: return {"io", "input/output error"};
    case Errc::kUnsupported: return {"unsupported", "not supported"};
    case Errc::kProtocol: return {"protocol", "protocol violation"};
    case Errc::kBusy: return {"busy", "in use"};
    case Errc::kNoResources: return {"no_resources", "out of resources"};
    case Errc::kFenced: return {"fenced", "another writer took over"};
    case Errc::kDataLost: return {"data_lost", "unflushed writes may be lost"};
    case Errc::kTruncated: return {"truncated", "the message is longer than its buffer"};
  }
  return {"", "unknown error"};
}

}  // namespace

std::string_view describe(Errc code) { return name_and_words(code).second; }

std::string_view cause_name(std::size_t number) {
  return name_and_words(static_cast<Errc>(number)).first;
}

Errc errc_from_errno(int number) {
  switch (number) {
    case EINVAL:
    case ENAMETOOLONG:
    case EISDIR: return Errc::kInvalidArgument;
    case ETIMEDOUT: return Errc::kTimedOut;
    case EPIPE:
    case ECONNRESET:
    case ECONNABORTED:
    case ENOTCONN:
    case ENETDOWN:
    case ENETUNREACH:
    case EHOSTUNREACH: return Errc::kDisconnected;
    case ECANCELED: return Errc::kCancelled;
    case ECONNREFUSED: return Errc::kRefused;
    case ENOENT:
    case ENOTDIR:
    case ENODEV:
    case EADDRNOTAVAIL: return Errc::kNotFound;
    case EACCES:
    case EPERM: return Errc::kAccessDenied;
    case EROFS: return Errc::kReadOnly;
    case ENOSPC:
    case EDQUOT:
    case EFBIG: return Errc::kNoSpace;
    case ENOSYS:
    case EAFNOSUPPORT:
    case EOPNOTSUPP: return Errc::kUnsupported;
    case EBUSY:
    case EADDRINUSE: return Errc::kBusy;
    case ENOMEM:
    case ENOBUFS:
    case EMFILE:
    case ENFILE: return Errc::kNoResources;
    default: return Errc::kIo;
  }
}

Error errno_error(int number) {
  std::string words = std::generic_category().message(number);
  if (number == EMFILE) words += "; raise the limit with `ulimit -n`";
  return {errc_from_errno(number), std::move(words)};
}

Errc errc_from_wire(std::uint32_t number) {
  return number <= static_cast<std::uint32_t>(Errc::kTruncated) ? static_cast<Errc>(number)
                                                                : Errc::kIo;
}

std::string printable(std::string_view text, std::size_t limit_bytes) {
  std::string out;
  for (const char letter : text.substr(0, limit_bytes)) {
    if (letter >= ' ' && letter <= '~') {
      out += letter;
    } else {
      out += fmt::format("\\x{:02x}", static_cast<unsigned char>(letter));
    }
  }
  if (text.size() > limit_bytes) out += "...";
  return out;
}

void invariant_broken(const char* condition, const char* file, int line) {
  std::fprintf(stderr, "farblock: a bug: %s:%d: %s does not hold\n", file, line, condition);
  std::abort();
}

}  // namespace farblock
