// What a layer can rely on: it sees all I/O, and has state of its own on each channel.
#include "volume/layers/layer.h"

#include "rig.h"

namespace farblock::volume::rig {
namespace {

class CountingLayer final : public Layer {
 public:
  using Layer::Layer;

  void execute(Request& request) override {
    ++requests.of(*request.channel);
    Layer::execute(request);
  }

  PerChannel<int> requests;
};

TEST(Layer, refuses_direct_access_and_passes_the_rest_down) {
  const auto ram = test::must(open_text("ram:1MiB"));
  Driver driver(std::make_shared<CountingLayer>(ram));
  EXPECT_TRUE(driver.volume().direct_access().memory.empty());
  ASSERT_OK(driver.volume().grow(2 * kMiB));
  const Data data = test::random_bytes(4096, 1);
  ASSERT_OK(driver.write(kMiB, data));
  EXPECT_TRUE(std::ranges::equal(ram->direct_access().memory.subspan(kMiB, data.size()), data));
}

TEST(Layer, has_its_own_state_on_each_channel_and_inherits_none) {
  const auto ram = test::must(open_text("ram:1MiB"));
  Driver first(ram);
  Driver second(ram);
  for (int round = 0; round < 2; ++round) {
    CountingLayer layer(ram);
    const CountingLayer other(ram);
    Request flush{.operation = block::Op::kFlush};
    for (Driver* driver : {&first, &first, &second}) {
      driver->start(layer, flush);
      ASSERT_OK(driver->next().result);
    }
    EXPECT_EQ(layer.requests.of(first.channel()), 2);
    EXPECT_EQ(layer.requests.of(second.channel()), 1);
    EXPECT_EQ(other.requests.of(first.channel()), 0);
  }
}

}  // namespace
}  // namespace farblock::volume::rig
