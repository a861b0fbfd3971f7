#include <gtest/gtest.h>

#include <set>

#include "backend/cuda/gemm/instances.h"

namespace turnout::cuda {
namespace {

TEST(GpuInstances, EveryCallGetsOneThatRunsThereAndEachIsUsed) {
  std::set<int> used;
  for (const int architecture : {80, 89, 90, 100, 103, 120}) {
    for (const GemmKind kind : {GemmKind::forward, GemmKind::input_gradient,
                                GemmKind::weight_gradient, GemmKind::weight_gradient_f32}) {
      for (const Index rows : {0, 1, 600, 5000, 2147483647}) {
        const int number = choose_instance(architecture, kind, rows, 8, 2048);
        const Instance& instance = kInstances.at(number);
        const bool has_its_own = architecture == 90 || architecture == 100;
        EXPECT_EQ(instance.architecture, has_its_own ? architecture : kPortable);
        EXPECT_EQ(instance.kind, kind);
        used.insert(number);
      }
    }
  }
  EXPECT_EQ(used.size(), kInstances.size());
}

TEST(GpuInstances, NarrowOutputsGetOneNarrowTileWhateverTheRows) {
  for (const int architecture : {80, 90, 100}) {
    for (const GemmKind kind : {GemmKind::forward, GemmKind::input_gradient}) {
      const auto columns_covered = [&](Index n) {
        const Instance& instance =
            kInstances.at(choose_instance(architecture, kind, 1 << 20, 8, n));
        return instance.tile_n * instance.cluster_n;
      };
      EXPECT_EQ(columns_covered(16), 128);
      EXPECT_EQ(columns_covered(128), 128);
      EXPECT_EQ(columns_covered(136) > 128, architecture != kPortable);
    }
  }
}

}  // namespace
}  // namespace turnout::cuda
