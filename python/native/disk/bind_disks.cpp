// The native classes behind farblock.Disk and farblock.aio.Disk.
#include "module.h"

#include <cstring>

#include "disk/buffer_type.h"
#include "disk/conversions.h"
#include "disk/handle.h"

namespace farblock::python {
namespace disk {
namespace {

// farblock/_disk.py adds these to an Op.
constexpr unsigned kOpMask = 7;
constexpr unsigned kBatchFlag = 8;
constexpr unsigned kForceUnitAccessFlag = 16;
constexpr unsigned kUnmapFlag = 32;

Call::Arguments to_arguments(unsigned kind, py::handle offsets, py::handle buffer, py::handle sizes,
                             py::handle buffer_offsets) {
  const auto op = static_cast<Op>(kind & kOpMask);
  if (op > Op::kWriteZeroes) raise(PyExc_ValueError, "there is no such operation");
  return {op,
          {(kind & kForceUnitAccessFlag) != 0, (kind & kUnmapFlag) != 0},
          (kind & kBatchFlag) != 0,
          offsets.ptr(),
          buffer.ptr(),
          sizes.ptr(),
          buffer_offsets.ptr()};
}

DiskOptions make_options(bool writable, bool force, bool snapshot, std::string name, py::handle key,
                         double control_timeout, double io_timeout, py::handle rdma) {
  return {.writable = writable,
          .force = force,
          .name = std::move(name),
          .key = to_key(key),
          .control_timeout = to_milliseconds(control_timeout, "control_timeout"),
          .io_timeout = to_milliseconds(io_timeout, "io_timeout"),
          .fabric = to_domain_options(rdma),
          .log = log_callback(),
          .snapshot = snapshot};
}

std::unique_ptr<Handle> open_disk(const py::list& addresses, const DiskOptions& options) {
  const std::vector<std::string> paths = to_strings(addresses);
  return std::make_unique<Handle>(
      check(without_gil([&] { return OpenDisk::open(paths, options); })));
}

// Calls `call` with the library's disk and without the GIL, and raises its error.
template <typename Function>
auto ask_library(const Handle& handle, Function call) {
  const OpenDisk& disk = *handle.disk();
  return check(without_gil([&]() -> decltype(call(std::declval<Disk&>())) {
    const auto held = disk.attachment();
    if (!held) return tl::unexpected(held.error());
    return call((*held)->disk);
  }));
}

py::tuple info_of(const Handle& handle) {
  const DiskInfo info = check(handle.disk()->attachment())->disk.info();
  return py::make_tuple(info.size_bytes, info.block_size_bytes, info.read_only, info.in_ram,
                        info.shared, info.transport);
}

void raise_failure(const Handle& handle) {
  if (const auto failure = check(handle.disk()->attachment())->disk.failure()) raise(*failure);
}

py::tuple extents_of(const Handle& handle, py::handle offset, py::handle size) {
  const std::uint64_t offset_bytes = to_number(offset.ptr(), "offset");
  const std::uint64_t size_bytes = to_number(size.ptr(), "size");
  const ExtentMap map =
      ask_library(handle, [&](Disk& disk) { return disk.extents(offset_bytes, size_bytes); });
  py::list data;
  for (const Extent& extent : map.data) {
    data.append(py::make_tuple(extent.offset_bytes, extent.size_bytes));
  }
  return py::make_tuple(data, map.end_bytes);
}

py::bytes write_mark_of(const Handle& handle) {
  const WriteMark mark = ask_library(handle, [](Disk& disk) { return disk.write_mark(); });
  return {reinterpret_cast<const char*>(mark.bytes.data()), mark.bytes.size()};
}

WriteMark to_write_mark(py::handle object) {
  const BufferView view(object.ptr(), BufferView::kReadable);
  WriteMark mark;
  if (view.bytes().size() != mark.bytes.size()) {
    raise({Errc::kInvalidArgument, "that is not a result of Disk.write_mark()"});
  }
  std::memcpy(mark.bytes.data(), view.bytes().data(), mark.bytes.size());
  return mark;
}

py::object allocate_buffer(const Handle& handle, py::handle size) {
  const std::uint64_t size_bytes = to_number(size.ptr(), "size");
  const std::shared_ptr<OpenDisk>& disk = handle.disk();
  return to_pybind(
      make_buffer(disk, check(without_gil([&] { return disk->allocate(size_bytes); }))));
}

py::object run_call(const Handle& handle, unsigned kind, py::handle offsets, py::handle buffer,
                    py::handle sizes, py::handle buffer_offsets) {
  const Call::Arguments arguments = to_arguments(kind, offsets, buffer, sizes, buffer_offsets);
  return to_pybind(Call(handle, arguments, Waiting::kBlocked).run());
}

std::unique_ptr<Call> start_call(const Handle& handle, std::uint64_t tag, unsigned kind,
                                 py::handle offsets, py::handle buffer, py::handle sizes,
                                 py::handle buffer_offsets) {
  auto call = std::make_unique<Call>(
      handle, to_arguments(kind, offsets, buffer, sizes, buffer_offsets), Waiting::kInLoop);
  call->start(tag);
  return call;
}

py::tuple advance_calls(const Handle& handle) {
  TransferQueue& queue = *handle.disk()->first_queue();
  std::vector<std::uint64_t> ended;
  const bool may_sleep = without_gil([&] { return queue.advance(ended); });
  py::list tags;
  for (const std::uint64_t tag : ended) tags.append(tag);
  return py::make_tuple(tags, may_sleep);
}

bool await_closed(const Handle& handle, double seconds) {
  const auto deadline = std::chrono::steady_clock::now() + to_duration(seconds, "seconds");
  bool ended = true;
  wait_until([&](std::chrono::nanoseconds limit) {
    ended = handle.inherited() || handle.disk()->await_closed(limit);
    return ended || std::chrono::steady_clock::now() >= deadline;
  });
  return ended;
}

}  // namespace
}  // namespace disk

void bind_disks(py::module_& module) {
  using disk::Call;
  using disk::Handle;
  module.add_object("Buffer", disk::buffer_type());
  const py::class_<DiskOptions> options(module, "DiskOptions");
  py::class_<Call>(module, "DiskCall")
      .def("result", [](Call& call) { return to_pybind(call.result()); })
      .def("abandon", &Call::abandon);
  py::class_<Handle>(module, "Disk")
      .def("inherited", &Handle::inherited)
      .def("closed", [](const Handle& self) { return self.inherited() || self.disk()->closed(); })
      .def("info", disk::info_of)
      .def("raise_failure", disk::raise_failure)
      .def("extents", disk::extents_of)
      .def("write_mark", disk::write_mark_of)
      .def("allocate", disk::allocate_buffer)
      .def("run", disk::run_call)
      .def("start", disk::start_call)
      .def("advance", disk::advance_calls)
      .def("fileno", [](const Handle& self) { return self.disk()->first_queue()->fd(); })
      .def("begin_close", [](const Handle& self) { self.disk()->begin_close(); })
      .def("await_closed", disk::await_closed);
  module.def("disk_options", disk::make_options);
  module.def("open_disk", disk::open_disk);
  module.def("written_between", [](py::handle earlier, py::handle later) {
    return static_cast<int>(
        written_between(disk::to_write_mark(earlier), disk::to_write_mark(later)));
  });
}

}  // namespace farblock::python
