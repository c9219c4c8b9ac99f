// The owner of one UCP worker. "Worker" alone means the provider's UcxWorker.
#pragma once

#include <ucp/api/ucp.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "fabric/providers/ucx/ucp/async_pause.h"
#include "fabric/providers/ucx/ucp/context.h"
#include "fabric/providers/ucx/ucp/memlock_reservation.h"
#include "farblock/result.h"
#include "os/bytes.h"

namespace farblock::fabric::ucx {

enum class AmId : std::uint8_t {
  kFrames = 1,          ///< See message.h.
  kConnectRequest = 2,  ///< A blob with the client's address and the listener's number.
  kConnectReply = 3,    ///< A blob with the adopting worker's address; empty to refuse.
};

/// Thread: one at a time.
class UcpWorker {
 public:
  class AmHandler {
   public:
    /// Both arguments are valid only during the call.
    virtual void on_message(AmId am_id, ucp_ep_h sender, Bytes message) = 0;

   protected:
    ~AmHandler() = default;
  };

  static Result<std::unique_ptr<UcpWorker>> create(const Context& context, AmHandler& handler);
  UcpWorker(const Context& context, ucp_worker_h worker, MemlockReservation memlock,
            AmHandler& handler)
      : context_(context), worker_(worker), memlock_(std::move(memlock)), handler_(handler) {}
  ~UcpWorker();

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
  /// Call it only after a progress() that found nothing.
  bool arm() { return ucp_worker_arm(worker_) == UCS_OK; }

  /// An endpoint of the TCP connection manager has been closed, or has failed. UCX closes its
  /// socket in this progress or the next, so those run under an AsyncPause.
  void expect_socket_close();
  /// Whether this progress holds up other threads. It should then call nothing that may be slow.
  [[nodiscard]] bool paused() const { return pause_.has_value(); }

 private:
  template <AmId kId>
  ucs_status_t subscribe();
  ucs_status_t query_address();

  const Context& context_;
  ucp_worker_h worker_;
  MemlockReservation memlock_;
  AmHandler& handler_;
  int fd_ = -1;
  std::vector<std::byte> address_;
  bool in_progress_ = false;
  bool closes_socket_ = false;
  std::optional<AsyncPause> pause_;
};

}  // namespace farblock::fabric::ucx
