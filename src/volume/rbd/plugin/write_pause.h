// Holds this client's writes to an image back while any target takes a snapshot of it.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>

#include "client.h"
#include "os/clock.h"

namespace farblock::volume::rbd {

/// It agrees to Notice::kPause once no write is in flight, and to Notice::kResume if it has started
/// none since. A pause whose sender has died ends by itself. Thread: any.
class WritePause {
 public:
  /// Watches the image's header until stop_listening(), for which `client` must live. These block.
  Result<> listen(const Client& client, const std::string& image_id);
  void stop_listening();
  /// Watches again if Ceph has ended the watch. Until then, this client counts as another program.
  void renew_watch();

  /// Blocks during a pause. Returns true for the first write after one.
  bool begin_write();
  void end_write();

 private:
  struct Question {
    std::uint64_t id = 0;
    std::uint64_t watch = 0;
  };

  static void on_notice(void* context, std::uint64_t id, std::uint64_t watch, std::uint64_t sender,
                        void* data, std::size_t size);
  static void on_error(void* context, std::uint64_t watch, int error);
  int start_watch();
  // With `mutex_` held.
  void pause(const Question& question, std::uint64_t token);
  void resume(const Question& question, std::uint64_t token);
  void answer(const Question& question, std::string_view text);

  std::mutex watch_mutex_;  // Held while Ceph is asked to start or end `watch_`.
  std::optional<std::uint64_t> watch_;
  rados_t rados_ = nullptr;
  std::string header_;

  std::mutex mutex_;
  std::condition_variable resumed_;
  rados_ioctx_t pool_ = nullptr;  // Changes only with both mutexes held.
  bool watch_failed_ = false;
  std::uint64_t writes_ = 0;
  std::uint64_t token_ = 0;  // Of the pause, or 0.
  std::uint64_t last_token_ = 0;
  bool was_paused_ = false;
  TimePoint pause_ends_;
  std::optional<Question> unanswered_;  // A pause that waits for the writes in flight.
};

}  // namespace farblock::volume::rbd
