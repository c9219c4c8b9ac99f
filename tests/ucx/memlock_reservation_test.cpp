// How much locked memory UCX is expected to need.
#include "fabric/providers/ucx/ucp/memlock_reservation.h"

#include <sstream>

#include "support/testing.h"

namespace farblock::fabric::ucx {
namespace {

unsigned registrations(const char* setting, const std::string& cpuinfo) {
  std::istringstream text(cpuinfo);
  return registrations_per_range(setting, text);
}

TEST(MemlockReservations, memory_counts_twice_where_ucx_uses_relaxed_ordering) {
  const std::string epyc = "processor\t: 0\nvendor_id\t: AuthenticAMD\ncpu family\t: 25\n";
  const std::string opteron = "processor\t: 0\nvendor_id\t: AuthenticAMD\ncpu family\t: 21\n";
  const std::string xeon = "processor\t: 0\nvendor_id\t: GenuineIntel\ncpu family\t: 6\n";
  EXPECT_EQ(registrations(nullptr, epyc), 2);
  EXPECT_EQ(registrations("auto", epyc), 2);
  EXPECT_EQ(registrations("Off", epyc), 1);
  EXPECT_EQ(registrations(nullptr, opteron), 1);
  EXPECT_EQ(registrations(nullptr, xeon), 1);
  EXPECT_EQ(registrations("on", xeon), 2);
  EXPECT_EQ(registrations(nullptr, "processor\t: 0\nCPU implementer\t: 0x46\n"), 2);
  EXPECT_EQ(registrations(nullptr, "processor\t: 0\nCPU implementer\t: 0x41\n"), 1);
  EXPECT_EQ(registrations(nullptr, ""), 1);
}

}  // namespace
}  // namespace farblock::fabric::ucx
