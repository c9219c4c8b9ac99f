// The flush ledger, and the bounds and stored forms of what is remembered of stateless clients.
#include "export/alias_file.h"
#include "export/flush_ledger.h"
#include "export/flush_records.h"
#include "export/history.h"
#include "export/state_file.h"
#include "os/error.h"
#include "support/testing.h"

namespace farblock::exports {
namespace {

TEST(FlushLedger, a_loss_fails_every_flush_that_began_before_it_was_reported) {
  FlushLedger ledger(0, 0);
  ASSERT_TRUE(ledger.note_write(0));
  const std::uint64_t first = ledger.begin_flush();
  const std::uint64_t second = ledger.begin_flush();
  const std::uint64_t loss = ledger.end_flush(first, Errc::kIo, 1, 1);
  EXPECT_NE(loss, 0U);
  EXPECT_EQ(ledger.end_flush(second, Errc::kOk, 1, 1), loss);
  EXPECT_EQ(ledger.end_flush(ledger.begin_flush(), Errc::kOk, 1, 1), 0U);
  EXPECT_EQ(ledger.flags(1), block::WriterNote::kLost);
  ledger.confirm(loss);
  EXPECT_EQ(ledger.flags(1), 0U);
  EXPECT_EQ(ledger.end_flush(ledger.begin_flush(), Errc::kOk, 1, 2), 0U);
}

TEST(FlushLedger, a_client_that_had_flushed_loses_nothing_but_a_write_under_way_fails) {
  FlushLedger ledger(0, 0);
  ASSERT_TRUE(ledger.note_write(0));
  ASSERT_EQ(ledger.end_flush(ledger.begin_flush(), Errc::kOk, 0, 1), 0U);
  EXPECT_EQ(ledger.flags(1), 0U);
  EXPECT_FALSE(ledger.note_write(0));
  EXPECT_TRUE(ledger.note_write(1));
}

TEST(FlushRecords, a_full_table_forgets_only_the_client_that_has_been_away_longest) {
  FlushRecords records("", {});
  for (std::size_t i = 0; i < FlushRecords::kMaxClients; ++i) {
    ASSERT_TRUE(records.open(std::to_string(i), {})->note_write(0));
  }
  EXPECT_FALSE(records.has_room_for("new"));
  EXPECT_TRUE(records.has_room_for("9"));
  records.close("9", false);
  records.close("5", false);
  ASSERT_TRUE(records.has_room_for("new"));
  records.open("new", {});
  EXPECT_FALSE(records.find("9"));
  EXPECT_TRUE(records.find("5"));
}

TEST(History, one_with_no_stateless_client_is_stored_as_before) {
  History history{.stamp = 1, .whereabouts = "here"};
  const std::string before = history.note();
  EXPECT_EQ(before.size(), 84U);
  EXPECT_FALSE(History::parse(before).stateless);
  history.stateless = true;
  EXPECT_TRUE(history.note().starts_with(before));
  EXPECT_TRUE(History::parse(history.note()).stateless);
}

TEST(History, the_longest_one_fits_the_block_of_a_state_file) {
  History history{.whereabouts = std::string(300, 'w'), .stateless = true};
  FlushRecords records("", {});
  for (std::size_t i = 0; i < FlushRecords::kMaxClients; ++i) {
    history.superseded.add(std::to_string(i), i + 1);
    ASSERT_TRUE(records.open(std::to_string(i), {})->note_write(0));
  }
  history.flushes = records.stored({});
  const VolumeState state{1, 0, true, std::string(2 * 255 + 7, 'h'), history.note()};
  const test::Scratch folder;
  StateFile file(folder.path("state"));
  ASSERT_OK(file.save(state));
  const VolumeState loaded = test::must(file.load());
  EXPECT_EQ(loaded, state);
  EXPECT_EQ(History::parse(loaded.note).note(), state.note);
}

TEST(AliasFile, a_path_that_it_has_had_to_forget_counts_as_having_used_another_volume) {
  const test::Scratch folder("/dev/shm");  // Each new path costs a sync.
  const auto check = [&](std::size_t path) {
    return test::must(check_alias(folder.path(), {"alias", "host", std::to_string(path)}, 7));
  };
  for (std::size_t path = 0; path <= kMaxAliasPaths; ++path) ASSERT_FALSE(check(path));
  EXPECT_TRUE(check(0));
  EXPECT_FALSE(check(kMaxAliasPaths));
}

}  // namespace
}  // namespace farblock::exports
