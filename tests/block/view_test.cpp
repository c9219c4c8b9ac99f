// DiskOptions::snapshot: a disk that shows one moment of its volume, or fails.
#include <filesystem>
#include <fstream>

#include "protocol/native/history.h"
#include "protocol/native/view.h"
#include "raw_peer.h"
#include "volume/spec.h"

namespace farblock::test {
namespace {

// Storage with snapshots of its own, which the test supplies.
class SnapshottingVolume final : public volume::Layer {
 public:
  using Layer::Layer;
  Result<std::shared_ptr<Volume>> open_temporary_snapshot() override {
    const std::lock_guard lock(mutex_);
    return next_;
  }
  void supply(Result<std::shared_ptr<Volume>> next) {
    const std::lock_guard lock(mutex_);
    next_ = std::move(next);
  }

 private:
  std::mutex mutex_;
  Result<std::shared_ptr<Volume>> next_;
};

class Views : public RawInitiator {
 protected:
  Result<Disk> open_snapshot(const std::string& volume = "v", bool writable = false) {
    DiskOptions chosen = options(writable);
    chosen.snapshot = true;
    return Disk::open(address(volume), chosen);
  }

  std::size_t views() {
    return std::ranges::count(target->status().volumes.at(0).sessions, true,
                              &exports::SessionStatus::reads_snapshot);
  }

  // Returns its connection and its moment. All have one instance.
  std::pair<Wire*, std::uint64_t> attach_raw(const std::string& name = "raw") {
    Wire& control = control_link();
    must(control.ask({.step = Step::kQuery}));
    const Control reply = must(control.ask(attach_request(protocol::Attach::kSnapshot, name)));
    Bytes rest =
        Bytes(reply.body).subspan(sizeof(protocol::Attached) + sizeof(protocol::InheritedState));
    return {&control, take<protocol::ViewState>(rest).value().moment};
  }

  const Data old_block = random_bytes(kBlock, 1);
  const Data new_block = random_bytes(kBlock, 2);
};
ON_EACH_TRANSPORT(Views);

TEST_P(Views, content_extents_and_size_stay_while_the_writer_goes_on) {
  for (const char* const kind : {"file", "ram"}) {
    settings.listen.empty() ? serve(GetParam(), kind) : serve_again(kind);
    {
      Disk writer = open();
      ASSERT_OK(writer.write(0, old_block));
      ASSERT_OK(writer.write(4 * kMiB, old_block));
      Disk view = must(open_snapshot());
      const WriteMark first = must(view.write_mark());
      EXPECT_EQ(views(), 1);
      ASSERT_OK(writer.write(0, new_block));
      ASSERT_OK(writer.discard(4 * kMiB, 2 * kMiB));
      ASSERT_OK(writer.write(8 * kMiB, new_block));
      ASSERT_OK(resize_volume({address()}, 2 * kVolumeBytes, options()));

      EXPECT_TRUE(read(view, 0) == old_block && read(view, 4 * kMiB) == old_block);
      EXPECT_TRUE(read(view, 8 * kMiB) == Data(kBlock));
      EXPECT_EQ(must(view.extents(4 * kMiB, kBlock)).data,
                (std::vector<Extent>{{4 * kMiB, kBlock}}));
      EXPECT_EQ(view.info().size_bytes, kVolumeBytes);
      EXPECT_TRUE(view.info().read_only);
      EXPECT_EQ(written_between(first, must(view.write_mark())), Written::kNo);
      EXPECT_EQ(written_between(first, must(writer.write_mark())), Written::kYes);
      EXPECT_TRUE(failed_with(open_snapshot("v", true), Errc::kInvalidArgument, "writable"));
    }
    EXPECT_EQ(views(), 0);
    stop_target();
  }
}

TEST_P(Views, a_restart_is_survived_only_if_nothing_was_written) {
  serve(GetParam(), "file");
  ASSERT_OK(open().write(0, old_block));
  Disk view = must(open_snapshot());
  stop_target();
  serve_again("file");
  EXPECT_TRUE(read(view, 0) == old_block);

  ASSERT_OK(open().write(0, new_block));
  EXPECT_TRUE(read(view, 0) == old_block);
  stop_target();
  serve_again("file");
  Data data(kBlock);
  EXPECT_TRUE(failed_with(view.read(0, data), Errc::kDataLost, "the snapshot ended"));
  EXPECT_TRUE(failed_with(view.extents(0, kBlock), Errc::kDataLost, "written since"));
  EXPECT_TRUE(failed_with(view.failure().value_or(Error{}), Errc::kDataLost, "written since"));
}

TEST_P(Views, one_that_cannot_be_had_or_runs_out_of_space_says_so) {
  const auto storage = std::make_shared<SnapshottingVolume>(open_volume("ram"));
  settings.volumes.push_back({"s", storage});
  serve(GetParam(), "ram");
  storage->supply(fail(Errc::kTimedOut, "the cluster is silent"));
  EXPECT_TRUE(failed_with(open_snapshot("s"), Errc::kIo, "volume s: the cluster is silent"));
  EXPECT_TRUE(eventually([&] { return views() == 0; }));

  const auto snapshot = std::make_shared<FaultyVolume>(open_volume("ram"));
  storage->supply(snapshot);
  Disk view = must(open_snapshot("s"));
  snapshot->fail_next(Errc::kNoSpace);
  Data data(kBlock);
  EXPECT_TRUE(failed_with(view.read(0, data), Errc::kNoSpace, "old blocks of the snapshot"));
}

TEST_P(Views, removing_the_volume_ends_them) {
  serve(GetParam(), "file");
  settings.volumes.clear();
  const auto [kept, moment] = attach_raw();
  attach_raw("lost").first->endpoint->abort();
  ASSERT_TRUE(kept->pump([&] { return !target_log.lines_with("ended the session").empty(); }));
  EXPECT_OK(target->remove_volume("v", 20s));
  EXPECT_TRUE(kept->ends());
  EXPECT_OK(target->add_volume({"v", open_volume("file")}));
  EXPECT_NE(attach_raw().second, moment);
}

TEST_P(Views, only_the_same_client_gets_its_snapshot_back) {
  serve(GetParam(), "file");
  const auto [first, moment] = attach_raw();
  EXPECT_EQ(attach_raw().second, moment);
  EXPECT_TRUE(first->ends());
  EXPECT_NE(attach_raw("other").second, moment);
  EXPECT_TRUE(eventually([&] { return views() == 2; }));
  constexpr std::uint32_t kBoth = protocol::Attach::kSnapshot | protocol::Attach::kWrite;
  EXPECT_TRUE(failed_with(attach_to("", attach_request(kBoth, "third")), Errc::kInvalidArgument));
}

TEST_P(Views, the_marks_of_a_read_only_volume_show_another_programs_write) {
  std::ofstream(scratch.path("v.img")) << std::string(kBlock, 'a');
  settings.volumes.push_back({"r", must(volume::open(must(volume::parse_spec(
                                       "file:" + scratch.path("v.img") + ",read-only"))))});
  serve(GetParam(), "ram");
  Disk view = must(open_snapshot("r"));
  const WriteMark first = must(view.write_mark());
  EXPECT_TRUE(read(view, 0) == Data(kBlock, std::byte{'a'}));
  EXPECT_EQ(written_between(first, must(view.write_mark())), Written::kNo);
  std::filesystem::last_write_time(scratch.path("v.img"), {});
  EXPECT_EQ(written_between(first, must(view.write_mark())), Written::kYes);
}

}  // namespace
}  // namespace farblock::test
