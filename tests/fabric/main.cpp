// Runs the tests, or the peer that some of them start.
#include "fabric/peer_process.h"

int main(int argc, char** argv) {
  if (const auto status = farblock::fabric::run_as_peer({argv, static_cast<std::size_t>(argc)})) {
    return *status;
  }
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
