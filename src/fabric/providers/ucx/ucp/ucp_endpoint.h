// The owner of one UCP endpoint and of the requests that run on it.
#pragma once

#include <ucp/api/ucp.h>

#include <cstddef>
#include <optional>

#include "fabric/providers/ucx/ucp/ucp_worker.h"
#include "os/socket/socket.h"

namespace farblock::fabric::ucx {

class UcpEndpoint;

/// Tracks one UCX operation at a time. It must not move, nor outlive its UCP worker.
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
  friend class UcpEndpoint;
  UcpEndpoint* endpoint_ = nullptr;
  void* handle_ = nullptr;
  ucs_status_t status_ = UCS_OK;
};

/// When any operation fails, the whole endpoint has failed. Thread: its UCP worker's.
class UcpEndpoint {
 public:
  class Observer {
   public:
    /// A request has ended or the endpoint has failed. It runs inside UCX, so only record that.
    virtual void on_change() = 0;

   protected:
    ~Observer() = default;
  };

  explicit UcpEndpoint(Observer& observer) : observer_(observer) {}
  ~UcpEndpoint() { close(); }

  // These three need a drained endpoint. A new one is drained.
  Result<> connect(UcpWorker& ucp_worker, const os::IpAddress& peer,
                   const std::optional<os::IpAddress>& source);
  /// `address` is a UCP worker's, and has been checked.
  Result<> connect(UcpWorker& ucp_worker, Bytes address);
  /// Consumes `request`, whatever the result.
  Result<> accept(UcpWorker& ucp_worker, ucp_conn_request_h request);

  /// Cancels all that runs. From now on UCX ignores the peer's messages, puts and gets.
  void close();

  /// Null unless it is open.
  [[nodiscard]] ucp_ep_h get() const { return ep_; }
  [[nodiscard]] bool usable() const { return ep_ != nullptr && status_ == UCS_OK; }
  [[nodiscard]] ucs_status_t status() const { return status_; }
  /// Whether it is closed, and UCX has handed every buffer back.
  [[nodiscard]] bool drained() const { return ep_ == nullptr && running_ == 0; }

  /// Whether a device carries out its puts and gets. Slow. It must be usable and connected.
  [[nodiscard]] bool has_rdma() const;

  /// Returns nothing if the endpoint is by worker address, or is not usable.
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
  void send(Request& request, AmId am_id, Bytes message);

 private:
  static void on_complete(void* handle, ucs_status_t status, void* request);
  Result<> open(UcpWorker& ucp_worker, ucp_ep_params_t params);
  static void on_failure(void* endpoint, ucp_ep_h ep, ucs_status_t status);
  void track(Request& request, ucs_status_ptr_t outcome);
  void record_status(ucs_status_t status);

  Observer& observer_;
  UcpWorker* socket_owner_ = nullptr;  // Null unless the endpoint is the TCP connection manager's.
  ucp_ep_h ep_ = nullptr;
  ucs_status_t status_ = UCS_OK;  // The first failure.
  std::size_t running_ = 0;
  Request closing_;
};

}  // namespace farblock::fabric::ucx
