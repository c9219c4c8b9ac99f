#include "disk/handle.h"

#include "disk/blocking_call.h"

namespace farblock::python::disk {
namespace {

// How long the exit waits for targets to confirm. After that the kernel closes the connections.
constexpr std::chrono::seconds kExitLimit{1};

// Guarded by the GIL.
std::vector<std::shared_ptr<OpenDisk>>& disks_with_handles() {
  static auto* const disks = new std::vector<std::shared_ptr<OpenDisk>>;
  return *disks;
}

// A target keeps the claim of a writer that just vanishes, in case it comes back. This runs after
// all Python code, so that atexit handlers and finalizers can still use their disks.
void close_disks_at_exit() {
  for (const auto& disk : disks_with_handles()) {
    if (!disk->inherited()) disk->begin_close();
  }
  await_background(kExitLimit);
}

}  // namespace

Handle::Handle(std::shared_ptr<OpenDisk> disk) : disk_(std::move(disk)) {
  [[maybe_unused]] static const int registered = Py_AtExit(close_disks_at_exit);
  disks_with_handles().push_back(disk_);
}

Handle::~Handle() {
  if (inherited()) return;  // The list keeps the parent's disk from being destroyed.
  std::erase(disks_with_handles(), disk_);
  disk_->begin_close();
}

Call::Call(const Handle& handle, const Arguments& arguments, Waiting waiting)
    : disk_(handle.disk()) {
  Transfer& transfer = *transfer_;
  transfer.op = arguments.op;
  transfer.options = arguments.options;
  const bool reads = transfer.op == Op::kRead;
  const bool makes_bytes = reads && !arguments.is_batch && arguments.sizes != Py_None;
  if (moves_data(transfer.op) && !makes_bytes) {
    view_.emplace(arguments.buffer, reads ? BufferView::kWritable : BufferView::kReadable);
    transfer.data = view_->bytes();
  }
  if (arguments.is_batch) {
    transfer.ranges = to_ranges(arguments.offsets, arguments.sizes, arguments.buffer_offsets,
                                transfer.data.size());
  } else {
    transfer.ranges = {{to_number(arguments.offsets, "offset"), 0,
                        view_ ? transfer.data.size() : to_number(arguments.sizes, "size")}};
  }
  check(handle.disk()->prepare(transfer));
  if (view_ && !transfer.memory) {
    movable_ = MovableBytes::find(arguments.buffer, transfer.data, waiting);
  }
  if (movable_) {
    transfer.data = movable_->stage(transfer.ranges);
    if (!reads) movable_->collect();
  }
  if (!makes_bytes) return;
  const std::size_t size_bytes = transfer.ranges.empty() ? 0 : transfer.ranges[0].size_bytes;
  made_bytes_ = call_python(
      [&] { return PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(size_bytes)); });
  transfer.data = {reinterpret_cast<std::byte*>(PyBytes_AS_STRING(made_bytes_.get())), size_bytes};
}

Call::~Call() {
  if (started_ && !disk_->inherited()) disk_->first_queue()->abandon(*transfer_);
}

Object Call::run() {
  run_blocking(*disk_, transfer_);
  return result();
}

void Call::start(std::uint64_t tag) {
  transfer_->tag = tag;
  started_ = true;
  disk_->first_queue()->add(transfer_);
}

Object Call::result() {
  if (transfer_->state == Transfer::State::kRunning) {
    raise(PyExc_RuntimeError, "the call has not ended");
  }
  started_ = false;
  view_.reset();
  const std::shared_ptr<MovableBytes> movable = std::move(movable_);
  if (transfer_->status != Errc::kOk) raise(disk_->error_of(*transfer_));
  if (movable && transfer_->op == Op::kRead) movable->deliver();
  if (made_bytes_) return std::move(made_bytes_);
  Py_INCREF(Py_None);
  return Object(Py_None);
}

void Call::abandon() {
  if (started_ && !disk_->inherited()) {
    without_gil([&] { disk_->first_queue()->abandon(*transfer_); });
  }
  started_ = false;
  view_.reset();
  movable_ = nullptr;
}

}  // namespace farblock::python::disk
