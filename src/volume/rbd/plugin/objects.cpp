#include "objects.h"

#include <deque>

namespace farblock::volume::rbd {
namespace {

constexpr std::size_t kRequestsAtOnce = 256;
constexpr std::uint64_t kEntriesAtOnce = 1024;

// An asynchronous read. Ceph fills its outputs, so it is waited for even if nobody wants them.
class Read {
 public:
  Read() { rados_aio_create_completion2(nullptr, nullptr, &completion_); }
  Read(const Read&) = delete;
  Read& operator=(const Read&) = delete;
  ~Read() {
    wait();
    rados_aio_release(completion_);
    rados_release_read_op(operation_);
  }

  [[nodiscard]] rados_read_op_t operation() const { return operation_; }
  void start(rados_ioctx_t pool, const std::string& object) {
    refusal_ = rados_aio_read_op_operate(operation_, pool, completion_, object.c_str(), 0);
  }
  int wait() {
    if (refusal_ < 0) return refusal_;
    rados_aio_wait_for_complete(completion_);
    return rados_aio_get_return_value(completion_);
  }
  [[nodiscard]] std::uint64_t version() const { return rados_aio_get_version(completion_); }

 private:
  rados_read_op_t operation_ = rados_create_read_op();
  rados_completion_t completion_ = nullptr;
  int refusal_ = -EINPROGRESS;
};

struct StatRead {
  StatRead(rados_ioctx_t pool, const std::string& object) {
    rados_read_op_stat(read.operation(), &size_bytes, nullptr, nullptr);
    read.start(pool, object);
  }

  std::uint64_t size_bytes = 0;
  Read read;
};

struct EntriesRead {
  EntriesRead(rados_ioctx_t pool, const std::string& object, const std::string& after = "") {
    rados_omap_iter_t made = nullptr;
    rados_read_op_omap_get_vals2(read.operation(), after.c_str(), "", kEntriesAtOnce, &made, &more,
                                 nullptr);
    iterator.reset(made);
    read.start(pool, object);
  }

  int add_to(Entries& entries) {
    if (const int returned = read.wait(); returned < 0) return returned;
    char* key = nullptr;
    char* value = nullptr;
    std::size_t key_bytes = 0;
    std::size_t value_bytes = 0;
    while (rados_omap_get_next2(iterator.get(), &key, &value, &key_bytes, &value_bytes) == 0 &&
           key != nullptr) {
      entries[std::string(key, key_bytes)] = std::string_view(value, value_bytes);
    }
    return 0;
  }

  std::unique_ptr<void, void (*)(rados_omap_iter_t)> iterator{nullptr, rados_omap_get_end};
  unsigned char more = 0;
  Read read;
};

// Keeps a window of reads in flight, and hands them to `finish` in order.
template <typename Request, typename Finish>
Result<> read_all(rados_ioctx_t pool, std::span<const std::string> names, const Finish& finish) {
  std::deque<Request> started;
  for (std::size_t done = 0; done < names.size(); ++done) {
    while (started.size() < kRequestsAtOnce && done + started.size() < names.size()) {
      started.emplace_back(pool, names[done + started.size()]);
    }
    const int returned = finish(done, started.front());
    if (returned != -ENOENT) FARBLOCK_TRY(check(returned, "read an image's objects"));
    started.pop_front();
  }
  return {};
}

}  // namespace

Result<std::vector<ObjectStat>> stat_objects(rados_ioctx_t pool,
                                             std::span<const std::string> names) {
  std::vector<ObjectStat> found(names.size());
  const auto finish = [&](std::size_t index, StatRead& stat) {
    const int returned = stat.read.wait();
    if (returned >= 0) found[index] = {true, stat.size_bytes, stat.read.version()};
    return returned;
  };
  FARBLOCK_TRY(read_all<StatRead>(pool, names, finish));
  return found;
}

Result<std::string> read_object(rados_ioctx_t pool, const std::string& name) {
  for (std::size_t room_bytes = std::size_t{1} << 16;; room_bytes *= 4) {
    std::string content(room_bytes, '\0');
    const int returned = rados_read(pool, name.c_str(), content.data(), content.size(), 0);
    FARBLOCK_TRY(check(returned, "read an image's objects"));
    content.resize(returned);
    if (content.size() < room_bytes) return content;
  }
}

Result<> read_entries(rados_ioctx_t pool, std::span<const std::string> names,
                      const std::function<void(std::size_t, const Entries&)>& found) {
  return read_all<EntriesRead>(pool, names, [&](std::size_t index, EntriesRead& first) {
    Entries entries;
    int returned = first.add_to(entries);
    for (bool more = first.more != 0; returned >= 0 && more && !entries.empty();) {
      EntriesRead next(pool, names[index], entries.rbegin()->first);
      returned = next.add_to(entries);
      more = next.more != 0;
    }
    if (returned >= 0) found(index, entries);
    return returned;
  });
}

Result<std::vector<std::string>> ask(rados_ioctx_t pool, const std::string& object,
                                     const std::vector<Method>& methods) {
  struct Output {
    char* bytes = nullptr;
    std::size_t size = 0;
  };
  std::vector<Output> outputs(methods.size());
  const std::unique_ptr<void, void (*)(rados_read_op_t)> read(rados_create_read_op(),
                                                              rados_release_read_op);
  for (std::size_t i = 0; i < methods.size(); ++i) {
    rados_read_op_exec(read.get(), "rbd", methods[i].name, methods[i].input.data(),
                       methods[i].input.size(), &outputs[i].bytes, &outputs[i].size, nullptr);
  }
  const int returned = rados_read_op_operate(read.get(), pool, object.c_str(), 0);
  std::vector<std::string> answers;
  for (const Output& output : outputs) {
    answers.emplace_back(std::string_view(output.bytes, output.size));
    rados_buffer_free(output.bytes);
  }
  FARBLOCK_TRY(check(returned, "examine an image"));
  return answers;
}

}  // namespace farblock::volume::rbd
