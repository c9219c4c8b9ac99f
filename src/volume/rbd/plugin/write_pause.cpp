#include "write_pause.h"

#include <utility>

#include "encoding.h"
#include "watchers.h"

namespace farblock::volume::rbd {

constexpr Duration kLongestPause = std::chrono::seconds(2);

Result<> WritePause::listen(const Client& client, const std::string& image_id) {
  const std::lock_guard watching(watch_mutex_);
  rados_ = client.rados.get();
  header_ = header_object(image_id);
  {
    const std::lock_guard lock(mutex_);
    pool_ = client.pool.get();
  }
  return check(start_watch(), "watch it");
}

int WritePause::start_watch() {
  std::uint64_t watch = 0;
  const int returned = rados_watch2(pool_, header_.c_str(), &watch, on_notice, on_error, this);
  if (returned >= 0) watch_ = watch;
  return returned;
}

void WritePause::stop_listening() {
  const std::lock_guard watching(watch_mutex_);
  if (pool_ == nullptr) return;
  if (watch_) rados_unwatch2(pool_, *watch_);
  rados_watch_flush(rados_);
  const std::lock_guard lock(mutex_);
  pool_ = nullptr;
}

void WritePause::renew_watch() {
  const std::lock_guard watching(watch_mutex_);
  {
    const std::lock_guard lock(mutex_);
    if (pool_ == nullptr || (!std::exchange(watch_failed_, false) && watch_)) return;
  }
  if (watch_) rados_unwatch2(pool_, *watch_);
  watch_.reset();
  start_watch();
}

bool WritePause::begin_write() {
  std::unique_lock lock(mutex_);
  while (token_ != 0 && os::now() < pause_ends_) resumed_.wait_until(lock, TimePoint(pause_ends_));
  token_ = 0;
  unanswered_.reset();
  ++writes_;
  return std::exchange(was_paused_, false);
}

void WritePause::end_write() {
  const std::lock_guard lock(mutex_);
  if (--writes_ != 0 || !unanswered_) return;
  answer(*unanswered_, kAgreed);
  unanswered_.reset();
}

void WritePause::on_notice(void* context, std::uint64_t id, std::uint64_t watch,
                           std::uint64_t /*sender*/, void* data, std::size_t size) {
  auto& self = *static_cast<WritePause*>(context);
  Decoder fields(std::string_view(static_cast<const char*>(data), size));
  fields.enter_structure();
  const auto notice = static_cast<Notice>(fields.number32());
  const std::uint64_t token = fields.number64();
  const std::lock_guard lock(self.mutex_);
  switch (notice) {
    case Notice::kPing: return self.answer({id, watch}, kAgreed);
    case Notice::kPause: return self.pause({id, watch}, token);
    case Notice::kResume: return self.resume({id, watch}, token);
    // librbd would take any other answer for that of the lock's owner.
    default: return self.answer({id, watch}, "");
  }
}

void WritePause::on_error(void* context, std::uint64_t /*watch*/, int /*error*/) {
  auto& self = *static_cast<WritePause*>(context);
  const std::lock_guard lock(self.mutex_);
  self.watch_failed_ = true;
}

void WritePause::pause(const Question& question, std::uint64_t token) {
  // Ceph may deliver a notice twice.
  const bool is_repeat = token == last_token_;
  if (is_repeat || (token_ != 0 && os::now() < pause_ends_)) return answer(question, kDeclined);
  last_token_ = token_ = token;
  was_paused_ = true;
  pause_ends_ = os::now() + kLongestPause;
  unanswered_.reset();
  if (writes_ == 0) return answer(question, kAgreed);
  unanswered_ = question;
}

void WritePause::resume(const Question& question, std::uint64_t token) {
  if (token != token_) return answer(question, kDeclined);
  token_ = 0;
  unanswered_.reset();
  resumed_.notify_all();
  answer(question, kAgreed);
}

void WritePause::answer(const Question& question, std::string_view text) {
  if (pool_ == nullptr) return;
  rados_notify_ack(pool_, header_.c_str(), question.id, question.watch, text.data(),
                   static_cast<int>(text.size()));
}

}  // namespace farblock::volume::rbd
