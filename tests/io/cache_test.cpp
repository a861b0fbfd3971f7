#include "io/cache.h"

#include <cstdlib>
#include <limits>
#include <map>

#include "support/scratch.h"

namespace turnout::testing {
namespace {

namespace fs = std::filesystem;

class Cache : public ScratchTest {
 protected:
  Cache() { setenv("TURNOUT_CACHE", cache.c_str(), 1); }
  ~Cache() override {
    unsetenv("TURNOUT_CACHE");
    unsetenv("TURNOUT_CACHE_LIMIT");
  }

  static Path get(char digit, FunctionRef<void(const Path&)> make) {
    return TokenCache().get(std::string(16, digit), std::numeric_limits<double>::infinity(), make);
  }
  static Path get_text(char digit, const std::string& text) {
    return get(digit, [&](const Path& target) { write_file(target, text); });
  }
  static void make_older(const Path& path, int days) {
    fs::last_write_time(path, fs::file_time_type::clock::now() - std::chrono::days(days));
  }

  const Path cache = folder / "cache";
};

TEST_F(Cache, AnEntryIsMadeOnceUnlessItIsDamaged) {
  const Path file = get_text('a', "first");
  EXPECT_EQ(read(get_text('a', "second")), "first");
  write_file(file, "firsT");
  EXPECT_EQ(read(get_text('a', "third")), "third");
}

TEST_F(Cache, WithoutSharedLocksTheFirstEntryToBeFinishedStays) {
  const Path kept = get('a', [&](const Path& target) {
    // With the lock's file gone, the other writer takes a lock of its own.
    const Path mine = target.parent_path(), hidden = folder / "hidden";
    fs::remove(cache / "aaaaaaaaaaaaaaaa.lock");
    fs::rename(mine, hidden);
    get_text('a', "other");
    fs::rename(hidden, mine);
    write_file(target, "mine");
  });
  EXPECT_EQ(read(kept), "other");
  EXPECT_EQ(std::distance(fs::directory_iterator(cache), {}), 1);
}

TEST_F(Cache, OldEntriesAndThosePastTheLimitGoButNothingInUseOrOfTheUsers) {
  setenv("TURNOUT_CACHE_LIMIT", "250", 1);
  std::map<int, Path> by_age;
  for (const int days : {0, 1, 2, 3}) by_age[days] = get_text('0' + days, std::string(100, 'x'));
  for (const auto& [days, file] : by_age) make_older(file.parent_path(), 2 * days);
  const Path theirs = write("cache/notes.tokens", "mine");
  make_older(theirs, 400);
  get_text('a', std::string(300, 'x'));
  for (const auto& [days, file] : by_age) EXPECT_EQ(fs::exists(file), days < 2) << days;

  get_text('b', "");
  EXPECT_TRUE(fs::exists(by_age[0]) && !fs::exists(by_age[1]));
  make_older(by_age[0].parent_path(), 31);
  setenv("TURNOUT_CACHE_LIMIT", "1GB", 1);
  get_text('c', "");
  EXPECT_TRUE(!fs::exists(by_age[0]) && fs::exists(theirs));
}

TEST_F(Cache, ALargeFileIsHashedOnceUntilItChanges) {
  const Path file = write("large", "");
  fs::resize_file(file, Index{64} << 20);
  int computed = 0;
  const auto hash = [&] {
    return remembered_hash(file, "kind", [&] { return std::string(16, '0' + ++computed); });
  };
  // A file that has only just changed is not remembered.
  std::this_thread::sleep_for(std::chrono::seconds(2));
  const std::string first = hash();
  EXPECT_EQ(hash(), first);
  const auto modified_at = fs::last_write_time(file);
  fs::resize_file(file, 0);
  fs::resize_file(file, Index{64} << 20);
  fs::last_write_time(file, modified_at);
  EXPECT_NE(hash(), first);
}

TEST_F(Cache, APassingReadErrorIsTriedAgainAndAMissingFileIsNot) {
  int tries = 0;
  retrying_reads([&] {
    if (++tries < 3) throw ReadFailure("stale");
  });
  EXPECT_EQ(tries, 3);
  const auto open_absent = [&] { ++tries, read(folder / "absent"); };
  EXPECT_THROW(retrying_reads(open_absent), InputError);
  EXPECT_EQ(tries, 4);
}

}  // namespace
}  // namespace turnout::testing
