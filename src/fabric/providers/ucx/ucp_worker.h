// The owner of one UCP worker. "Worker" alone means ours.
#pragma once

#include <ucp/api/ucp.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "fabric/providers/ucx/async_pause.h"
#include "fabric/providers/ucx/context.h"
#include "fabric/providers/ucx/memlock_reservation.h"
#include "farblock/result.h"
#include "os/bytes.h"

namespace farblock::fabric::ucx {

/// The ids of our active messages.
enum class Topic : std::uint8_t {
  kFrames = 1,   ///< See message.h.
  kKnock = 2,    ///< To a worker's address: the caller's own, sealed with the listener's number.
  kWelcome = 3,  ///< The answer: the sealed address of the worker that takes it; empty to refuse.
};

/// Thread: one at a time.
class Engine {
 public:
  class Receiver {
   public:
    /// Both arguments are valid only during the call.
    virtual void on_message(Topic topic, ucp_ep_h sender, Bytes message) = 0;

   protected:
    ~Receiver() = default;
  };

  static Result<std::unique_ptr<Engine>> create(const Context& context, Receiver& receiver);
  Engine(const Context& context, ucp_worker_h worker, PinClaim pins, Receiver& receiver)
      : context_(context), worker_(worker), pins_(std::move(pins)), receiver_(receiver) {}
  Engine(const Engine&) = delete;
  ~Engine();

  [[nodiscard]] const Context& context() const { return context_; }
  [[nodiscard]] ucp_worker_h get() const { return worker_; }
  [[nodiscard]] int fd() const { return fd_; }
  [[nodiscard]] Bytes address() const { return address_; }

  bool progress() {
    if (closes_socket_) [[unlikely]] {
      closes_socket_ = false;
      pause_.emplace();
    }
    in_progress_ = true;
    const bool worked = ucp_worker_progress(worker_) != 0;
    in_progress_ = false;
    pause_.reset();
    return worked;
  }
  /// Only after a progress() that found nothing.
  bool arm() { return ucp_worker_arm(worker_) == UCS_OK; }

  /// An endpoint of the TCP connection manager has been closed, or has failed. UCX closes its
  /// socket in this progress or the next, so those run under an AsyncPause.
  void expect_socket_close();
  /// Whether this progress holds up other threads. It should then call nothing that may be slow.
  [[nodiscard]] bool paused() const { return pause_.has_value(); }

 private:
  template <Topic kTopic>
  ucs_status_t subscribe();
  ucs_status_t learn_address();

  const Context& context_;
  ucp_worker_h worker_;
  PinClaim pins_;
  Receiver& receiver_;
  int fd_ = -1;
  std::vector<std::byte> address_;
  bool in_progress_ = false;
  bool closes_socket_ = false;
  std::optional<AsyncPause> pause_;
};

}  // namespace farblock::fabric::ucx
