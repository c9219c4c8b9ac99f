#include "regions.h"

#include <algorithm>
#include <thread>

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

std::shared_ptr<Memory> register_view(const Domain& domain, std::shared_ptr<BufferView> view,
                                      Access access, bool writable) {
  Region region =
      check(without_gil([&] { return domain.register_memory(view->bytes(), {.access = access}); }));
  return std::make_shared<Memory>(std::move(region), std::move(view), writable);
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
  if (!view_ || region.withdraw() == Errc::kOk) {
    region = Region();
    return;
  }
  destroy_in_background(std::make_shared<Withdrawal>(std::move(region)), std::move(view_));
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
  return register_view(domain, std::move(view), access, writable);
}

std::shared_ptr<LocalBuffer> borrow_buffer(const Domain& domain, const RegionIndex& index,
                                           PyObject* object, const RegionObject* as_region,
                                           BufferView::Use use) {
  auto buffer = std::make_shared<LocalBuffer>();
  if (as_region != nullptr && as_region->belongs_to(index)) {
    buffer->memory = as_region->memory();
    if (use == BufferView::kWritable && !buffer->memory->writable) {
      raise(PyExc_TypeError, "this Region is read-only; register a writable buffer");
    }
    buffer->whole = buffer->memory->region.slice();
    return buffer;
  }
  buffer->view = std::make_shared<BufferView>(object, use);
  const std::span<std::byte> bytes = buffer->view->bytes();
  if (bytes.empty()) return buffer;
  const bool writes = use == BufferView::kWritable;
  buffer->memory = find_region(index, bytes);
  if (!buffer->memory || (writes && !buffer->memory->writable)) {
    buffer->memory = register_view(domain, buffer->view, Access::kLocal, writes);
  }
  const Region& region = buffer->memory->region;
  buffer->whole =
      region.slice(static_cast<std::size_t>(bytes.data() - region.data()), bytes.size());
  return buffer;
}

}  // namespace farblock::fabric::python
