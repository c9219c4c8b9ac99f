// A pool's connection to Ceph, whose calls fail in time while the cluster does not answer.
#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "os/error.h"
#include "volume/rbd/image.h"
#include "volume/rbd/pool_client.h"

namespace farblock::volume {

/// librbd cannot be interrupted, so each call runs on a thread that shares the ownership of this
/// object. It connects on first use, and again after it was blocklisted. Thread: any.
class RbdPoolLink : public std::enable_shared_from_this<RbdPoolLink> {
 public:
  /// It must own all that it touches.
  template <typename T>
  using Work = std::function<Result<T>(RbdPoolClient&, RbdCall&)>;

  enum class Kind : std::uint8_t {
    kRead,    ///< It may be repeated.
    kChange,  ///< It gets more time, because librbd waits 5 s for each silent client.
  };

  RbdPoolLink(const RbdPlugin& plugin, RbdSpec spec, LogCallback log)
      : plugin_(plugin), spec_(std::move(spec)), log_(std::move(log)) {}

  [[nodiscard]] const RbdSpec& spec() const { return spec_; }

  /// Errors: kTimedOut once the cluster has been silent for the spec's timeout.
  template <typename T>
  Result<T> call(Kind kind, Work<T> work) {
    if constexpr (std::is_void_v<T>) {
      return run(kind, std::move(work));
    } else {
      const auto value = std::make_shared<T>();
      FARBLOCK_TRY(run(kind, [value, work = std::move(work)](RbdPoolClient& client, RbdCall& call) {
        return assign(*value, work(client, call));
      }));
      return std::move(*value);
    }
  }

  /// Has RbdPoolClient::tidy() called in the background, until it is done. Does not block.
  void tidy_later(const std::string& id);

  /// The log is not called afterwards. Waits a moment for the connection to end.
  void close();

 private:
  struct Job;

  Result<> run(Kind kind, Work<void> work);
  Result<> run_here(Kind kind, const Work<void>& work, RbdCall& call);
  Result<std::shared_ptr<RbdPoolClient>> client();
  void tidy_until_done();

  const RbdPlugin& plugin_;
  const RbdSpec spec_;
  std::atomic<bool> connected_{false};
  std::mutex connect_mutex_;

  std::mutex mutex_;  // For what follows; never held during a call to Ceph.
  std::condition_variable changed_;
  LogCallback log_;
  std::shared_ptr<RbdPoolClient> client_;
  unsigned abandoned_calls_ = 0;
  std::set<std::string> untidy_;
  bool tidying_ = false;
  bool closed_ = false;
};

}  // namespace farblock::volume
