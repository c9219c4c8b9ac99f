// The histogram against sorted samples.
#include "tools/hdr_histogram.h"

#include <algorithm>
#include <cmath>

#include "support/testing.h"
#include "tools/random.h"

namespace farblock::tools {
namespace {

TEST(HdrHistogram, an_empty_one_gives_zeros) {
  const HdrHistogram empty;
  for (const Duration figure : {empty.min(), empty.mean(), empty.percentile(0.5), empty.max()}) {
    EXPECT_EQ(figure.count(), 0);
  }
}

TEST(HdrHistogram, merged_halves_agree_with_the_sorted_samples_at_every_scale) {
  Random random(1);
  std::array<HdrHistogram, 2> halves;
  std::vector<std::int64_t> samples;
  std::int64_t sum = 0;
  for (int i = 0; i < 20000; ++i) {
    samples.push_back(random.below(std::uint64_t{2} << random.below(40)));
    sum += samples.back();
    halves[i % 2].record(Duration(samples.back()));
  }
  std::sort(samples.begin(), samples.end());
  HdrHistogram& all = halves[0];
  all.merge(halves[1]);

  EXPECT_EQ(all.count(), samples.size());
  EXPECT_EQ(all.min().count(), samples.front());
  EXPECT_EQ(all.max().count(), samples.back());
  EXPECT_EQ(all.mean().count(), sum / 20000);
  for (int permille = 1; permille <= 1000; ++permille) {
    const double share = permille / 1000.0;
    const double exact = samples[static_cast<std::size_t>(std::ceil(share * 20000)) - 1];
    EXPECT_NEAR(all.percentile(share).count(), exact, exact * 0.008) << share;
  }
}

TEST(HdrHistogram, takes_the_extremes_of_a_duration) {
  HdrHistogram histogram;
  histogram.record(Duration(-5));
  histogram.record(Duration::max());
  EXPECT_EQ(histogram.percentile(0.5).count(), 0);
  EXPECT_EQ(histogram.percentile(0.999), Duration::max());
}

}  // namespace
}  // namespace farblock::tools
