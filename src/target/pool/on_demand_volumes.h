// Serves a pool's volumes through a control thread's export table, which opens each only while it
// is used.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "export/acl.h"
#include "export/exported_volume.h"
#include "volume/pool/pool.h"

namespace farblock::target {

class ControlThread;

/// Thread: any but the control thread, which must run during every call. Every call blocks.
class OnDemandVolumes {
 public:
  struct Setup {
    /// Has the pool read its storage for a name, or for all names if that is empty, and call
    /// offer() or drop() for what has changed. The name is a peer's text. It is called on the
    /// control thread, and must not block. `done` may be called on any thread and at any time. Its
    /// error says why the storage could not be read; an absent or impossible name is no error.
    std::function<void(const std::string& name, std::function<void(Result<>)> done)> look_up;
    /// See Pool::spec_of(). It must own what it uses, because an opening can outlast the target.
    std::function<volume::Spec(const volume::PoolEntry&)> spec_of;
    /// Called once a volume is open. It fails if the name has gone to another volume meanwhile. It
    /// may block, and must own what it uses too.
    std::function<Result<>(const volume::PoolEntry&)> confirm;
    // ExportedVolume::Setup describes these three.
    std::string state_folder;
    exports::RegisterMemory register_memory;
    std::size_t workers = 1;
    LogCallback log;
  };

  /// What is served under a name, in the pool or outside it.
  struct Served {
    std::optional<volume::PoolEntry> entry;        ///< Empty for a configured volume.
    exports::Rights rights;                        ///< The keys that it lists.
    exports::Right right = exports::Right::kNone;  ///< Of the key that was asked about.
  };

  OnDemandVolumes(ControlThread& control, Setup setup);

  /// Adds these volumes, or updates those of their names. The settings must include the pool's
  /// defaults. With no keys everyone may write. With keys only those may use a volume that it
  /// lists, except that keys of a single name may write one that lists nobody.
  ///
  /// A session ends if it loses its right. New limits apply at once, and other settings once the
  /// volume is not in use. So does an entry with a new id, which is another volume. An entry with a
  /// `problem` is not listed or opened. A configured volume hides the entry of its name.
  void offer(std::vector<volume::PoolEntry> entries);
  /// For volumes that are gone from the storage. One that is in use stays until it no longer is.
  void drop(const std::vector<std::string>& names);

  /// Returns nothing if no volume has the name. That includes one that is dropped and not in use.
  std::optional<Served> find(const std::string& name, const std::string& key_name = "");

  /// Opens a volume of the pool, or finds a configured one, and counts as a use of it until the
  /// last copy of the result is gone. It looks nothing up and checks no right.
  /// Errors: kNotFound; kRefused, with the cause, if it cannot be opened; kTimedOut; kCancelled.
  Result<std::shared_ptr<exports::ExportedVolume>> hold(const std::string& name,
                                                        const std::stop_token& stop = {});

  /// Deletes a volume of the pool unless it is in use. It closes the volume, calls `remove` to
  /// take it out of the storage, drops it, and clears the state folder of it. Clients wait
  /// meanwhile, and after an error the volume is served as before. kNotFound from `remove` counts
  /// as a success. One call at a time for each name.
  /// Errors: kNotFound if the name is not offered; kBusy if it is in use or, without `force`, if a
  ///   writer may come back or only this process has its data; kTimedOut; kCancelled; `remove`'s.
  Result<> withdraw(const std::string& name, bool force, const std::function<Result<>()>& remove,
                    const std::stop_token& stop = {});

 private:
  class Source;

  ControlThread& control_;
  const std::shared_ptr<Source> source_;
};

}  // namespace farblock::target
