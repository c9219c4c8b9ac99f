// Random sequences of operations, with a fault at a random point. A failure prints the smallest
// trial that RapidCheck could shrink it to, and the RC_PARAMS that repeat it.
#include <rapidcheck.h>

#include "library_test.h"
#include "trial.h"

namespace farblock::fabric {

void showValue(const Step& step, std::ostream& out) {
  constexpr std::array kNames{"write",        "write with immediate", "read", "atomic write",
                              "flush",        "persistent flush",     "send", "compare-and-swap",
                              "fetch-and-add"};
  out << fmt::format("\n{} of {} at {}{}{}, polls {}", kNames[step.kind], step.size_bytes,
                     step.offset_bytes, step.silent ? ", silent" : "",
                     step.batched ? ", batched" : "", step.polls);
}

namespace {

/// From 0 to `end` - 1, evenly from the first trial on.
rc::Gen<std::size_t> below(std::size_t end) {
  return rc::gen::resize(rc::kNominalSize, rc::gen::inRange<std::size_t>(0, end));
}

// Most steps are small and close together, so that they overlap. Some are larger than any frame.
rc::Gen<Step> any_step() {
  return rc::gen::exec([] {
    Step step{.kind = static_cast<int>(*below(Step::kKinds))};
    const std::size_t scale =
        std::array<std::size_t, 8>{16, 16, 256, 256, 256, 8192, 8192, kDataBytes}[*below(8)];
    step.size_bytes = *below(scale);
    step.offset_bytes = *below(std::min(2 * scale, kDataBytes - step.size_bytes));
    step.silent = *below(2) != 0;
    step.batched = (step.kind == Step::kWrite || step.kind == Step::kRead) &&
                   step.size_bytes != 0 && *below(2) != 0;
    step.polls = static_cast<int>(*below(4));
    return step;
  });
}

class Properties : public LibraryTest {};

TEST_P(Properties, any_sequence_with_any_fault_keeps_the_contract) {
  const auto property = [this] {
    Trial trial;
    trial.steps = *rc::gen::resize(kMaxSteps, rc::gen::container<std::vector<Step>>(any_step()));
    trial.fault = static_cast<int>(*below(Trial::kFaults).as("fault"));
    trial.fault_before = *below(trial.steps.size() + 1).as("before the step of this index");
    trial.memory = static_cast<int>(*below(Trial::kMemories).as("memory"));
    trial.depth = *below(2).as("few slots") != 0 ? 3 : 64;
    const std::string violation = run_trial(trial, client_domain, server_domain, GetParam());
    if (!violation.empty()) RC_FAIL(violation);
  };
  rc::detail::TestParams parameters = rc::detail::configuration().testParams;
  parameters.maxSuccess = static_cast<int>(scaled(250, 10));
  const rc::detail::TestMetadata metadata{.id = GetParam()};
  const auto result = rc::detail::checkTestable(property, metadata, parameters);
  std::ostringstream report;
  rc::detail::printResultMessage(result, report);
  EXPECT_TRUE(result.is<rc::detail::SuccessResult>()) << report.str();
}

FABRIC_SUITE(Properties);

}  // namespace
}  // namespace farblock::fabric
