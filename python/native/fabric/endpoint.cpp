#include "endpoint.h"

#include <algorithm>

namespace farblock::fabric::python {
namespace {

constexpr std::size_t kDescriptorBytes = sizeof(RemoteRegion::Descriptor);

// Other threads may run during a long copy.
template <typename Copy>
void copy_message(std::size_t size_bytes, Copy copy) {
  constexpr std::size_t kLongBytes = 256 * 1024;
  return size_bytes < kLongBytes ? copy() : without_gil(copy);
}

void copy_buffer(PyObject* object, std::vector<std::byte>& copy) {
  const BufferView view(object, BufferView::kReadable);
  const std::span<const std::byte> bytes = view.bytes();
  if (const auto movable = MovableBytes::find(object, bytes, Waiting::kBlocked)) {
    const std::byte* const data = movable->data();
    return copy.assign(data, data + bytes.size());
  }
  copy_message(bytes.size(), [&] { copy.assign(bytes.begin(), bytes.end()); });
}

Object to_bytes(const std::byte* data, std::size_t size_bytes) {
  Object made = call_python(
      [&] { return PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(size_bytes)); });
  auto* const room = reinterpret_cast<std::byte*>(PyBytes_AsString(made.get()));
  copy_message(size_bytes, [&] { std::copy_n(data, size_bytes, room); });
  return made;
}

Object to_int(std::uint64_t number) {
  return call_python([&] { return PyLong_FromUnsignedLongLong(number); });
}

Slice part_of(const Slice& whole, const Range& range) {
  return {whole.data + range.local_bytes, range.size_bytes, whole.region};
}

}  // namespace

std::shared_ptr<Transfer> EndpointObject::make_transfer(Transfer::Kind kind,
                                                        std::string_view regions) {
  auto transfer = std::make_shared<Transfer>(connection_, kind);
  for (std::size_t start = 0; start < regions.size(); start += kDescriptorBytes) {
    const std::string_view one = regions.substr(start, kDescriptorBytes);
    transfer->regions.push_back(check(RemoteRegion::parse(std::as_bytes(std::span(one)))));
  }
  return transfer;
}

std::shared_ptr<LocalBuffer> EndpointObject::borrow(Transfer::Kind kind, Local local) {
  static_cast<void>(domain_->engine());
  return std::make_shared<LocalBuffer>(
      *domain_->regions, local.object, local.as_region,
      kind == Transfer::kRead ? BufferView::kWritable : BufferView::kReadable, local.waiting);
}

EndpointObject::NewCall EndpointObject::call_with(std::shared_ptr<Transfer> transfer,
                                                  std::shared_ptr<LocalBuffer> buffer,
                                                  Transfer::Kind kind) {
  std::function<Object()> deliver;
  if (const MovableBytes* const movable = buffer->movable(); movable && kind == Transfer::kRead) {
    deliver = [movable] {  // The call holds the buffer until this has run.
      movable->deliver();
      Py_INCREF(Py_None);
      return Object(Py_None);
    };
  }
  return std::make_unique<Call>(domain_, std::move(transfer), std::move(buffer),
                                std::move(deliver));
}

EndpointObject::NewCall EndpointObject::send(PyObject* data, PyObject* tag, PyObject* header) {
  Transfer::Kind kind = tag != Py_None ? Transfer::kSendTagged : Transfer::kSend;
  if (header != Py_None) kind = Transfer::kSendActive;
  const std::shared_ptr<Transfer> transfer = make_transfer(kind, {});
  if (tag != Py_None) transfer->value = to_number(tag, "tag");
  if (header != Py_None) copy_buffer(header, transfer->header);
  if (transfer->header.size() > kMaxHeaderBytes) {
    raise({Errc::kInvalidArgument, "a header has at most " + std::to_string(kMaxHeaderBytes) +
                                       " bytes; put the rest in the payload"});
  }
  copy_buffer(data, transfer->payload);
  return std::make_unique<Call>(domain_, transfer);
}

EndpointObject::NewCall EndpointObject::receive(MessageKind kind, PyObject* tag, PyObject* mask,
                                                PyObject* buffer) {
  std::shared_ptr<BufferView> view;
  if (buffer != Py_None) view = std::make_shared<BufferView>(buffer, BufferView::kWritable);
  const std::span<std::byte> room = view ? view->bytes() : std::span<std::byte>();
  const bool has_room = view != nullptr;
  const auto movable = has_room ? MovableBytes::find(buffer, room, Waiting::kInLoop) : nullptr;
  auto receive =
      std::make_shared<Receive>(connection_, kind, to_number(tag, "tag"), to_number(mask, "mask"),
                                has_room ? room.size() : SIZE_MAX);
  const auto convert = [receive, room, has_room, movable] {
    const ArrivedMessage message = std::move(*receive->message);
    const std::byte* const payload = message.payload.get();
    const std::size_t size_bytes = message.size_bytes;
    if (movable) {
      std::copy_n(payload, size_bytes, movable->data());
    } else if (has_room) {
      copy_message(size_bytes, [&] { std::copy_n(payload, size_bytes, room.data()); });
    }
    const Object body = has_room ? to_int(size_bytes) : to_bytes(payload, size_bytes);
    const Object header = to_bytes(message.header.data(), message.header.size());
    const Object sent_tag = to_int(message.tag);
    return call_python([&] { return PyTuple_Pack(3, sent_tag.get(), header.get(), body.get()); });
  };
  return std::make_unique<Call>(domain_, receive, std::move(view), convert);
}

EndpointObject::NewCall EndpointObject::transfer(Transfer::Kind kind, std::string_view region,
                                                 PyObject* offset, Local local, bool then_flush) {
  const std::shared_ptr<Transfer> transfer = make_transfer(kind, region);
  const std::uint64_t offset_bytes = to_number(offset, "offset");
  std::shared_ptr<LocalBuffer> buffer = borrow(kind, local);
  Range all{offset_bytes, 0, buffer->size_bytes()};
  const Slice whole = buffer->prepare(domain_->engine()->domain, {&all, 1});
  transfer->ranges.push_back({whole, &transfer->regions.at(0), offset_bytes});
  transfer->then_flush = then_flush;
  return call_with(transfer, std::move(buffer), kind);
}

EndpointObject::NewCall EndpointObject::batch(Transfer::Kind kind, std::string_view regions,
                                              PyObject* offsets, Local local, PyObject* sizes,
                                              PyObject* buffer_offsets, bool then_flush) {
  const std::shared_ptr<Transfer> transfer = make_transfer(kind, regions);
  std::shared_ptr<LocalBuffer> buffer = borrow(kind, local);
  std::vector<Range> ranges = to_ranges(offsets, sizes, buffer_offsets, buffer->size_bytes());
  if (ranges.size() > kMaxBatchRanges) {
    raise({Errc::kInvalidArgument,
           "a batch has at most " + std::to_string(kMaxBatchRanges) + " ranges; split this one"});
  }
  const std::size_t region_count = transfer->regions.size();
  if (region_count != 1 && region_count != ranges.size()) {
    raise({Errc::kInvalidArgument, "there are " + std::to_string(ranges.size()) + " offsets, but " +
                                       std::to_string(region_count) + " regions"});
  }
  const Slice whole = buffer->prepare(domain_->engine()->domain, ranges);
  transfer->ranges.reserve(ranges.size());
  const RemoteRegion* region = transfer->regions.data();
  for (const Range& range : ranges) {
    transfer->ranges.push_back({part_of(whole, range), region, range.remote_bytes});
    if (region_count != 1) ++region;
  }
  transfer->then_flush = then_flush;
  return call_with(transfer, std::move(buffer), kind);
}

EndpointObject::NewCall EndpointObject::on_range(Transfer::Kind kind, std::string_view region,
                                                 PyObject* offset, PyObject* value,
                                                 PyObject* desired) {
  const std::shared_ptr<Transfer> transfer = make_transfer(kind, region);
  if (transfer->regions.size() != 1) raise({Errc::kInvalidArgument, "this takes one region"});
  transfer->offset_bytes = to_number(offset, "offset");
  transfer->value = to_number(value, kind == Transfer::kFlushPersistent ? "size" : "a word");
  if (kind == Transfer::kCompareSwap) transfer->desired = to_number(desired, "a word");
  transfer->then_flush = kind == Transfer::kAtomicWrite;
  return std::make_unique<Call>(domain_, transfer, nullptr,
                                [transfer] { return to_int(transfer->old_value); });
}

EndpointObject::NewCall EndpointObject::flush() {
  return std::make_unique<Call>(domain_, make_transfer(Transfer::kFlush, {}));
}

EndpointObject::NewCall EndpointObject::close() {
  if (domain_->inherited()) return nullptr;
  return std::make_unique<Call>(domain_, std::make_shared<CloseConnection>(connection_));
}

void EndpointObject::abort() {
  if (domain_->inherited()) return;
  Driver& driver = domain_->engine()->driver;
  without_gil([&] {
    driver.call([this] {
      connection_->close();
      connection_->abort(connection_->explain_end());
    });
  });
}

}  // namespace farblock::fabric::python
