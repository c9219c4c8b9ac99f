// A daemon's Prometheus metrics, over HTTP.
#pragma once

#include <memory>
#include <string_view>

#include "farblock/result.h"
#include "service/request_server.h"
#include "service/status.h"

namespace farblock::service {

/// Checks the form PORT, :PORT, HOST:PORT or [IPV6]:PORT, and touches nothing. With no host it is
/// 127.0.0.1; port 0 stands for any free one.
/// Errors: kInvalidArgument, in one line that shows the right form.
Result<> check_metrics_address(std::string_view address);

/// Serves /metrics, and logs where, until the result is destroyed. That waits for a call of
/// `status` under way: destroy it before what `status` uses.
/// Errors: those of check_metrics_address(); any other code if it cannot listen there.
Result<std::unique_ptr<RequestServer>> start_metrics(std::string_view address, StatusSource status,
                                                     const LogCallback& sink);

}  // namespace farblock::service
