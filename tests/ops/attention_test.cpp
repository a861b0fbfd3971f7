#include "ops/attention.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "core/error.h"
#include "emulator/emulator.h"
#include "support/kernel_test.h"

namespace turnout::testing {
namespace {

struct AttentionReference {
  Array q, k, v, d_out;
  double scale;
  Index window;
  Array out{d_out.shape()}, dq{q.shape()}, dk{k.shape()}, dv{v.shape()};
  Array log_sum_exp{Shape{q.size(1), q.size(0)}};

  void attend(Index first_key, Index query, Index head) {
    const Index n = q.size(2), shared = head / (q.size(1) / k.size(1));
    if (window > 0) first_key = std::max(first_key, query + 1 - window);
    std::vector<double> weights(query + 1), slopes(query + 1);
    double total = 0, mean_slope = 0;
    for (Index key = first_key; key <= query; ++key) {
      double score = 0;
      for (Index i = 0; i < n; ++i) score += scale * q(query, head, i) * k(key, shared, i);
      for (Index i = 0; i < v.size(2); ++i)
        slopes[key] += d_out(query, head, i) * v(key, shared, i);
      weights[key] = std::exp(score);
      total += weights[key];
      mean_slope += weights[key] * slopes[key];
    }
    log_sum_exp(head, query) = std::log(total);
    for (Index key = first_key; key <= query; ++key) {
      const double p = weights[key] / total;
      const double d_score = scale * p * (slopes[key] - mean_slope / total);
      for (Index i = 0; i < v.size(2); ++i) {
        out(query, head, i) += p * v(key, shared, i);
        dv(key, shared, i) += p * d_out(query, head, i);
      }
      for (Index i = 0; i < n; ++i) {
        dq(query, head, i) += d_score * k(key, shared, i);
        dk(key, shared, i) += d_score * q(query, head, i);
      }
    }
  }
};

class CausalAttention : public KernelTest {
 protected:
  Index window = 0, wider_values = 0;
  std::string kernels;  // The names of those that the GPU ran.

  Attention make(const std::vector<Index>& lengths, Index heads, Index kv_heads, Index head_dim) {
    const Index value_dim = head_dim + wider_values;
    const Index tokens = std::accumulate(lengths.begin(), lengths.end(), Index{0});
    return {.queries = random({tokens, heads, head_dim}),
            .keys = random({tokens, kv_heads, head_dim}),
            .values = random({tokens, kv_heads, value_dim}),
            .documents = {offsets_of(lengths), std::ranges::max(lengths)},
            .out = empty({tokens, heads, value_dim}),
            .log_sum_exp = empty({heads, tokens}, DType::f32),
            .scale = 1 / std::sqrt(static_cast<float>(head_dim)),
            .window = window};
  }

  void check(const std::vector<Index>& lengths, Index heads, Index kv_heads, Index head_dim) {
    SCOPED_TRACE(::testing::PrintToString(lengths) +
                 Shape({heads, kv_heads, head_dim}).to_string());
    const Attention a = make(lengths, heads, kv_heads, head_dim);
    const Tensor d_out = random(a.out.shape());
    const AttentionHeads d = gradients_for(a);
    run_on_any_threads({a.out, a.log_sum_exp, d.queries, d.keys, d.values}, [&](Context& own) {
      take_kernels();
      attention_forward(own, a);
      attention_backward(own, a, d_out, d);
      take_kernels();
    });
    compare(lengths, a, d_out, d);
  }

  AttentionHeads gradients_for(const Attention& a) {
    return {empty(a.queries.shape()), empty(a.keys.shape()), empty(a.values.shape())};
  }

  void take_kernels() {
    kernels.clear();
    if (!is_on_gpu()) return;
    for (const std::string& name : emulator::take_statistics().kernels) kernels += name + '\n';
  }

  void compare(const std::vector<Index>& lengths, const Attention& a, const Tensor& d_out,
               const AttentionHeads& d) {
    const Index heads = a.queries.size(1);
    AttentionReference want{a.queries, a.keys, a.values, d_out, a.scale, window};
    Index first = 0;
    for (const Index length : lengths) {
      for (Index i = 0; i < length * heads; ++i) want.attend(first, first + i / heads, i % heads);
      first += length;
    }
    EXPECT_TRUE(close(a.out, want.out, tolerance(2)));
    EXPECT_TRUE(close(a.log_sum_exp, want.log_sum_exp, tolerance(0)));
    EXPECT_TRUE(close(d.queries, want.dq, tolerance(4)));
    EXPECT_TRUE(close(d.keys, want.dk, tolerance(4)));
    EXPECT_TRUE(close(d.values, want.dv, tolerance(2)));
  }
};

TEST_P(CausalAttention, RandomDocumentsMatchTheReference) {
  for (int trial = 0; trial < 6; ++trial) {
    const Index kv_heads = between(1, 2);
    check({between(5, 60), between(0, 1), between(1, 30)}, kv_heads * between(1, 3), kv_heads,
          between(3, 40));
  }
}

TEST_P(CausalAttention, LongDocumentsCrossEveryBlock) {
  check({571}, 1, 1, 6);
  check({3, 150}, 1, 1, 130);
}

TEST_P(CausalAttention, LengthsAndWindowsAtTheEdgesOfTiles) {
  for (const Index size : {0, 2, 64, 65}) {
    window = size;
    check({63, 64, 65, 193}, 1, 1, 3);
  }
}

TEST_P(CausalAttention, WindowsAndValuesOfAnotherWidthMatchTheReference) {
  for (const Index size : {Index{2}, between(3, 30)}) {
    window = size;
    wider_values = between(-8, 20);
    check({between(31, 60), 2}, 2, 1, between(10, 20));
  }
  window = 140;
  wider_values = -120;
  check({290}, 1, 1, 130);
  wider_values = 0;
  for (const Index size : {7, 200}) {
    window = size;
    check({571}, 1, 1, 6);
  }
}

TEST_P(CausalAttention, CachedKeysGiveTheSameLastRows) {
  window = 270;
  const Attention whole = make({300}, 2, 1, 70);
  attention_forward(context, whole);
  for (const Index fresh : {1, 61}) {
    Attention tail = whole;
    tail.queries = whole.queries.slice(0, 300 - fresh, fresh);
    tail.documents = {offsets_of({fresh}), fresh};
    tail.out = empty(tail.queries.shape());
    tail.log_sum_exp = empty({2, fresh}, DType::f32);
    attention_forward(context, tail);
    EXPECT_TRUE(close(tail.out, whole.out.slice(0, 300 - fresh, fresh), tolerance(2)));
  }
}

// The longest has more blocks of keys than the CPU makes splits.
TEST_P(CausalAttention, DecodingATokenMatchesTheReference) {
  for (const auto [keys, heads, head_dim, its_window] :
       {std::array<Index, 4>{1, 2, 5, 0}, {300, 6, 70, 270}, {4400, 2, 3, 0}}) {
    window = its_window;
    Attention a = make({keys}, heads, 2, head_dim);
    AttentionReference want{a.queries, a.keys, a.values, a.queries, a.scale, window};
    for (Index head = 0; head < heads; ++head) want.attend(0, keys - 1, head);
    a.queries = a.queries.slice(0, keys - 1, 1);
    a.documents = {offsets_of({1}), 1};
    a.out = empty(a.queries.shape());
    a.log_sum_exp = empty({heads, 1}, DType::f32);
    run_on_any_threads({a.out, a.log_sum_exp}, [&](Context& own) {
      own.set_decoding(true);
      attention_forward(own, a);
    });
    Array out(a.out.shape()), log_sum_exp(a.log_sum_exp.shape());
    for (Index i = 0; i < heads * head_dim; ++i)
      out(i) = want.out((keys - 1) * heads * head_dim + i);
    for (Index head = 0; head < heads; ++head) log_sum_exp(head) = want.log_sum_exp(head, keys - 1);
    EXPECT_TRUE(close(a.out, out, tolerance(2)));
    EXPECT_TRUE(close(a.log_sum_exp, log_sum_exp, tolerance(0)));
  }
}

TEST_P(CausalAttention, HugeScoresPickOneValue) {
  Attention a = make({40}, 1, 1, 64);
  a.queries = a.keys = random(a.queries.shape(), 30);
  attention_forward(context, a);
  EXPECT_TRUE(close(a.out, a.values, tolerance(0) + 1e-3));
}

TURNOUT_ON_EVERY_KERNEL(CausalAttention);

// Heads of whole packs, which the tensor cores take in the fast case.
class GpuAttention : public CausalAttention {
 protected:
  struct Widths {
    Index head, value;
  };

  static constexpr Widths kInstances[] = {{64, 64}, {128, 128}, {192, 128}, {256, 256}};

  static bool is_fast() { return GetParam().fast.attention; }
  bool ran(std::string_view kernel) const { return kernels.find(kernel) != std::string::npos; }

  void expect_instance(Widths instance, bool has_backward = true) const {
    const auto ran_mma = [&](std::string_view pass) {
      return ran(fmt::format("Mma{}<turnout::cuda::flash::MmaShape<{}, {}>", pass, instance.head,
                             instance.value));
    };
    EXPECT_EQ(ran("Plain"), !is_fast()) << kernels;
    EXPECT_EQ(ran_mma("Forward"), is_fast()) << kernels;
    EXPECT_EQ(ran_mma("QueryGradient"), is_fast() && has_backward) << kernels;
    EXPECT_EQ(ran_mma("KeyValueGradient"), is_fast() && has_backward) << kernels;
  }

  // Each head has NaN on both sides.
  Tensor among_nan(const Tensor& heads, Index margin, DType type) {
    const Tensor wide = empty(heads.shape().with(2, heads.size(2) + 2 * margin), type);
    const Tensor part = wide.slice(2, margin, heads.size(2));
    if (type == heads.dtype()) copy_by_heads(heads, part);
    surroundings_.emplace_back(wide.slice(2, 0, margin));
    surroundings_.emplace_back(wide.slice(2, margin + heads.size(2), margin));
    return part;
  }

  void check_slices(Widths widths, Index margin, DType results) {
    wider_values = widths.value - widths.head;
    Attention a = make({35, 2}, 2, 2, widths.head);
    for (Tensor* input : {&a.queries, &a.keys, &a.values})
      *input = among_nan(*input, margin, dtype());
    const Tensor d_out = among_nan(random(a.out.shape()), margin, dtype());
    AttentionHeads d = gradients_for(a);
    for (Tensor* result : {&a.out, &d.queries, &d.keys, &d.values}) {
      *result = among_nan(*result, margin, results);
    }
    run(a, d_out, d);
    compare({35, 2}, a, d_out, d);
    for (const Tensor& outside : surroundings_) EXPECT_EQ(nans_in(outside), outside.elements());
  }

  void run(const Attention& a, const Tensor& d_out, const AttentionHeads& d) {
    take_kernels();
    attention_forward(context, a);
    attention_backward(context, a, d_out, d);
    take_kernels();
  }

  static void spoil(const Tensor& rows) { std::memset(rows.data(), 0xff, rows.bytes()); }

  static Index nans_in(const Array& array) {
    return std::ranges::count_if(array.values(), [](double value) { return std::isnan(value); });
  }

 private:
  static void copy_by_heads(const Tensor& from, const Tensor& to) {
    for (Index token = 0; token < from.size(0); ++token) {
      for (Index head = 0; head < from.size(1); ++head) {
        std::memcpy(to[token][head].data(), from[token][head].data(), from[token][head].bytes());
      }
    }
  }

  std::vector<Tensor> surroundings_;
};

TEST_P(GpuAttention, EachInstanceCrossesItsTilesWithAndWithoutAWindow) {
  // The fallback kernels take any width, so one is enough for them.
  for (const Widths instance : std::span(kInstances).first(is_fast() ? std::size(kInstances) : 1)) {
    wider_values = instance.value - instance.head;
    for (const Index size : {0, 97}) {
      window = size;
      check({3, size == 0 ? 129 : 200}, 1, 1, instance.head);
      expect_instance(instance);
    }
  }
}

TEST_P(GpuAttention, WindowsEndOnEitherSideOfAWarpsTile) {
  for (const Index size : {2, 31, 32, 33, 34, 63, 64, 95, 96}) {
    window = size;
    check({size + 66}, 1, 1, 8);
    expect_instance(kInstances[0]);
  }
}

TEST_P(GpuAttention, NarrowerSlicesArePaddedAndTheirNeighboursLeftAlone) {
  const Widths narrower[] = {{24, 16}, {40, 72}, {136, 120}, {120, 136}};
  for (int i = 0; i < 4; ++i) {
    for (const DType results : {DType::f32, dtype()}) {
      check_slices(narrower[i], 8, results);
      expect_instance(kInstances[i]);
    }
  }
}

TEST_P(GpuAttention, MisalignedAndWiderHeadsTakeThePlainKernels) {
  for (const auto& [widths, margin] :
       {std::pair(Widths{16, 16}, 3), std::pair(Widths{576, 512}, 8)}) {
    check_slices(widths, margin, dtype());
    EXPECT_TRUE(ran("PlainForward") && !ran("Mma")) << kernels;
  }
}

TEST_P(GpuAttention, GroupsOfHeadsAreSplitAmongBlocksWhenTheyAreLong) {
  check({40, 33}, 6, 2, 16);
  EXPECT_FALSE(ran("AddShares"));
  window = 5;
  wider_values = 8;
  check({130, 127}, 8, 2, 16);
  EXPECT_EQ(ran("AddShares"), is_fast());
  expect_instance(kInstances[0]);
}

TEST_P(GpuAttention, MoreDocumentsThanThreadsAndMoreLevelsThanBuckets) {
  std::vector<Index> lengths(140);
  for (Index& length : lengths) length = between(0, 2);
  lengths[77] = is_fast() ? 300 : 4200;
  window = 3;
  check(lengths, 1, 1, 8);
}

// In every step, the scores rise by more than the headroom of the softmax's shift.
TEST_P(GpuAttention, ScoresThatKeepRisingAreRescaled) {
  Attention a = make({200}, 1, 1, 16);
  for (Index token = 0; token < 200; ++token) {
    const auto set_first = [&](const Tensor& heads, float value) {
      if (dtype() == DType::f32) *heads.row<float>(token) = value;
      if (dtype() == DType::bf16) *heads.row<Bf16>(token) = Bf16::round(value);
    };
    set_first(a.queries, static_cast<float>(token % 4));
    set_first(a.keys, static_cast<float>(token) / 4);
  }
  attention_forward(context, a);
  AttentionReference want{a.queries, a.keys, a.values, a.values, a.scale, window};
  for (Index query = 0; query < 200; ++query) want.attend(0, query, 0);
  EXPECT_TRUE(close(a.out, want.out, tolerance(2)));
  EXPECT_TRUE(close(a.log_sum_exp, want.log_sum_exp, tolerance(0)));
}

TEST_P(GpuAttention, CachedKeysBeforeTheWindowAndAfterTheEndAreNotRead) {
  window = 70;
  for (const Widths instance : kInstances) {
    for (const Index fresh : {1, 35}) {
      wider_values = instance.value - instance.head;
      Attention a = make({151}, 2, 1, instance.head);
      AttentionReference want{a.queries, a.keys, a.values, a.out, a.scale, window};
      const Index cached = 150 - fresh;
      for (Index i = 2 * cached; i < 300; ++i) want.attend(0, i / 2, i % 2);
      for (Tensor* store : {&a.keys, &a.values}) {
        spoil(store->slice(0, 0, cached + 1 - window));
        spoil(store->slice(0, 150, 1));
        *store = store->slice(0, 0, 150);
      }
      const Tensor out = a.out;
      std::memset(out.data(), 0, out.bytes());
      a.queries = a.queries.slice(0, cached, fresh);
      a.out = out.slice(0, cached, fresh);
      a.documents = {offsets_of({fresh}), fresh};
      a.log_sum_exp = empty({2, fresh}, DType::f32);
      take_kernels();
      attention_forward(context, a);
      take_kernels();
      EXPECT_TRUE(close(out, want.out, tolerance(2)));
      expect_instance(instance, false);
    }
  }
}

TEST_P(GpuAttention, NanStaysInItsDocument) {
  for (int which = 0; which < 4; ++which) {
    const Attention a = make({21, 5, 19}, 2, 1, 16);
    const Tensor d_out = random(a.out.shape());
    const AttentionHeads d = gradients_for(a);
    spoil(std::array{a.queries, a.keys, a.values, d_out}[which].slice(0, 21, 5));
    run(a, d_out, d);
    for (const Tensor& result : {a.out, d.queries, d.keys, d.values}) {
      const bool is_spared = (which == 3 && result.data() == a.out.data()) ||
                             (which == 2 && result.data() == d.values.data());
      const Tensor inside = result.slice(0, 21, 5);
      EXPECT_EQ(nans_in(inside), is_spared ? 0 : inside.elements()) << which;
      EXPECT_EQ(nans_in(result), nans_in(inside)) << which;
    }
  }
}

TEST_P(GpuAttention, AHiddenKeyMayBeNan) {
  window = 4;
  const Attention a = make({40}, 1, 1, 16);
  spoil(a.keys[20]);
  attention_forward(context, a);
  EXPECT_EQ(nans_in(a.out.slice(0, 20, window)), window * 16);
  EXPECT_EQ(nans_in(a.out), window * 16);
}

TEST_P(GpuAttention, BadOffsetsAreReportedAndNotFollowed) {
  for (const std::vector<Index>& offsets : std::vector<std::vector<Index>>{
           {0, 30, 20, 40}, {0, Index{1} << 40, 40}, {0, -5, 40}, {1, 40}, {0, 39}, {0, 41}}) {
    Attention a = make({40}, 1, 1, 16);
    a.documents.offsets = integers(offsets);
    run(a, a.values, gradients_for(a));
    EXPECT_TRUE(refuses([&] { context.backend().synchronize(); }, "offsets"));
    EXPECT_EQ(nans_in(a.out), a.out.elements());
  }
}

TEST_P(GpuAttention, NoTokensAreNoWork) { check({0, 0}, 2, 1, 16); }

TEST_P(GpuAttention, WorkspaceIgnoresDocumentsAndShrinksWithTokens) {
  const auto peak = [&](Index tokens, Index documents) {
    Context dry = context.in_mode(Mode::dry_run);
    Arena shapes = dry.new_arena();
    const Tensor wide = shapes.allocate("test", dtype(), {tokens, 32, 128});
    const Tensor narrow = shapes.allocate("test", dtype(), {tokens, 4, 128});
    const Attention a{.queries = wide,
                      .keys = narrow,
                      .values = narrow,
                      .documents = {shapes.allocate("test", DType::i64, {documents + 1}), tokens},
                      .out = wide,
                      .log_sum_exp = shapes.allocate("test", DType::f32, {32, tokens}),
                      .scale = 1};
    attention_forward(dry, a);
    attention_backward(dry, a, wide, {wide, narrow, narrow});
    return dry.workspace().peak_bytes();
  };
  for (Index tokens = 100; tokens < 100'000; tokens += tokens / 2) {
    EXPECT_EQ(peak(tokens, tokens), peak(tokens, 1));
    EXPECT_LE(peak(tokens, 1), peak(tokens + tokens / 2, 1));
  }
}

// The fallback kernels are the same for both types, and heads of 576 run them in bf16.
std::vector<KernelCase> gpu_attention_cases() {
  std::vector<KernelCase> cases = kernel_cases();
  std::erase_if(cases, [](const KernelCase& each) {
    return each.name != "gpu_f32" && each.name != "gpu_bf16_fast";
  });
  return cases;
}

INSTANTIATE_TEST_SUITE_P(On, GpuAttention, ::testing::ValuesIn(gpu_attention_cases()),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace turnout::testing
