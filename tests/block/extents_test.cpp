// Disk::extents(), with a real target and with peers that break the rules.
#include "protocol/native/extents.h"

#include <future>

#include "bridge/bridge.h"
#include "raw_peer.h"

namespace farblock::test {
namespace {

// Calls every other block data, and can hold its answers back.
class StripedVolume final : public volume::Layer {
 public:
  using Layer::Layer;

  Result<block::ExtentMap> extents(block::Extent range, std::size_t max_extents) override {
    ++calls;
    held.wait(true);
    if (fails) return fail(Errc::kIo, "the storage is broken");
    block::ExtentMap map{.end_bytes = range.offset_bytes};
    const std::uint64_t end = range.offset_bytes + range.length_bytes;
    while (map.end_bytes < end && map.data.size() < max_extents) {
      map.data.push_back({map.end_bytes, 512});
      map.end_bytes = std::min(end, map.end_bytes + 1024);
    }
    return map;
  }
  void resume() {
    held = false;
    held.notify_all();
  }

  std::atomic<int> calls{0};
  std::atomic<bool> held{false};
  std::atomic<bool> fails{false};
};

class DiskExtents : public RawInitiator {
 protected:
  ~DiskExtents() override {
    if (striped) striped->resume();
  }

  void serve_striped() {
    std::shared_ptr<volume::Volume> real = open_volume("file", "s");
    must(real->grow(128 * kMiB));
    striped = std::make_shared<StripedVolume>(std::move(real));
    settings.volumes.push_back({"s", striped});
    serve(GetParam(), "ram");
  }
  Disk open_striped() { return must(Disk::open(address("s"), options(false))); }

  static Control extents_request(protocol::ExtentsRequest body) {
    Control request{.step = Step::kExtents};
    request.set_body(body);
    return request;
  }

  std::shared_ptr<StripedVolume> striped;
};
ON_EACH_TRANSPORT(DiskExtents);

TEST_P(DiskExtents, a_reader_sees_what_was_written_also_after_a_restart) {
  serve(GetParam(), "file");
  Disk reader = open(false);
  EXPECT_EQ(must(reader.extents(0, kVolumeBytes)).data, std::vector<Extent>{});
  ASSERT_OK(open().write(kMiB, random_bytes(64 * kKiB, 1)));
  const std::vector<Extent> written{{kMiB, 64 * kKiB}};
  EXPECT_EQ(must(reader.extents(0, kVolumeBytes)).data, written);
  EXPECT_EQ(must(reader.extents(kMiB, 0)).end_bytes, kMiB);
  EXPECT_TRUE(failed_with(reader.extents(1, 512), Errc::kInvalidArgument, "whole blocks"));
  EXPECT_TRUE(failed_with(reader.extents(512, kVolumeBytes), Errc::kOutOfRange));

  stop_target();
  auto asked = std::async(std::launch::async, [&] { return reader.extents(0, kVolumeBytes); });
  serve_again("file");
  EXPECT_EQ(must(asked.get()).data, written);
}

TEST_P(DiskExtents, all_of_a_vhost_disk_is_data_and_it_has_no_snapshot) {
  serve(GetParam(), "file");
  const std::string socket = scratch.path("v.sock");
  const auto running = must(bridge::Bridge::start({.disks = {{socket, {address()}}}}));
  DiskOptions chosen = options(false);
  EXPECT_EQ(must(must(Disk::open("vhost:" + socket, chosen)).extents(512, kMiB)).data,
            (std::vector<Extent>{{512, kMiB}}));
  chosen.snapshot = true;
  EXPECT_TRUE(failed_with(Disk::open("vhost:" + socket, chosen), Errc::kUnsupported, "snapshot"));
}

TEST_P(DiskExtents, each_of_several_threads_gets_the_largest_answer) {
  serve_striped();
  Disk disk = open_striped();
  std::vector<std::future<Result<ExtentMap>>> asked;
  asked.reserve(4);
  for (std::uint64_t i = 0; i < 4; ++i) {
    asked.push_back(
        std::async(std::launch::async, [&, i] { return disk.extents(i * kMiB, 100 * kMiB); }));
  }
  for (std::uint64_t i = 0; i < 4; ++i) {
    const ExtentMap map = must(asked[i].get());
    ASSERT_EQ(map.data.size(), protocol::kMaxExtents);
    EXPECT_EQ(map.end_bytes, i * kMiB + protocol::kMaxExtents * kKiB);
    EXPECT_EQ(map.data.back(), (Extent{map.end_bytes - kKiB, 512}));
  }
  striped->fails = true;
  EXPECT_TRUE(failed_with(disk.extents(0, kMiB), Errc::kIo, "volume s: the storage is broken"));
  EXPECT_FALSE(disk.failure());
}

TEST_P(DiskExtents, storage_that_hangs_holds_few_threads_and_no_other_volume) {
  serve_striped();
  striped->held = true;
  std::vector<Wire*> waiting;
  for (int i = 0; i < 8; ++i) {
    Wire& control = must(attach_to("s", attach_request(0, std::to_string(i)))).control;
    control.send(extents_request({0, kBlock, 9}));
    EXPECT_TRUE(
        failed_with(control.ask(extents_request({0, kBlock, 9})), Errc::kProtocol, "still"));
    waiting.push_back(&control);
  }
  ASSERT_TRUE(eventually([&] { return striped->calls == 4; }));
  // One leaves while its job runs, and one while it waits.
  for (Wire* leaving : {waiting.front(), waiting.back()}) leaving->endpoint->abort();
  ASSERT_TRUE(
      waiting[1]->pump([&] { return target_log.lines_with("ended the session").size() == 2; }));
  EXPECT_OK(open(false).extents(0, kVolumeBytes));
  EXPECT_EQ(striped->calls, 4);
  striped->resume();
  for (int i = 1; i < 7; ++i) {
    const Control reply = waiting[i]->next_control();
    EXPECT_EQ(must(protocol::parse_extents(reply, {0, kBlock, 9}, 512)).data.size(), 4);
  }
  EXPECT_EQ(striped->calls, 7);
}

TEST_P(DiskExtents, a_target_refuses_a_bad_request_and_goes_on) {
  serve(GetParam(), "file");
  Wire& control = control_link();
  const auto ask = [&](protocol::ExtentsRequest body) {
    return control.ask(extents_request(body));
  };
  EXPECT_TRUE(failed_with(ask({0, kBlock, 1}), Errc::kProtocol, "attach"));
  ASSERT_OK(control.ask({.step = Step::kQuery}));
  EXPECT_TRUE(failed_with(ask({0, kBlock, 1}), Errc::kProtocol, "attach"));
  ASSERT_OK(control.ask(attach_request(0)));
  EXPECT_TRUE(failed_with(control.ask({.step = Step::kExtents}), Errc::kProtocol, "malformed"));
  EXPECT_TRUE(failed_with(ask({0, 0, 1}), Errc::kInvalidArgument));
  EXPECT_TRUE(failed_with(ask({0, kBlock, 0}), Errc::kInvalidArgument));
  EXPECT_TRUE(failed_with(ask({1, kBlock, 1}), Errc::kInvalidArgument));
  EXPECT_TRUE(failed_with(ask({kBlock, UINT64_MAX - 511, 1}), Errc::kOutOfRange));
  EXPECT_OK(ask({0, kBlock, UINT32_MAX}));
}

TEST(ExtentsReply, is_refused_unless_it_answers_the_request) {
  const protocol::ExtentsRequest asked{1024, 4096, 2};
  const auto parse = [&](const block::ExtentMap& map) {
    return protocol::parse_extents(protocol::encode_extents(map), asked, 512);
  };
  EXPECT_EQ(must(parse({{{1024, 512}, {1536, 512}}, 4096})),
            (block::ExtentMap{{{1024, 1024}}, 4096}));
  for (const block::ExtentMap& bad :
       std::vector<block::ExtentMap>{{{}, 1024},
                                     {{}, 5632},
                                     {{}, 2049},
                                     {{{512, 1024}}, 4096},
                                     {{{1024, 0}}, 4096},
                                     {{{1025, 512}}, 4096},
                                     {{{3584, 1024}}, 4096},
                                     {{{2048, UINT64_MAX - 511}}, 4096},
                                     {{{2048, 512}, {1024, 512}}, 4096},
                                     {{{1024, 512}, {2048, 512}, {3072, 512}}, 4096}}) {
    EXPECT_TRUE(failed_with(parse(bad), Errc::kProtocol));
  }
  Control cut = protocol::encode_extents({{{1024, 512}}, 4096});
  cut.body.pop_back();
  EXPECT_TRUE(failed_with(protocol::parse_extents(cut, asked, 512), Errc::kProtocol));
}

}  // namespace
}  // namespace farblock::test
