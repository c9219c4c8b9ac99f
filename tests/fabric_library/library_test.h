// Two domains on the provider under test, for tests that make their own workers.
#pragma once

#include "fabric/fixture.h"
#include "os/bytes.h"
#include "os/error.h"

namespace farblock::fabric {

class LibraryTest : public ::testing::TestWithParam<std::string> {
 protected:
  /// For ServerSession::listen() and WorkerPool::listen().
  static std::string place() { return GetParam().find(':') == std::string::npos ? "" : GetParam(); }

  Domain server_domain = test::must(Domain::open(GetParam()));
  Domain client_domain = test::must(Domain::open(GetParam()));
  /// Wide, for a loaded machine.
  ConnectOptions patient{.timeout = std::chrono::seconds(30)};
};

}  // namespace farblock::fabric
