// Parses a block request, assuming nothing about how the driver divided it into descriptors.
#include "virtio/blk/request.h"

namespace farblock::virtio::blk {
namespace {

template <WireStruct T>
bool read_from(block::ScatterList& list, T& value) {
  return list.read(std::as_writable_bytes(std::span(&value, 1)));
}

const char* set_range(Request& request, std::uint64_t sector, std::uint64_t size_bytes) {
  if (sector > (UINT64_MAX - size_bytes) / kSectorBytes) return "it lies past the end of the disk";
  request.offset_bytes = sector * kSectorBytes;
  request.size_bytes = size_bytes;
  return nullptr;
}

const char* set_transfer(Request& request, const Header& header, const block::ScatterList& data,
                         const block::ScatterList& other_way) {
  if (!other_way.empty()) return "it has data that goes the wrong way";
  if (data.size_bytes() > kMaxTransferBytes) return "it is longer than 4 GiB";
  request.data = data;
  return set_range(request, header.sector, data.size_bytes());
}

const char* unsupported(Request& request, const char* why) {
  request.fault_code = Errc::kUnsupported;
  return why;
}

const char* set_discard_or_zeroes(Request& request, block::ScatterList& from_driver) {
  request.op = request.type == Type::kDiscard ? block::Op::kDiscard : block::Op::kWriteZeroes;
  Range range{};
  if (!read_from(from_driver, range)) return "its range is cut short";
  if (!from_driver.empty()) return unsupported(request, "it has more than one range");
  const std::uint32_t known = request.type == Type::kWriteZeroes ? Range::kUnmap : 0;
  if ((range.flags & ~known) != 0) return unsupported(request, "it has a flag that does not apply");
  if (range.sectors > kMaxRangeSectors) return "its range is longer than the device allows";
  request.unmap = range.flags != 0;
  return set_range(request, range.sector, std::uint64_t{range.sectors} * kSectorBytes);
}

const char* fill(Request& request, const Chain& chain) {
  if (chain.fault() != nullptr) return chain.fault();
  block::ScatterList from_driver = chain.readable();
  block::ScatterList to_driver = chain.writable();
  Header header{};
  if (!read_from(from_driver, header)) return "its header is cut short";
  if (to_driver.empty()) return "it has no room for a status";
  to_driver.drop_last_byte();
  request.type = static_cast<Type>(header.type.get());
  switch (request.type) {
    case Type::kRead: return set_transfer(request, header, to_driver, from_driver);
    case Type::kWrite:
      request.op = block::Op::kWrite;
      return set_transfer(request, header, from_driver, to_driver);
    case Type::kFlush: request.op = block::Op::kFlush; return nullptr;
    case Type::kGetSerial: request.data = to_driver; return nullptr;
    case Type::kDiscard:
    case Type::kWriteZeroes: return set_discard_or_zeroes(request, from_driver);
  }
  return unsupported(request, "its type is unknown");
}

}  // namespace

Request Request::parse(const Chain& chain) {
  Request request;
  request.fault = fill(request, chain);
  return request;
}

}  // namespace farblock::virtio::blk
