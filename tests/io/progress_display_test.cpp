#include "io/progress_display.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <optional>
#include <utility>

namespace turnout::testing {
namespace {

// A display with a clock that the test moves. With no columns it is a log.
struct Screen {
  explicit Screen(int columns)
      : display({[this](std::string_view text) { written += text; },
                 columns > 0 ? std::function<int()>([columns] { return columns; }) : nullptr,
                 [this] { return time; }}) {}

  std::string after(double seconds, ProgressBar& bar, std::int64_t count) {
    time += seconds;
    bar.advance(count);
    return take();
  }
  std::string take() { return std::exchange(written, ""); }

  double time = 1000;
  std::string written;
  ProgressDisplay display;
};

constexpr const char* kErased = "\r\033[K";
std::string redrawn(const std::string& line) { return kErased + line; }

TEST(ProgressDisplay, ATerminalGetsOneLineThatIsRewrittenAndThenErased) {
  Screen screen(80);
  {
    ProgressBar bar("scoring", 100);
    EXPECT_EQ(screen.after(1, bar, 40), "");
    // The 40 items of the first second may have been done before, so they are not in the rate.
    EXPECT_EQ(screen.after(2, bar, 10),
              redrawn("scoring  [######      ] 50% of 100  5/s  0:10 left"));
    EXPECT_EQ(screen.after(0.01, bar, 0), "");
    screen.display.erase();
    screen.display.erase();
    EXPECT_EQ(screen.take(), kErased);
    EXPECT_NE(screen.after(0.01, bar, 0), "");
  }
  EXPECT_EQ(screen.take(), kErased);
}

TEST(ProgressDisplay, ShortWorkLeavesNoTrace) {
  for (const int columns : {0, 80}) {
    Screen screen(columns);
    for (int task = 0; task < 20; ++task) {
      ProgressBar bar("loading", 2);
      EXPECT_EQ(screen.after(1, bar, 1), "");
    }
    EXPECT_EQ(screen.take(), "");
  }
}

TEST(ProgressDisplay, ALogGetsAPlainLineNowAndThen) {
  Screen screen(0);
  std::string log;
  {
    ProgressBar bar("downloading a\n\033b", 50 << 20, ProgressUnit::bytes);
    for (int second = 0; second < 50; ++second) log += screen.after(1, bar, 1 << 20);
    screen.display.erase();
  }
  EXPECT_EQ(log + screen.take(),
            "downloading a??b: 20% of 50.0 MiB  1.0 MiB/s  0:40 left\n"
            "downloading a??b: 80% of 50.0 MiB  1.0 MiB/s  0:10 left\n");
}

TEST(ProgressDisplay, AnInnerBarTakesOverOnlyOnceItIsLong) {
  Screen screen(80);
  ProgressBar outer("reading", 4);
  EXPECT_NE(screen.after(2, outer, 1), "");
  std::optional<ProgressBar> inner(std::in_place, "waiting", 0);
  EXPECT_TRUE(screen.after(1, *inner, 0).starts_with(redrawn("reading  [###  ")));
  EXPECT_EQ(screen.after(1, *inner, 0), redrawn("(2/4) waiting  0:02 so far"));
  inner.reset();
  EXPECT_EQ(screen.take(), kErased);
  EXPECT_TRUE(screen.after(0, outer, 1).starts_with(redrawn("reading  [######  ")));
}

TEST(ProgressDisplay, ALineNeverWrapsOrSplitsACharacter) {
  std::string name;
  for (int i = 0; i < 50; ++i) name += "é";
  for (int columns = 1; columns < 200; ++columns) {
    Screen screen(columns);
    ProgressBar bar(name, 10);
    const std::string line = screen.after(2, bar, 11).substr(std::string(kErased).size());
    EXPECT_LT(std::ssize(line), columns);
    EXPECT_EQ(std::ranges::count(line, name[0]), std::ranges::count(line, name[1]));
    EXPECT_TRUE(columns < 50 || line.ends_with("100% of 10  5.5/s  0:00 left")) << line;
  }
}

}  // namespace
}  // namespace turnout::testing
