#include "io/text.h"

#include <gtest/gtest.h>

namespace turnout::testing {
namespace {

TEST(Text, FiguresHaveNoExponent) {
  for (const auto& [value, text] : {std::pair(1570.4, "1570"),
                                    {0.000012345, "0.0000123"},
                                    {2.5, "2.5"},
                                    {0.99999, "1"},
                                    {100.0, "100"},
                                    {-12.345, "-12.3"},
                                    {0.0, "0"},
                                    {3e9, "3000000000"}}) {
    EXPECT_EQ(format_figure(value), text);
  }
}

}  // namespace

}  // namespace turnout::testing
