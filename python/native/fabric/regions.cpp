#include "regions.h"

#include <algorithm>
#include <array>
#include <thread>

#include "disk/pages.h"
#include "process.h"

namespace farblock::fabric::python {
namespace {

// Its destructor blocks until no peer can touch the region.
struct Withdrawal {
  explicit Withdrawal(Region withdrawn) : region(std::move(withdrawn)) {}
  Withdrawal(const Withdrawal&) = delete;
  Withdrawal& operator=(const Withdrawal&) = delete;
  ~Withdrawal() {
    constexpr std::chrono::milliseconds kMaxRetryPause(100);
    std::chrono::milliseconds pause(1);
    for (; region.withdraw() != Errc::kOk; pause = std::min(2 * pause, kMaxRetryPause)) {
      std::this_thread::sleep_for(pause);
    }
  }

  Region region;
};

// A card goes on using the pages that it has pinned, whatever is mapped at their address later.
bool pins_pages(const Domain& domain) {
  return domain.scheme() != "shm" && domain.scheme() != "tcp";
}

std::shared_ptr<Memory> register_bytes(const Domain& domain, std::span<std::byte> bytes,
                                       std::shared_ptr<void> keeper, Access access, bool writable) {
  if (pins_pages(domain)) {
    auto pin = check(disk::Pages::pin(bytes));
    if (pin)
      keeper = std::make_shared<std::array<std::shared_ptr<void>, 2>>(std::array{keeper, pin});
  }
  Region region =
      check(without_gil([&] { return domain.register_memory(bytes, {.access = access}); }));
  return std::make_shared<Memory>(std::move(region), std::move(keeper), writable);
}

std::shared_ptr<Memory> find_region(const RegionIndex& index, std::span<const std::byte> bytes) {
  const auto after = index.upper_bound(bytes.data());
  if (after == index.begin()) return nullptr;
  std::shared_ptr<Memory> memory = std::prev(after)->second.lock();
  const Region& region = memory->region;
  return bytes.data() + bytes.size() <= region.data() + region.size_bytes() ? memory : nullptr;
}

}  // namespace

Memory::~Memory() {
  // The library itself keeps the memory that it has allocated for as long as need be.
  if (!keeper_ || region.withdraw() == Errc::kOk) {
    region = Region();
    return;
  }
  destroy_in_background(std::make_shared<Withdrawal>(std::move(region)), std::move(keeper_));
}

RegionObject::RegionObject(std::shared_ptr<Memory> memory, std::shared_ptr<RegionIndex> index)
    : memory_(std::move(memory)),
      index_(std::move(index)),
      entry_(index_->emplace(memory_->region.data(), memory_)) {}

void RegionObject::leave_index() {
  if (entry_) index_->erase(*entry_);
  entry_.reset();
}

const std::shared_ptr<Memory>& RegionObject::memory() const {
  if (closed()) raise({Errc::kInvalidArgument, "the region has been closed"});
  return memory_;
}

bool RegionObject::withdraw() {
  leave_index();
  const std::shared_ptr<Memory> memory = memory_;
  if (!memory) return true;
  if (without_gil([&] { return memory->region.withdraw(); }) != Errc::kOk) return false;
  if (!was_viewed_) memory_ = nullptr;
  return true;
}

int RegionObject::export_to(PyObject* owner, Py_buffer* view, int flags) {
  const Memory& viewed = *memory();
  was_viewed_ = true;
  return PyBuffer_FillInfo(view, owner, viewed.region.data(),
                           static_cast<Py_ssize_t>(viewed.region.size_bytes()),
                           viewed.writable ? 0 : 1, flags);
}

std::shared_ptr<Memory> register_object(const Domain& domain, PyObject* object, Access access) {
  std::shared_ptr<BufferView> view;
  try {
    view = std::make_shared<BufferView>(object, BufferView::kWritable);
  } catch (const PythonError&) {
    if (allows(access, Access::kWrite) || PyErr_ExceptionMatches(PyExc_TypeError) == 0) throw;
    PyErr_Clear();
  }
  const bool writable = view != nullptr;
  if (!writable) view = std::make_shared<BufferView>(object, BufferView::kReadable);
  refuse_movable(object, view->bytes());
  return register_bytes(domain, view->bytes(), view, access, writable);
}

LocalBuffer::LocalBuffer(const RegionIndex& index, PyObject* object, const RegionObject* as_region,
                         BufferView::Use use, Waiting waiting)
    : filled_(use == BufferView::kWritable) {
  if (as_region != nullptr && as_region->belongs_to(index)) {
    memory_ = as_region->memory();
    if (filled_ && !memory_->writable) {
      raise(PyExc_TypeError, "this Region is read-only; register a writable buffer");
    }
    bytes_ = {memory_->region.data(), memory_->region.size_bytes()};
    return;
  }
  view_ = std::make_shared<BufferView>(object, use);
  bytes_ = view_->bytes();
  if (bytes_.empty()) return;
  memory_ = find_region(index, bytes_);
  if (memory_ && filled_ && !memory_->writable) memory_ = nullptr;
  if (!memory_) movable_ = MovableBytes::find(object, bytes_, waiting);
}

Slice LocalBuffer::prepare(const Domain& domain, std::span<Range> ranges) {
  if (movable_) {
    bytes_ = movable_->stage(ranges);
    if (!filled_) movable_->collect();
  }
  if (bytes_.empty()) return {};
  if (!memory_) {
    const std::shared_ptr<void> keeper = movable_ ? std::shared_ptr<void>(movable_) : view_;
    memory_ = register_bytes(domain, bytes_, keeper, Access::kLocal, filled_);
  }
  const Region& region = memory_->region;
  return region.slice(static_cast<std::size_t>(bytes_.data() - region.data()), bytes_.size());
}

}  // namespace farblock::fabric::python
