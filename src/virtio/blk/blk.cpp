// What a block request's type and status mean.
#include "virtio/blk/blk.h"

namespace farblock::virtio::blk {

std::string_view name_of(Type type) {
  switch (type) {
    case Type::kRead: return "read";
    case Type::kWrite: return "write";
    case Type::kFlush: return "flush";
    case Type::kGetSerial: return "query of the serial number";
    case Type::kDiscard: return "discard";
    case Type::kWriteZeroes: return "write-zeroes";
  }
  return "request";
}

Errc to_errc(Status status) {
  switch (status) {
    case Status::kOk: return Errc::kOk;
    case Status::kUnsupported: return Errc::kUnsupported;
    default: return Errc::kIo;
  }
}

}  // namespace farblock::virtio::blk
