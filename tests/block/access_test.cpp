// Keys, rights and limits: what a client can learn, and what it can do to another.
#include <algorithm>
#include <cstring>
#include <filesystem>

#include "os/thread/thread.h"
#include "raw_peer.h"

namespace farblock::test {
namespace {

using Names = std::vector<std::string>;
constexpr std::uint32_t kForWriting = protocol::Attach::kWrite;

class Keyed : public RawInitiator {
 protected:
  // Both write "v". Only Ann knows of "own", and Bob may read "base".
  Keyed() {
    settings.access = {{{"ann", ann}, {"bob", bob}, {"eve", eve}},
                       {{"v", {.writers = {"ann", "bob"}}},
                        {"own", {.writers = {"ann"}}},
                        {"base", {.readers = {"bob"}, .writers = {"ann"}}}}};
    for (const char* name : {"own", "base"}) settings.volumes.push_back({name, open_volume("ram")});
  }

  Result<Attachment> attach_with(const Key& used, const std::string& volume,
                                 const Control& request = attach_request(kForWriting)) {
    key = used;
    return attach_to(volume, request);
  }

  std::string answer_to_query(const std::string& volume) {
    const auto reply = control_link().ask({.step = Step::kQuery, .text = volume});
    return reply ? reply->text
                 : fmt::format("{}: {}", describe(reply.error().code), reply.error().message);
  }

  bool writes(Wire& queue) { return result_of(queue, request(block::Op::kWrite)) == Errc::kOk; }

  const Key ann = key_of(1);
  const Key bob = key_of(2);
  const Key eve = key_of(3);
};
ON_EACH_TRANSPORT(Keyed);

TEST_P(Keyed, only_a_right_key_gets_in) {
  serve(listen, "ram");
  EXPECT_TRUE(failed_with(attach_to("v", attach_request(0)), Errc::kAccessDenied));
  EXPECT_TRUE(failed_with(attach_with(key_of(9), "v"), Errc::kAccessDenied));
  EXPECT_TRUE(writes(open_queue(must(attach_with(ann, "v")).session)));
  EXPECT_TRUE(eventually(
      [&] { return target->status().refusals[static_cast<int>(Errc::kAccessDenied)] == 2; }));
}

TEST_P(Keyed, a_volume_that_a_key_may_not_use_seems_not_to_exist) {
  settings.access.rights["late"].writers = {"ann"};
  settings.volumes.push_back({"late", nullptr, "its cluster is down"});
  serve(listen, "ram");
  const auto all_answers = [&] {
    Names answers;
    for (const Key& used : {bob, eve}) {
      key = used;
      for (const char* volume : {"own", "late", "nothing", ""})
        answers.push_back(answer_to_query(volume));
      for (const std::string& name : list()) answers.push_back(name);
    }
    return answers;
  };
  const Names while_there = all_answers();
  EXPECT_EQ(std::count(while_there.begin(), while_there.end(), "base"), 1);
  EXPECT_TRUE(target_log.shows("volume own does not list that key"));
  for (const char* name : {"own", "late"}) ASSERT_OK(target->remove_volume(name, 30s));
  EXPECT_EQ(all_answers(), while_there);
}

TEST_P(Keyed, the_only_volume_is_the_only_one_that_the_key_may_use) {
  settings.access.rights["base"].readers = {"eve"};
  serve(listen, "ram");
  key = eve;
  EXPECT_EQ(answer_to_query(""), "base");
  key = bob;
  EXPECT_EQ(answer_to_query(""), "v");
}

TEST_P(Keyed, a_readers_key_changes_nothing) {
  serve(listen, "ram");
  EXPECT_TRUE(failed_with(attach_with(bob, "base"), Errc::kAccessDenied, "may only read"));
  EXPECT_TRUE(
      failed_with(attach_with(bob, "base", attach_request(kForWriting | protocol::Attach::kForce)),
                  Errc::kAccessDenied));
  const Attachment reader = must(attach_with(bob, "base", attach_request(0)));
  EXPECT_TRUE(failed_with(resize(reader.control, 2 * kVolumeBytes), Errc::kAccessDenied));
  Wire& queue = open_queue(reader.session);
  std::memset(memory.data(), 1, kBlock);
  EXPECT_EQ(result_of(queue, request(block::Op::kWrite)), Errc::kReadOnly);
  for (const block::Op kind : {block::Op::kDiscard, block::Op::kWriteZeroes}) {
    EXPECT_EQ(result_of(queue, {{kind, 0, 0, 9, 0, kBlock}, {}}), Errc::kReadOnly);
  }
  EXPECT_EQ(result_of(queue, request(block::Op::kRead)), Errc::kOk);
  EXPECT_EQ(memory.data()[0], std::byte{0});
  const Control described = must(control_link().ask({.step = Step::kQuery, .text = "base"}));
  EXPECT_NE(described.body_as<protocol::VolumeDescriptor>()->flags &
                protocol::VolumeDescriptor::kReadOnly,
            0U);
}

TEST_P(Keyed, a_session_admits_no_queue_by_a_guess_or_with_another_key) {
  serve(listen, "ram");
  const std::uint64_t session = must(attach_with(ann, "v")).session;
  const auto guessed = greet(bytes_of(hello(Role::kQueue, session + 1, 1)));
  ASSERT_TRUE(failed_with(guessed, Errc::kDisconnected, "never began"));
  key = bob;
  EXPECT_TRUE(failed_with(greet(bytes_of(hello(Role::kQueue, session, 1))), Errc::kDisconnected,
                          guessed.error().message));
  key = ann;
  EXPECT_TRUE(writes(open_queue(session)));
}

TEST_P(Keyed, another_key_under_the_same_name_neither_fences_nor_releases_a_claim) {
  serve(listen, "file");
  const Attachment owner = must(attach_with(ann, "v"));
  Wire& queue = open_queue(owner.session);
  const Control resuming = attach_request(kForWriting, "raw", owner.generation);
  EXPECT_TRUE(failed_with(attach_with(bob, "v"), Errc::kBusy, "raw (key ann)"));
  EXPECT_TRUE(failed_with(attach_with(bob, "v", attach_request(kForWriting, "raw (key ann)")),
                          Errc::kBusy));
  EXPECT_TRUE(failed_with(attach_with(bob, "v", resuming), Errc::kFenced));
  EXPECT_TRUE(
      failed_with(attach_with(bob, "v", attach_request(kForWriting, "raw", 99)), Errc::kFenced));
  Wire& namesake = must(attach_with(bob, "v", attach_request(0))).control;
  ASSERT_OK(namesake.ask({.step = Step::kDrain}));
  ASSERT_OK(namesake.ask({.step = Step::kDetach}));
  EXPECT_TRUE(failed_with(attach_with(bob, "v"), Errc::kBusy));
  EXPECT_TRUE(writes(queue));

  queue.endpoint->abort();
  ASSERT_TRUE(queue.ends());
  stop_target();
  serve_again("file");
  EXPECT_TRUE(failed_with(attach_with(bob, "v", resuming), Errc::kFenced));
  EXPECT_OK(attach_with(ann, "v", resuming));
}

TEST_P(Keyed, a_region_key_is_good_only_on_its_owners_connection) {
  serve(listen, "ram");
  DiskOptions chosen = options();
  chosen.key = ann;
  Disk disk = must(Disk::open(address("own"), chosen));
  // As if Bob had learnt the descriptor of another client's memory.
  const fabric::Domain elsewhere = must(fabric::Domain::open(listen));
  const fabric::Region foreign = must(elsewhere.allocate(kBlock, fabric::Access::kReadWrite));
  std::memset(foreign.data(), 7, kBlock);
  Wire& queue = open_queue(must(attach_with(bob, "v")).session);
  queue.send(bytes_of(protocol::RegionBinding{.descriptor = foreign.remote().serialize()}));
  queue.send(bytes_of(request(block::Op::kRead)));
  EXPECT_TRUE(queue.ends());
  EXPECT_EQ(foreign.data()[0], std::byte{7});
  EXPECT_OK(disk.flush());
}

TEST_P(Keyed, a_change_ends_just_the_sessions_whose_key_or_right_is_gone) {
  serve(listen, "ram");
  const Attachment rotated = must(attach_with(ann, "own"));
  const Attachment demoted = must(attach_with(bob, "v"));
  Wire& demoted_queue = open_queue(demoted.session);
  Wire& kept = open_queue(must(attach_with(bob, "base", attach_request(0))).session);

  target::AccessConfig access = settings.access;
  access.keys.push_back({"ann", key_of(4)});
  access.rights["v"] = {.readers = {"bob"}, .writers = {"nobody"}};
  EXPECT_TRUE(failed_with(target->set_access(access), Errc::kInvalidArgument, "'nobody'"));
  EXPECT_TRUE(failed_with(target->set_access({}), Errc::kInvalidArgument, "last key"));
  EXPECT_TRUE(writes(demoted_queue));

  access.rights["v"].writers = {"ann"};
  ASSERT_OK(target->set_access(access));
  EXPECT_TRUE(demoted.control.ends());
  EXPECT_TRUE(demoted_queue.ends());
  key = ann;
  EXPECT_TRUE(writes(open_queue(rotated.session)));

  access.keys.erase(access.keys.begin());
  ASSERT_OK(target->set_access(access));
  EXPECT_TRUE(rotated.control.ends());
  EXPECT_TRUE(failed_with(attach_with(ann, "own"), Errc::kAccessDenied));
  EXPECT_OK(attach_with(key_of(4), "own", attach_request(kForWriting, "raw", rotated.generation)));
  EXPECT_EQ(result_of(kept, request(block::Op::kRead)), Errc::kOk);
}

TEST_P(Keyed, one_key_cannot_use_up_the_sessions_or_the_connections) {
  settings.limits = {.connections_per_key = 3, .sessions_per_key = 1};
  serve(listen, "ram");
  const std::uint64_t session = must(attach_with(ann, "own")).session;
  Wire& queue = open_queue(session);
  EXPECT_TRUE(failed_with(attach_with(ann, "base"), Errc::kNoResources, "at most 1 sessions"));
  EXPECT_TRUE(failed_with(attach_with(ann, "base"), Errc::kNoResources, "at most 3 connections"));
  EXPECT_TRUE(writes(open_queue(must(attach_with(bob, "v")).session)));
  EXPECT_TRUE(writes(queue));
}

TEST(Rights, a_volume_that_lists_nobody_is_open_unless_keys_are_told_apart) {
  const Names volumes{"listed", "bare"};
  target::AccessConfig access{{{"a", key_of(1)}, {"b", key_of(2)}}};
  EXPECT_OK(check(access, volumes));
  EXPECT_EQ(access.acl().right_of("b", "bare"), exports::Right::kWrite);
  access.rights["listed"].readers = {"a"};
  EXPECT_TRUE(failed_with(check(access, volumes), Errc::kInvalidArgument, "volume bare lists no"));
  EXPECT_EQ(access.acl().right_of("b", "bare"), exports::Right::kNone);
  access.keys[1].name = "a";
  EXPECT_OK(check(access, volumes));
  EXPECT_EQ(access.acl().right_of("a", "bare"), exports::Right::kWrite);
  EXPECT_EQ(access.acl().right_of("a", "listed"), exports::Right::kRead);
  access.keys[1].name = "b) (key a";
  EXPECT_TRUE(failed_with(check(access), Errc::kInvalidArgument, "rename"));
}

class Unkeyed : public RawInitiator {};
ON_EACH_TRANSPORT(Unkeyed);

TEST_P(Unkeyed, the_first_key_ends_the_sessions_that_have_none_and_keeps_their_claims) {
  serve(listen, "ram");
  const Attachment writer = must(attach_to("v", attach_request(kForWriting)));
  Wire& queue = open_queue(writer.session);
  ASSERT_OK(target->set_access({{{"a", key_of(1)}}}));
  EXPECT_TRUE(queue.ends());
  EXPECT_TRUE(failed_with(attach_to("v", attach_request(0)), Errc::kAccessDenied));
  key = key_of(1);
  const auto resume_as = [&](const char* name) {
    return attach_to("v", attach_request(kForWriting, name, writer.generation));
  };
  EXPECT_TRUE(failed_with(resume_as("raw2"), Errc::kFenced));
  EXPECT_OK(resume_as("raw"));
}

TEST_P(Unkeyed, past_the_limit_on_sessions_only_one_that_comes_back_gets_in) {
  settings.limits.sessions = 2;
  serve(listen, "ram");
  const auto attach_as = [&](const char* name) { return attach_to("v", attach_request(0, name)); };
  ASSERT_OK(attach_as("a"));
  Wire& second = must(attach_as("b")).control;
  EXPECT_TRUE(failed_with(attach_as("c"), Errc::kNoResources, "at most 2 sessions"));
  EXPECT_OK(attach_as("a"));
  ASSERT_OK(second.ask({.step = Step::kDrain}));
  ASSERT_OK(second.ask({.step = Step::kDetach}));
  EXPECT_OK(attach_as("c"));
}

TEST_P(Unkeyed, past_the_limit_on_connections_the_others_go_on) {
  settings.limits.connections = 3;
  serve(listen, "ram");
  const std::uint64_t session = attach();
  Wire& first = open_queue(session);
  Wire& second = open_queue(session);
  EXPECT_TRUE(failed_with(greet(bytes_of(hello(Role::kControl))), Errc::kNoResources,
                          "at most 3 connections"));
  EXPECT_EQ(result_of(first, request(block::Op::kRead)), Errc::kOk);
  second.endpoint->abort();
  ASSERT_TRUE(first.pump([&] { return target->status().connections == 2; }));
  EXPECT_EQ(result_of(open_queue(session), request(block::Op::kRead)), Errc::kOk);
}

TEST_P(Unkeyed, depth_regions_request_size_and_names_have_their_stated_limits) {
  serve(listen, "ram");
  const std::uint64_t session = attach();
  EXPECT_TRUE(failed_with(greet(bytes_of(hello(Role::kQueue, session, protocol::kMaxDepth + 1))),
                          Errc::kInvalidArgument, "1 to 1024"));
  Wire& queue = open_queue(session, protocol::kMaxDepth);
  const fabric::Region large = must(domain.allocate(8 * kMiB, fabric::Access::kReadWrite));
  constexpr std::uint32_t kLast = protocol::kMaxRegions - 1;
  queue.send(
      bytes_of(protocol::RegionBinding{.index = kLast, .descriptor = large.remote().serialize()}));
  const auto read_of = [&](std::uint32_t size_bytes) {
    return result_of(queue, {{block::Op::kRead, 0, 1, 9, 0, size_bytes}, {kLast, size_bytes, 0}});
  };
  EXPECT_EQ(read_of(protocol::kMaxRequestBytes + 512), Errc::kInvalidArgument);
  EXPECT_EQ(read_of(protocol::kMaxRequestBytes), Errc::kOk);

  const std::string longest(protocol::kMaxNameBytes, 'n');
  EXPECT_OK(attach_to("v", attach_request(0, longest)));
  EXPECT_TRUE(failed_with(attach_to("v", attach_request(0, longest + "n")), Errc::kInvalidArgument,
                          "1 to 255 bytes"));
  EXPECT_TRUE(failed_with(attach_to(longest + "n", attach_request(0)), Errc::kInvalidArgument,
                          "at most 255 bytes"));
}

TEST_P(Unkeyed, a_peers_text_reaches_the_log_and_the_status_escaped) {
  serve(listen, "ram");
  EXPECT_FALSE(attach_to("x\nforged\x1b[2J", attach_request(0)));
  EXPECT_FALSE(attach_to("v", attach_request(0, "x\nforged")));
  const Attachment attached =
      must(attach_to("v", attach_request(kForWriting, "x\x9b\xe2\x80\xae")));
  EXPECT_FALSE(attach_to("v", attach_request(kForWriting)));
  EXPECT_EQ(result_of(open_queue(attached.session), request(block::Op{99})), Errc::kUnsupported);
  ASSERT_TRUE(target_log.shows("failure 1 on its queue"));
  Names texts = target_log.lines_with("");
  const exports::VolumeStatus volume = target->status().volumes.at(0);
  texts.push_back(volume.sessions.at(0).initiator);
  texts.push_back(volume.claim.value().initiator);
  for (const std::string& text : texts) {
    EXPECT_TRUE(std::all_of(text.begin(), text.end(), [](char c) { return c >= ' ' && c <= '~'; }))
        << text;
  }
}

TEST_P(Unkeyed, a_short_or_failed_read_gives_nothing_of_what_staging_memory_held) {
  settings.cpus = {os::usable_cpus().front()};
  serve_faulty(listen);
  faulty->require_staging();
  // The block that was freed last is taken first, so each read below gets this one.
  std::memset(memory.data(), 0x55, kBlock);
  Wire& other = open_queue(must(attach_to("v", attach_request(kForWriting))).session);
  OneSegment elsewhere = request(block::Op::kWrite);
  elsewhere.request.offset_bytes = kMiB;
  ASSERT_EQ(result_of(other, elsewhere), Errc::kOk);

  Wire& queue = open_queue(must(attach_to("v", attach_request(0, "reader"))).session);
  std::memset(memory.data(), 1, kBlock);
  faulty->fail_next(Errc::kIo);
  EXPECT_EQ(result_of(queue, request(block::Op::kRead)), Errc::kIo);
  std::filesystem::resize_file(scratch.path("v.img"), 512);
  EXPECT_EQ(result_of(queue, request(block::Op::kRead)), Errc::kIo);
  EXPECT_EQ(std::count(memory.data(), memory.data() + kBlock, std::byte{1}), kBlock);
}

}  // namespace
}  // namespace farblock::test
