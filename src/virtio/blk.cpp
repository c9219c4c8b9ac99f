// What a block device's status byte means to us.
#include "virtio/blk.h"

namespace farblock::virtio::blk {

Errc to_errc(Status status) {
  switch (status) {
    case Status::kOk: return Errc::kOk;
    case Status::kUnsupported: return Errc::kUnsupported;
    default: return Errc::kIo;
  }
}

}  // namespace farblock::virtio::blk
