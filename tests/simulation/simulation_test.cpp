// Runs seeds of the simulation: FARBLOCK_SEEDS of them, from FARBLOCK_FIRST_SEED on.
// With FARBLOCK_TRACE set, each prints all that happens in it.
#include <unistd.h>

#include <csignal>
#include <cstdlib>

#include "simulation/scenario.h"
#include "support/testing.h"

namespace farblock::simulation {
namespace {

constexpr std::uint64_t kQuickSeeds = 250;
constexpr std::size_t kMaxFailuresShown = 8;

std::uint64_t setting(const char* name, std::uint64_t otherwise) {
  const char* text = std::getenv(name);
  return text == nullptr ? otherwise : std::stoull(text);
}

std::string replay_hint(std::uint64_t seed) {
  return fmt::format("replay it with FARBLOCK_FIRST_SEED={} FARBLOCK_SEEDS=1 FARBLOCK_TRACE=1\n",
                     seed);
}

// Names the seed if one of the product's assertions ends the process.
Outcome run_seed(std::uint64_t seed) {
  static std::string hint;
  hint = replay_hint(seed);
  const auto before = std::signal(SIGABRT, [](int /*signal*/) {
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, hint.data(), hint.size());
  });
  Outcome outcome = simulate(seed, std::getenv("FARBLOCK_TRACE") != nullptr);
  std::signal(SIGABRT, before);
  return outcome;
}

TEST(Simulation, no_seed_breaks_a_rule) {
  const std::uint64_t first = setting("FARBLOCK_FIRST_SEED", 1);
  const std::uint64_t count = setting("FARBLOCK_SEEDS", kQuickSeeds);
  EventCounts total;
  std::size_t failures = 0;
  for (std::uint64_t seed = first; seed < first + count; ++seed) {
    const Outcome outcome = run_seed(seed);
    total += outcome.counts;
    if (outcome.violation.empty()) continue;
    ADD_FAILURE() << "seed " << seed << ": " << outcome.violation << "\n" << replay_hint(seed);
    ASSERT_LT(++failures, kMaxFailuresShown);
  }
  for (const auto& [what, times] : {std::pair{"reads", total.reads},
                                    {"writes", total.writes},
                                    {"flushes", total.flushes},
                                    {"replayed writes", total.replayed_writes},
                                    {"reported losses", total.reported_losses},
                                    {"timeouts", total.timeouts},
                                    {"changes of writer", total.takeovers},
                                    {"failed syncs", total.failed_syncs},
                                    {"power cuts", total.power_cuts},
                                    {"pauses", total.pauses},
                                    {"migrations", total.migrations},
                                    {"restored guests", total.restored_guests},
                                    {"restored volumes", total.restored_volumes},
                                    {"lost states", total.lost_states},
                                    {"reopenings", total.reopenings},
                                    {"unwritten spans", total.unwritten_spans},
                                    {"failovers of hosts", total.failovers},
                                    {"superseded hosts", total.superseded_hosts},
                                    {"failed flushes of hosts", total.failed_host_flushes}}) {
    fmt::print("{:>10} {}\n", times, what);
    EXPECT_TRUE(times != 0 || count < kQuickSeeds) << "the seeds came to no " << what;
  }
}

TEST(Simulation, a_seed_takes_the_same_course_every_time) {
  for (std::uint64_t seed = 1; seed <= 10; ++seed) {
    EXPECT_EQ(simulate(seed, false).digest, simulate(seed, false).digest) << "seed " << seed;
  }
}

}  // namespace
}  // namespace farblock::simulation
