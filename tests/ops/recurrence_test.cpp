#include "ops/recurrence.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/elementwise.h"
#include "support/kernel_test.h"

namespace turnout::testing {
namespace {

// The recurrence a token at a time, with no chunks.
struct StepwiseRecurrence {
  explicit StepwiseRecurrence(const Recurrence& of)
      : given(of),
        q(of.inputs.queries),
        k(of.inputs.keys),
        v(of.inputs.values),
        steps(of.inputs.step_logits),
        strengths(of.inputs.strength_logits ? Array(of.inputs.strength_logits)
                                            : Array(steps.shape())),
        a_log(of.a_log),
        bias(of.step_bias),
        skip(of.skip ? Array(of.skip) : Array(a_log.shape())) {}

  Array out() {
    Array result(v.shape());
    const Index* offsets = given.offsets.data<Index>();
    for (Index document = 0; document + 1 < given.offsets.size(0); ++document) {
      for (Index head = 0; head < v.size(1); ++head) {
        std::vector<double> state(k.size(2) * v.size(2));
        for (Index t = offsets[document]; t < offsets[document + 1]; ++t)
          step(t, head, state.data(), result);
      }
    }
    return result;
  }

  // `state` is [value_dim, key_dim].
  void step(Index t, Index head, double* state, Array& result) {
    const bool has_delta_rule = static_cast<bool>(given.inputs.strength_logits);
    const Index key_head = head / (v.size(1) / k.size(1)), width = k.size(2);
    const double *key = &k(t, key_head, 0), *query = &q(t, key_head, 0);
    const double dt = std::clamp<double>(std::log1p(std::exp(steps(t, head) + bias(head))),
                                         given.min_step, given.max_step);
    const double decay = std::exp(-std::exp(a_log(head)) * dt);
    const double strength = has_delta_rule ? 1 / (1 + std::exp(-strengths(t, head))) : dt;
    for (Index j = 0; j < v.size(2); ++j, state += width) {
      double recalled = 0, read = 0;
      for (Index i = 0; i < width; ++i) recalled += (state[i] *= decay) * key[i];
      const double written = strength * (v(t, head, j) - (has_delta_rule ? recalled : 0));
      for (Index i = 0; i < width; ++i) read += (state[i] += key[i] * written) * query[i];
      result(t, head, j) = read + skip(head) * v(t, head, j);
    }
  }

  Recurrence given;
  Array q, k, v, steps, strengths, a_log, bias, skip;
};

class Recurrences : public KernelTest {
 protected:
  struct Case {
    std::vector<Index> lengths;
    Index key_heads, group, key_dim, value_dim;
    bool has_delta_rule;
    float a_log = -3;
  };

  Recurrence make(const Case& c) {
    const Index tokens = std::accumulate(c.lengths.begin(), c.lengths.end(), Index{0}),
                heads = c.key_heads * c.group;
    const Tensor keys = random({tokens, 2 * c.key_heads, c.key_dim},
                               0.8F / std::sqrt(static_cast<float>(c.key_dim)));
    const Tensor a_log = empty({heads}, DType::f32);
    for (Index head = 0; head < heads; ++head)
      a_log.data<float>()[head] = c.a_log - static_cast<float>(head);
    return {.inputs = {keys.slice(1, 0, c.key_heads), keys.slice(1, c.key_heads, c.key_heads),
                       random({tokens, heads, c.value_dim}), random({tokens, heads}, DType::f32),
                       c.has_delta_rule ? random({tokens, heads}, DType::f32) : Tensor()},
            .a_log = a_log,
            .step_bias = random({heads}, DType::f32, 0.3F),
            .skip = c.has_delta_rule ? Tensor() : random({heads}, DType::f32),
            .offsets = offsets_of(c.lengths),
            .min_step = c.has_delta_rule ? 0 : 0.2F,
            .max_step = c.has_delta_rule ? INFINITY : 1.5F};
  }

  static Array column_sums(Array terms) {
    Array sums(Shape{terms.size(1)});
    for (Index i = 0; i < terms.shape().elements(); ++i) sums(i % terms.size(1)) += terms(i);
    return sums;
  }

  void check(const Case& c) {
    const Recurrence recurrence = make(c);
    const RecurrenceInputs& inputs = recurrence.inputs;
    const auto like = [&](const Tensor& tensor) { return empty(tensor.shape(), tensor.dtype()); };
    const Tensor out = like(inputs.values), d_out = random(out.shape());
    const RecurrenceGradients d{{like(inputs.queries), like(inputs.keys), like(inputs.values),
                                 like(inputs.step_logits), like(inputs.step_logits)},
                                like(inputs.step_logits),
                                like(inputs.step_logits)};
    run_on_any_threads({out, d.inputs.queries, d.inputs.keys, d.inputs.values, d.inputs.step_logits,
                        d.a_log_terms},
                       [&](Context& own) {
                         recurrence_forward(own, recurrence, out);
                         recurrence_backward(own, recurrence, d_out, d);
                       });

    StepwiseRecurrence want(recurrence);
    EXPECT_TRUE(close(out, want.out(), tolerance(1)));
    const auto loss = [&] { return inner_product(want.out(), d_out); };
    const double allowed = tolerance(2), in_f32 = 2e-5;
    EXPECT_TRUE(is_gradient(d.inputs.queries, want.q, loss, allowed));
    EXPECT_TRUE(is_gradient(d.inputs.keys, want.k, loss, allowed));
    EXPECT_TRUE(is_gradient(d.inputs.values, want.v, loss, allowed));
    EXPECT_TRUE(is_gradient(d.inputs.step_logits, want.steps, loss, in_f32));
    EXPECT_TRUE(is_gradient(column_sums(d.a_log_terms), want.a_log, loss, in_f32));
    EXPECT_TRUE(c.has_delta_rule
                    ? is_gradient(d.inputs.strength_logits, want.strengths, loss, in_f32)
                    : is_gradient(column_sums(d.skip_terms), want.skip, loss, in_f32));
  }
};

TEST_P(Recurrences, ChunksGiveWhatEachDocumentAloneDoesATokenAtATime) {
  for (const bool has_delta_rule : {true, false}) {
    check({{1, 135, 0, 64, 5}, 1, 2, 5, 7, has_delta_rule});
    check({{66}, 2, 1, 17, 3, has_delta_rule});
  }
}

TEST_P(Recurrences, AStateMayBeWiderThanATile) { check({{3}, 1, 1, 70, 81, true}); }

// Published models have heads whose decay sums to a thousand in the logarithm within a chunk.
TEST_P(Recurrences, StrongDecayLosesNoDigits) { check({{70}, 1, 2, 4, 4, true, 3}); }

TEST_P(Recurrences, AKeptStateContinuesADocument) {
  for (const bool has_delta_rule : {true, false}) {
    const Recurrence whole = make({{72}, 1, 2, 5, 6, has_delta_rule});
    const Tensor out = empty(whole.inputs.values.shape()), state = empty({2, 5, 6}, DType::f32);
    fill(context, state, 0);
    for (Index first = 0; const Index count : {2, 69, 1}) {
      Recurrence part = whole;
      part.offsets = offsets_of({count});
      part.inputs = whole.inputs.rows(first, count);
      part.first_state = state;
      recurrence_forward(context, part, out.slice(0, first, count), state);
      first += count;
    }
    EXPECT_TRUE(close(out, StepwiseRecurrence(whole).out(), tolerance(1)));
  }
}

// The cut is in a document, and each side of it spans chunks and has another document.
TEST_P(Recurrences, AStateAndItsGradientCrossACut) {
  for (const bool has_delta_rule : {true, false}) {
    const Recurrence whole = make({{3, 133, 2}, 1, 2, 4, 3, has_delta_rule});
    const RecurrenceInputs& inputs = whole.inputs;
    const auto like = [&](const Tensor& tensor) { return empty(tensor.shape(), tensor.dtype()); };
    const RecurrenceInputs d{like(inputs.queries), like(inputs.keys), like(inputs.values),
                             like(inputs.step_logits), like(inputs.step_logits)};
    const Tensor out = like(inputs.values), d_out = random(out.shape());
    const Tensor state = empty({2, 4, 3}, DType::f32), d_state = like(state);
    const Tensor terms = empty({69, 2}, DType::f32);
    Recurrence before = whole, after = whole;
    before.inputs = inputs.rows(0, 69), before.offsets = offsets_of({3, 66});
    after.inputs = inputs.rows(69, 69), after.offsets = offsets_of({67, 2});
    after.first_state = state;
    recurrence_forward(context, before, out.slice(0, 0, 69), state);
    recurrence_forward(context, after, out.slice(0, 69, 69));
    recurrence_backward(context, after, d_out.slice(0, 69, 69),
                        {d.rows(69, 69), terms, like(terms), d_state});
    recurrence_backward(context, before, d_out.slice(0, 0, 69),
                        {d.rows(0, 69), terms, like(terms), {}, d_state});

    StepwiseRecurrence want(whole);
    const auto loss = [&] { return inner_product(want.out(), d_out); };
    EXPECT_TRUE(close(out, want.out(), tolerance(1)));
    EXPECT_TRUE(is_gradient(d.keys, want.k, loss, tolerance(2)));
    EXPECT_TRUE(is_gradient(d.step_logits, want.steps, loss, 2e-5));
  }
}

// On 64 threads the two heads go in lockstep, through two windows of chunks and in three slices of
// their value columns. On fewer, each head goes alone.
TEST_P(Recurrences, ManyThreadsGiveTheSameBitsInThePlannedWorkspace) {
  if (is_on_gpu()) GTEST_SKIP() << "only a CPU's tasks follow its threads";
  for (const bool has_delta_rule : {true, false}) {
    Recurrence recurrence = make({{400, 0, 1, 65}, 1, 2, 9, 70, has_delta_rule});
    const RecurrenceInputs& inputs = recurrence.inputs;
    const auto like = [&](const Tensor& tensor) { return random(tensor.shape(), tensor.dtype()); };
    const Tensor out = like(inputs.values), d_out = like(out);
    const Tensor state = random({2, 9, 70}, DType::f32), logits = inputs.step_logits;
    recurrence.first_state = like(state);
    const RecurrenceGradients d{
        {like(inputs.queries), like(inputs.keys), like(out), like(logits), like(logits)},
        like(logits),
        like(logits),
        like(state),
        like(state)};
    const auto run = [&](Context& own) {
      recurrence_forward(own, recurrence, out, state);
      recurrence_backward(own, recurrence, d_out, d);
    };
    run_on_any_threads(
        {out, state, d.inputs.queries, d.inputs.keys, d.inputs.values, d.inputs.step_logits,
         d.inputs.strength_logits, d.a_log_terms, d.skip_terms, d.first_state},
        [&](Context& own) {
          Context dry = own.in_mode(Mode::dry_run);
          run(dry);
          run(own);
          EXPECT_LE(own.workspace().peak_bytes(), dry.workspace().peak_bytes());
        });
  }
}

TEST_P(Recurrences, WorkspaceIsLinearInTheTokens) {
  const auto peak = [&](Index tokens) {
    Context dry = context.in_mode(Mode::dry_run);
    Arena shapes = dry.new_arena();
    const auto f32 = [&](const Shape& shape) { return shapes.allocate("", DType::f32, shape); };
    const Tensor heads = shapes.allocate("", dtype(), {tokens, 4, 128}), logits = f32({tokens, 4});
    const RecurrenceInputs inputs{heads, heads, heads, logits, logits};
    recurrence_backward(dry, {inputs, f32({4}), f32({4}), {}, shapes.allocate("", DType::i64, {2})},
                        heads, {inputs, logits, {}});
    return dry.workspace().peak_bytes();
  };
  EXPECT_GT(peak(64000), peak(6400));
  EXPECT_LE(peak(64000), 10 * peak(6400));
}

TURNOUT_ON_EVERY_KERNEL(Recurrences);

}  // namespace

}  // namespace turnout::testing
