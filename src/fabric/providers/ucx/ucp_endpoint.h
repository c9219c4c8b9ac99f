// The owner of one UCP endpoint and of the requests that run on it.
#pragma once

#include <ucp/api/ucp.h>

#include <cstddef>
#include <optional>

#include "fabric/providers/ucx/ucp_worker.h"
#include "os/socket/socket.h"

namespace farblock::fabric::ucx {

class Channel;

/// A place for one UCX operation at a time. It must not move, nor outlive its engine.
class Request {
 public:
  Request() = default;
  Request(const Request&) = delete;
  /// An operation that still runs is left to UCX, which then reports nothing of it.
  ~Request() {
    if (running()) ucp_request_free(handle_);
  }

  [[nodiscard]] bool running() const { return handle_ != nullptr; }
  [[nodiscard]] bool succeeded() const { return status_ == UCS_OK; }

 private:
  friend class Channel;
  Channel* channel_ = nullptr;
  void* handle_ = nullptr;
  ucs_status_t status_ = UCS_OK;
};

/// Whichever operation fails, the failure is the channel's.
class Channel {
 public:
  class Observer {
   public:
    /// A request has ended or the channel has failed. It comes from inside UCX: only take note.
    virtual void on_change() = 0;

   protected:
    ~Observer() = default;
  };

  explicit Channel(Observer& observer) : observer_(observer) {}
  Channel(const Channel&) = delete;
  ~Channel() { close(); }

  // These three need a channel that is drained, as a new one is.
  Result<> connect(Engine& engine, const os::IpAddress& peer,
                   const std::optional<os::IpAddress>& source);
  /// `address` is a UCP worker's, and has been checked.
  Result<> connect(Engine& engine, Bytes address);
  /// Uses `request` up, whatever the result.
  Result<> accept(Engine& engine, ucp_conn_request_h request);

  /// Cancels all that runs. From now on UCX ignores the peer's messages, puts and gets.
  void close();

  /// Null unless it is open.
  [[nodiscard]] ucp_ep_h endpoint() const { return endpoint_; }
  [[nodiscard]] bool usable() const { return endpoint_ != nullptr && status_ == UCS_OK; }
  [[nodiscard]] ucs_status_t status() const { return status_; }
  /// Whether it is closed, and UCX has handed every buffer back.
  [[nodiscard]] bool drained() const { return endpoint_ == nullptr && running_ == 0; }

  /// Whether a device carries out its puts and gets. Slow. Needs a usable channel that has
  /// connected.
  [[nodiscard]] bool has_rdma() const;

  /// Nothing for an endpoint by worker address, or one that is not usable.
  [[nodiscard]] std::optional<os::IpAddress> local_address() const;

  /// Starts an operation: `call` gets the parameters, may add to them, and returns what UCX does.
  template <typename Call>
  void start(Request& request, Call call) {
    ucp_request_param_t params{};
    params.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
    params.cb.send = on_complete;
    params.user_data = &request;
    track(request, call(params));
  }

  /// Borrows `message` while `request` runs.
  void send(Request& request, Topic topic, Bytes message);

 private:
  static void on_complete(void* handle, ucs_status_t status, void* request);
  Result<> open(Engine& engine, ucp_ep_params_t params);
  static void on_failure(void* channel, ucp_ep_h endpoint, ucs_status_t status);
  void track(Request& request, ucs_status_ptr_t outcome);
  void note(ucs_status_t status);

  Observer& observer_;
  Engine* socket_owner_ = nullptr;  // Null unless the endpoint is the TCP connection manager's.
  ucp_ep_h endpoint_ = nullptr;
  ucs_status_t status_ = UCS_OK;  // The first failure.
  std::size_t running_ = 0;
  Request closing_;
};

}  // namespace farblock::fabric::ucx
