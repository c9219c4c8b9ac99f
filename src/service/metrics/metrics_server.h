// A daemon's Prometheus metrics, over HTTP.
#pragma once

#include <memory>
#include <string_view>

#include "farblock/result.h"
#include "service/request_server.h"
#include "service/status.h"

namespace farblock::service {

/// Checks that `address` is PORT, :PORT, HOST:PORT or [IPV6]:PORT. The default host is 127.0.0.1,
/// and port 0 stands for any free port.
/// Errors: kInvalidArgument, in one line that shows the right form.
Result<> check_metrics_address(std::string_view address);

/// Logs the URL, and serves /metrics until the server is destroyed. That waits for a running call
/// of `status`, so destroy the server before anything that `status` uses.
/// Errors: those of check_metrics_address(); any other code if it cannot listen there.
Result<std::unique_ptr<RequestServer>> start_metrics(std::string_view address,
                                                     const StatusSource& status,
                                                     const LogCallback& sink);

}  // namespace farblock::service
