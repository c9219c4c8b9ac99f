// The names of error causes.
#include "service/status.h"

namespace farblock::service {

std::string_view cause_name(std::size_t number) {
  switch (static_cast<Errc>(number)) {
    case Errc::kOk: break;
    case Errc::kInvalidArgument: return "invalid_argument";
    case Errc::kQueueFull: return "queue_full";
    case Errc::kTimedOut: return "timed_out";
    case Errc::kDisconnected: return "disconnected";
    case Errc::kCancelled: return "cancelled";
    case Errc::kRefused: return "refused";
    case Errc::kNotFound: return "not_found";
    case Errc::kAccessDenied: return "access_denied";
    case Errc::kOutOfRange: return "out_of_range";
    case Errc::kReadOnly: return "read_only";
    case Errc::kNoSpace: return "no_space";
    case Errc::kIo: return "io";
    case Errc::kUnsupported: return "unsupported";
    case Errc::kProtocol: return "protocol";
    case Errc::kBusy: return "busy";
    case Errc::kNoResources: return "no_resources";
    case Errc::kFenced: return "fenced";
    case Errc::kDataLost: return "data_lost";
    case Errc::kTruncated: return "truncated";
  }
  return "";
}

}  // namespace farblock::service
