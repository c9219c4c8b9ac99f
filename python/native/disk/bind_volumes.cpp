// The native calls behind the package's functions for volumes. They block, without the GIL.
#include "module.h"

#include <atomic>
#include <mutex>

#include "buffers.h"
#include "disk/conversions.h"
#include "farblock/volumes.h"

namespace farblock::python {
namespace disk {
namespace {

/// Carries a command's progress to the thread that waits for it, and a request to stop back.
class Watch {
 public:
  ProgressCallback callback() {
    return [this](const Progress& progress) {
      const std::lock_guard lock(mutex_);
      news_ = progress;
      return !stopped_;
    };
  }
  /// Returns (done, total), or None if nothing was reported since the last call.
  py::object take() {
    std::unique_lock lock(mutex_);
    const std::optional<Progress> news = std::exchange(news_, std::nullopt);
    lock.unlock();
    if (!news) return py::none();
    return py::make_tuple(news->done_bytes, news->total_bytes);
  }
  void stop() { stopped_ = true; }

 private:
  std::mutex mutex_;
  std::optional<Progress> news_;
  std::atomic<bool> stopped_{false};
};

py::object from_optional(std::optional<std::uint64_t> number) {
  return number ? py::object(py::int_(*number)) : py::object(py::none());
}

py::tuple from_volume(const VolumeInfo& volume) {
  return py::make_tuple(to_pybind(to_text(volume.name)), volume.size_bytes, volume.block_size_bytes,
                        volume.read_only, volume.shared, volume.in_ram,
                        from_optional(volume.used_bytes), volume.in_pool, volume.is_snapshot,
                        to_pybind(to_text(volume.origin)));
}

py::tuple from_created(const CreatedVolume& created) {
  return py::make_tuple(from_volume(created.volume), to_pybind(to_text(created.nqn)),
                        created.changed);
}

std::uint64_t number_in(const py::dict& settings, const char* name) {
  return to_number(py::object(settings[name]).ptr(), name);
}

// Reads the settings that volumes and snapshots have in common.
template <typename Options>
Options to_settings(const py::dict& settings, Watch& watch) {
  Options options;
  options.direct = settings["direct"].cast<bool>();
  options.readers = to_strings(settings["readers"]);
  options.hosts = to_strings(settings["hosts"]);
  options.iops = number_in(settings, "iops");
  options.bytes_per_second = number_in(settings, "bytes_per_second");
  options.progress = watch.callback();
  return options;
}

// Calls `command` with the addresses and without the GIL, and raises its error.
template <typename Command>
auto run_command(const py::list& addresses, Command command) {
  const std::vector<std::string> paths = to_strings(addresses);
  return check(without_gil([&] { return command(paths); }));
}

py::list list_command(const py::list& addresses, const DiskOptions& connection) {
  py::list listed;
  for (const VolumeInfo& volume :
       run_command(addresses, [&](const auto& paths) { return list_volumes(paths, connection); })) {
    listed.append(from_volume(volume));
  }
  return listed;
}

py::tuple resize_command(const py::list& addresses, const DiskOptions& connection,
                         py::handle size) {
  const std::uint64_t size_bytes = to_number(size.ptr(), "size");
  return from_volume(run_command(
      addresses, [&](const auto& paths) { return resize_volume(paths, size_bytes, connection); }));
}

py::tuple pool_command(const py::list& addresses, const DiskOptions& connection) {
  const PoolInfo pool =
      run_command(addresses, [&](const auto& paths) { return pool_info(paths, connection); });
  return py::make_tuple(from_optional(pool.used_bytes), from_optional(pool.free_bytes),
                        pool.may_manage);
}

py::tuple create_command(const py::list& addresses, const DiskOptions& connection, Watch& watch,
                         const py::dict& settings) {
  auto options = to_settings<CreateOptions>(settings, watch);
  options.size_bytes = number_in(settings, "size");
  options.from = settings["source"].cast<std::string>();
  options.shared = settings["shared"].cast<bool>();
  options.writers = to_strings(settings["writers"]);
  const std::uint64_t block_size_bytes = number_in(settings, "block_size");
  if (block_size_bytes > UINT32_MAX) {
    raise({Errc::kInvalidArgument, "block_size must be a power of two from 512 to 65536"});
  }
  options.block_size_bytes = static_cast<std::uint32_t>(block_size_bytes);
  return from_created(run_command(
      addresses, [&](const auto& paths) { return create_volume(paths, options, connection); }));
}

py::tuple snapshot_command(const py::list& addresses, const DiskOptions& connection, Watch& watch,
                           const std::string& name, const py::dict& settings) {
  const auto options = to_settings<SnapshotOptions>(settings, watch);
  return from_created(run_command(addresses, [&](const auto& paths) {
    return snapshot_volume(paths, name, options, connection);
  }));
}

bool delete_command(const py::list& addresses, const DiskOptions& connection, Watch& watch,
                    bool force) {
  const DeleteOptions options{.force = force, .progress = watch.callback()};
  const auto command = [&](const auto& paths) { return delete_volume(paths, options, connection); };
  return run_command(addresses, command).changed;
}

}  // namespace
}  // namespace disk

void bind_volumes(py::module_& module) {
  py::class_<disk::Watch>(module, "Watch")
      .def("take", &disk::Watch::take)
      .def("stop", &disk::Watch::stop);
  module.def("make_watch", [] { return std::make_unique<disk::Watch>(); });
  module.def("list_volumes", disk::list_command);
  module.def("resize_volume", disk::resize_command);
  module.def("pool_info", disk::pool_command);
  module.def("create_volume", disk::create_command);
  module.def("snapshot_volume", disk::snapshot_command);
  module.def("delete_volume", disk::delete_command);
}

}  // namespace farblock::python
