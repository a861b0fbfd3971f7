#pragma once

#include <cmath>

#include "ops/scan_call.h"

// The recurrence of recurrence.h for one head, a chunk of 64 tokens at a time, so that nearly all
// its work is matrix products (Yang et al., Gated Delta Networks; Dao and Gu, Transformers are
// SSMs). In a chunk that starts from the state S, with each token's decay α and strength β:
//   Γ[i, j] = α[j + 1] ⋯ α[i] for j ≤ i, else 0;  γ[i] = α[0] Γ[i, 0];  δ[j] = Γ[last, j]
//   E = V - γ K S;  T = Γ ∘ (I + β K Kᵀ below the diagonal)⁻¹;  U = T β E
//   out = γ Q S + (Γ ∘ Q Kᵀ) U;  S' = γ[last] S + Kᵀ δ U
// A vector before a matrix scales its rows. Without the delta rule, E = V and T = I. Decays are
// multiplied, because differences of summed logarithms lose digits where they are strong.
//
// A back end supplies the Team, which is a CPU thread or a GPU block. Each of its calls is complete
// for all its threads on return:
//   multiply(left, right, out, rows, columns, depth, accumulates)
//   scale_rows(input, factors, out, rows, columns, accumulates)
//   dot_rows(first, second, out, rows, columns)
//   invert(lower, out, size)     out = (I + lower)⁻¹, reading only below the diagonal
//   each(count, body(i));  each(rows, columns, body(i, j))

namespace turnout {

/// One team's working matrices.
struct ScanScratch {
  ScanMatrix state, d_state;                  // [key_dim, value_dim]
  ScanMatrix q, k, d_q, d_k;                  // [chunk, key_dim]
  ScanMatrix v, ks, e, u, out, spare;         // [chunk, value_dim]; `ks` is K S.
  ScanMatrix d_u, d_r;                        // The same. R = β E.
  ScanMatrix decays, kk, t, p;                // [chunk, chunk]: Γ, K Kᵀ, T and Γ ∘ Q Kᵀ
  ScanMatrix d_p, d_a, pairs;                 // The same. A = β Γ ∘ K Kᵀ, so that T = (I + A)⁻¹.
  float *alpha, *beta, *from_start, *to_end;  // [chunk]: α, β, γ and δ
  float *d_beta, *d_log_alpha, *via_start, *via_end, *dots;
  Index floats;

  ScanScratch() = default;
  /// With no memory it only counts `floats`.
  TURNOUT_HOST_DEVICE ScanScratch(const ScanCall& call, float* memory) : floats(0) {
    const auto vector = [&](Index size) {
      floats += size;
      return memory != nullptr ? memory + (floats - size) : nullptr;
    };
    const auto matrix = [&](int rows, int columns) {
      return ScanMatrix::of(vector(rows * ScanCall::padded(columns)), ScanCall::padded(columns));
    };
    const auto like_keys = [&] { return matrix(kScanChunk, call.key_dim); };
    const auto like_values = [&] { return matrix(kScanChunk, call.value_dim); };
    const auto square = [&] { return matrix(kScanChunk, kScanChunk); };
    state = matrix(call.key_dim, call.value_dim), d_state = matrix(call.key_dim, call.value_dim);
    q = like_keys(), k = like_keys(), d_q = like_keys(), d_k = like_keys();
    v = like_values(), ks = like_values(), e = like_values(), u = like_values();
    out = like_values(), spare = like_values(), d_u = like_values(), d_r = like_values();
    decays = square(), kk = square(), t = square(), p = square();
    d_p = square(), d_a = square(), pairs = square();
    alpha = vector(kScanChunk), beta = vector(kScanChunk), from_start = vector(kScanChunk);
    to_end = vector(kScanChunk), d_beta = vector(kScanChunk), d_log_alpha = vector(kScanChunk);
    via_start = vector(kScanChunk), via_end = vector(kScanChunk);
    dots = vector(ScanCall::padded(call.key_dim) + kScanChunk);
    if (call.strength_logits == nullptr) e = v, d_r = d_u;
  }
};

/// The chunk that starts at `token`, in the document whose tokens are `first` up to `end`.
struct ScanChunk {
  Index first, token, end;

  TURNOUT_HOST_DEVICE bool is_first() const { return token == first; }
  TURNOUT_HOST_DEVICE bool is_last() const { return token + kScanChunk >= end; }
};

/// The steps of one chunk of one head, which leave their results in the scratch. Only those that
/// carry S or its gradient need the chunk before or after. In them no value column depends on
/// another, so they may be given just the first `columns`.
template <class Team>
class ChunkSteps {
 public:
  TURNOUT_DEVICE ChunkSteps(const Team& team, const ScanCall& call, const ScanScratch& scratch,
                            int head, ScanChunk chunk, int columns)
      : team_(team),
        call_(call),
        m_(scratch),
        chunk_(chunk),
        head_(head),
        dk_(call.key_dim),
        dv_(columns),
        n_(chunk.is_last() ? static_cast<int>(chunk.end - chunk.token) : kScanChunk) {}

  /// Loads K, and computes the decays and T.
  TURNOUT_DEVICE void open() const {
    team_.scale_rows(call_.keys.at(chunk_.token, head_ / call_.group), {}, m_.k, n_, dk_, false);
    team_.each(n_, [&](int i) {
      const Gates gates = gates_of(i);
      m_.alpha[i] = flushed(expf(-gates.rate * gates.step));
      m_.beta[i] = flushed(gates.strength);
    });
    team_.each(n_, [&](int j) {
      float product = 1;
      for (int i = 0; i < j; ++i) m_.decays(i, j) = 0;
      m_.decays(j, j) = 1;
      for (int i = j + 1; i < n_; ++i) m_.decays(i, j) = product = flushed(product * m_.alpha[i]);
      m_.to_end[j] = product;
    });
    team_.each(n_, [&](int i) { m_.from_start[i] = flushed(m_.alpha[0] * m_.decays(i, 0)); });
    if (!has_delta_rule()) return;

    team_.multiply(m_.k, m_.k.transposed(), m_.kk, n_, n_, dk_, false);
    team_.scale_rows(m_.kk, {m_.beta}, m_.pairs, n_, n_, false);
    team_.invert(m_.pairs, m_.t, n_);
    apply_decays(m_.t);
  }

  /// Loads Q, and computes P.
  TURNOUT_DEVICE void score() const {
    team_.scale_rows(call_.queries.at(chunk_.token, head_ / call_.group), {}, m_.q, n_, dk_, false);
    team_.multiply(m_.q, m_.k.transposed(), m_.p, n_, n_, dk_, false);
    apply_decays(m_.p);
  }

  /// Writes the output, and carries S past the chunk.
  TURNOUT_DEVICE void carry_with_output() const {
    const bool is_kept = call_.last_state != nullptr && chunk_.end == call_.tokens;
    if (chunk_.is_first()) load_first_state();
    solve();
    write_output();
    if (is_kept || !chunk_.is_last()) advance_state();
    if (is_kept && chunk_.is_last()) copy_state(m_.state, head_in(call_.last_state));
  }

  /// Carries S past any chunk but a document's last, and keeps it for `restore`. `checkpoints`
  /// holds the call's checkpoint_floats(). A head's documents use different parts.
  TURNOUT_DEVICE void carry_to_checkpoint(float* checkpoints) const {
    if (chunk_.is_first()) load_first_state();
    solve();
    advance_state();
    copy_state(m_.state, checkpoint(checkpoints, chunk_.token + kScanChunk));
  }

  /// Loads the S that the chunk started from, and computes U again.
  TURNOUT_DEVICE void restore(float* checkpoints) const {
    chunk_.is_first() ? load_first_state()
                      : copy_state(checkpoint(checkpoints, chunk_.token), m_.state);
    solve();
  }

  /// The first step of carrying dS. With dO the output's gradient, and dS' the next chunk's dS:
  ///   dU = Pᵀ dO + δ K dS';  dR = Tᵀ dU;  dV = β dR;  X = -γ dV, the gradient of K S
  /// It leaves γ dO in `spare`, and under the delta rule X in `d_u`.
  TURNOUT_DEVICE void differentiate_values() const {
    if (chunk_.is_last())
      load(chunk_.end == call_.tokens ? call_.d_last_state : nullptr, m_.d_state);
    team_.scale_rows(call_.out.at(chunk_.token, head_), {}, m_.out, n_, dv_, false);
    team_.multiply(m_.k, m_.d_state, m_.d_u, n_, dv_, dk_, false);
    team_.scale_rows(m_.d_u, {m_.to_end}, m_.d_u, n_, dv_, false);
    team_.multiply(m_.p.transposed(), m_.out, m_.d_u, n_, dv_, n_, true);
    if (has_delta_rule()) team_.multiply(m_.t.transposed(), m_.d_u, m_.d_r, n_, dv_, n_, false);
    team_.scale_rows(m_.d_r, {m_.beta}, m_.spare, n_, dv_, false);
    if (has_delta_rule()) team_.scale_rows(m_.spare, {m_.from_start, -1}, m_.d_u, n_, dv_, false);
    if (call_.skip != nullptr)
      team_.scale_rows(m_.out, {nullptr, call_.skip[head_]}, m_.spare, n_, dv_, true);
    team_.scale_rows(m_.spare, {}, call_.d_values.at(chunk_.token, head_), n_, dv_, false);
    team_.scale_rows(m_.out, {m_.from_start}, m_.spare, n_, dv_, false);
  }

  /// The second step replaces dS' with  dS = γ[last] dS' + Qᵀ γ dO + Kᵀ X.
  TURNOUT_DEVICE void differentiate_state() const {
    const bool is_wanted = chunk_.token == 0 && call_.d_first_state != nullptr;
    if (chunk_.is_first() && !is_wanted) return;
    team_.scale_rows(m_.d_state, {nullptr, m_.from_start[n_ - 1]}, m_.d_state, dk_, dv_, false);
    team_.multiply(m_.q.transposed(), m_.spare, m_.d_state, dk_, dv_, n_, true);
    if (has_delta_rule()) team_.multiply(m_.k.transposed(), m_.d_u, m_.d_state, dk_, dv_, n_, true);
    if (is_wanted) copy_state(m_.d_state, head_in(call_.d_first_state));
  }

  /// Writes the gradients that are sums over the value columns. It needs dS', and what
  /// `differentiate_values` left.
  TURNOUT_DEVICE void differentiate_keys_and_gates() const {
    differentiate_through_state();
    differentiate_pairs();
    differentiate_gates();
  }

  TURNOUT_DEVICE void copy_state(ScanMatrix from, ScanMatrix to) const {
    team_.scale_rows(from, {}, to, dk_, dv_, false);
  }

 private:
  struct Gates {
    float step, step_slope, rate, strength;  // log α = -rate · step
  };

  // What has decayed this far is lost in any sum, and its products would be slow subnormals.
  static TURNOUT_DEVICE float flushed(float decay) { return decay < 1e-15F ? 0 : decay; }
  static TURNOUT_DEVICE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

  TURNOUT_DEVICE bool has_delta_rule() const { return call_.strength_logits != nullptr; }
  TURNOUT_DEVICE Index cell(int i) const { return (chunk_.token + i) * call_.heads + head_; }

  TURNOUT_DEVICE Gates gates_of(int i) const {
    const float logit = call_.step_logits[cell(i)] + call_.step_bias[head_];
    const float free = logit > 20 ? logit : log1pf(expf(logit));
    const float step = free < call_.min_step   ? call_.min_step
                       : free > call_.max_step ? call_.max_step
                                               : free;
    return {step, step == free ? sigmoid(logit) : 0, expf(call_.a_log[head_]),
            has_delta_rule() ? sigmoid(call_.strength_logits[cell(i)]) : step};
  }

  TURNOUT_DEVICE ScanMatrix head_in(float* states) const {
    return ScanMatrix::of(states + Index{head_} * dk_ * call_.value_dim, call_.value_dim);
  }
  TURNOUT_DEVICE ScanMatrix checkpoint(float* checkpoints, Index token) const {
    return ScanMatrix::of(checkpoints + (token / kScanChunk - 1) * call_.state_floats(),
                          m_.state.stride);
  }
  // With no states given, it is 0.
  TURNOUT_DEVICE void load(float* states, ScanMatrix state) const {
    if (states != nullptr) return copy_state(head_in(states), state);
    team_.each(dk_, dv_, [=](int i, int j) { state(i, j) = 0; });
  }
  TURNOUT_DEVICE void load_first_state() const {
    load(chunk_.first == 0 ? call_.first_state : nullptr, m_.state);
  }
  TURNOUT_DEVICE void apply_decays(ScanMatrix square) const {
    team_.each(n_, n_,
               [square, decays = m_.decays](int i, int j) { square(i, j) *= decays(i, j); });
  }

  // Loads V, and computes U.
  TURNOUT_DEVICE void solve() const {
    team_.scale_rows(call_.values.at(chunk_.token, head_), {}, m_.v, n_, dv_, false);
    if (!has_delta_rule()) return team_.scale_rows(m_.v, {m_.beta}, m_.u, n_, dv_, false);
    team_.multiply(m_.k, m_.state, m_.ks, n_, dv_, dk_, false);
    team_.scale_rows(m_.v, {}, m_.e, n_, dv_, false);
    team_.scale_rows(m_.ks, {m_.from_start, -1}, m_.e, n_, dv_, true);
    team_.scale_rows(m_.e, {m_.beta}, m_.spare, n_, dv_, false);
    team_.multiply(m_.t, m_.spare, m_.u, n_, dv_, n_, false);
  }

  TURNOUT_DEVICE void write_output() const {
    team_.multiply(m_.q, m_.state, m_.out, n_, dv_, dk_, false);
    team_.scale_rows(m_.out, {m_.from_start}, m_.out, n_, dv_, false);
    team_.multiply(m_.p, m_.u, m_.out, n_, dv_, n_, true);
    if (call_.skip != nullptr)
      team_.scale_rows(m_.v, {nullptr, call_.skip[head_]}, m_.out, n_, dv_, true);
    team_.scale_rows(m_.out, {}, call_.out.at(chunk_.token, head_), n_, dv_, false);
  }

  TURNOUT_DEVICE void advance_state() const {
    team_.scale_rows(m_.state, {nullptr, m_.from_start[n_ - 1]}, m_.state, dk_, dv_, false);
    team_.scale_rows(m_.u, {m_.to_end}, m_.spare, n_, dv_, false);
    team_.multiply(m_.k.transposed(), m_.spare, m_.state, dk_, dv_, n_, true);
  }

  // dQ = γ dO Sᵀ + …;  dK = δ U dS'ᵀ + X Sᵀ + …
  // `via_start` gets the gradient of each log γ, and `via_end` that of each δ.
  TURNOUT_DEVICE void differentiate_through_state() const {
    team_.multiply(m_.u, m_.d_state.transposed(), m_.d_k, n_, dk_, dv_, false);
    team_.dot_rows(m_.k, m_.d_k, m_.via_end, n_, dk_);
    team_.scale_rows(m_.d_k, {m_.to_end}, m_.d_k, n_, dk_, false);

    team_.dot_rows(m_.state, m_.d_state, m_.dots, dk_, dv_);
    team_.multiply(m_.spare, m_.state.transposed(), m_.d_q, n_, dk_, dv_, false);
    team_.dot_rows(m_.q, m_.d_q, m_.via_start, n_, dk_);
    team_.each(1, [&](int) {
      float sum = 0;
      for (int i = 0; i < dk_; ++i) sum += m_.dots[i];
      m_.via_start[n_ - 1] += m_.from_start[n_ - 1] * sum;
    });

    team_.dot_rows(m_.d_r, m_.e, m_.d_beta, n_, dv_);
    if (has_delta_rule()) {
      team_.multiply(m_.d_u, m_.state.transposed(), m_.d_k, n_, dk_, dv_, true);
      team_.dot_rows(m_.d_u, m_.ks, m_.dots, n_, dv_);
      team_.each(n_, [&](int i) { m_.via_start[i] += m_.dots[i]; });
    }
    if (call_.skip != nullptr) {
      team_.dot_rows(m_.out, m_.v, m_.dots, n_, dv_);
      team_.each(n_, [&](int i) { call_.skip_terms[cell(i)] = m_.dots[i]; });
    }
  }

  // The rest of dQ and dK, through the pairs of the chunk's tokens:
  //   dP = dO Uᵀ;  dA = -dR Uᵀ below the diagonal;  M = β Γ ∘ dA
  //   dQ += (Γ ∘ dP) K;  dK += (Γ ∘ dP)ᵀ Q + (M + Mᵀ) K
  // `pairs` gets the gradient of each log Γ, which is dP ∘ P + dA ∘ A.
  TURNOUT_DEVICE void differentiate_pairs() const {
    const ScanMatrix pairs = m_.pairs, d_a = m_.d_a, kk = m_.kk;
    team_.multiply(m_.out, m_.u.transposed(), m_.d_p, n_, n_, dv_, false);
    team_.each(n_, n_, [pairs, d_p = m_.d_p, p = m_.p](int i, int j) {
      pairs(i, j) = d_p(i, j) * p(i, j);
    });
    apply_decays(m_.d_p);
    team_.multiply(m_.d_p, m_.k, m_.d_q, n_, dk_, n_, true);
    team_.multiply(m_.d_p.transposed(), m_.q, m_.d_k, n_, dk_, n_, true);
    if (has_delta_rule()) {
      team_.multiply(m_.d_r, m_.u.transposed(), d_a, n_, n_, dv_, false);
      apply_decays(d_a);
      team_.each(n_, [=](int i) { d_a(i, i) = 0; });
      team_.dot_rows(d_a, kk, m_.dots, n_, n_);
      team_.each(n_, [&](int i) { m_.d_beta[i] -= m_.dots[i]; });
      team_.scale_rows(d_a, {m_.beta, -1}, d_a, n_, n_, false);
      team_.each(n_, n_, [pairs, d_a, kk, both = m_.d_p](int i, int j) {
        pairs(i, j) += d_a(i, j) * kk(i, j);
        both(i, j) = d_a(i, j) + d_a(j, i);
      });
      team_.multiply(m_.d_p, m_.k, m_.d_k, n_, dk_, n_, true);
    }
    team_.scale_rows(m_.d_q, {}, call_.d_queries.at(chunk_.token, head_), n_, dk_, false);
    team_.scale_rows(m_.d_k, {}, call_.d_keys.at(chunk_.token, head_), n_, dk_, false);
  }

  // α[t] is a factor of γ[i] for i ≥ t, of δ[j] for j < t, and of Γ[i, j] for both.
  TURNOUT_DEVICE void differentiate_gates() const {
    team_.each(n_, [&](int t) {
      float sum = m_.via_start[t];
      for (int j = 0; j < t; ++j) sum += m_.pairs(t, j);
      for (int i = t + 1; i < n_; ++i) sum -= m_.pairs(i, t);
      m_.d_log_alpha[t] = sum;
    });
    team_.each(1, [&](int) {
      for (int t = n_ - 2; t >= 0; --t) m_.d_log_alpha[t] += m_.d_log_alpha[t + 1];
      float earlier = 0;
      for (int t = 0; t < n_; ++t) {
        m_.d_log_alpha[t] += earlier;
        earlier += m_.to_end[t] * m_.via_end[t];
      }
    });
    team_.each(n_, [&](int i) {
      const Gates gates = gates_of(i);
      const float d_step = -gates.rate * m_.d_log_alpha[i];
      call_.a_log_terms[cell(i)] = d_step * gates.step;
      call_.d_step_logits[cell(i)] =
          (has_delta_rule() ? d_step : d_step + m_.d_beta[i]) * gates.step_slope;
      if (has_delta_rule())
        call_.d_strength_logits[cell(i)] = m_.d_beta[i] * gates.strength * (1 - gates.strength);
    });
  }

  const Team& team_;
  const ScanCall& call_;
  const ScanScratch& m_;
  const ScanChunk chunk_;
  const int head_, dk_, dv_, n_;  // The last is the chunk's length.
};

/// One team takes a head through all the chunks of a document.
template <class Team>
class ChunkedScan {
 public:
  TURNOUT_DEVICE ChunkedScan(const Team& team, const ScanCall& call, const ScanScratch& scratch,
                             int head)
      : team_(team), call_(call), scratch_(scratch), head_(head) {}

  /// For the document whose tokens are `first` up to `end`.
  TURNOUT_DEVICE void forward(Index first, Index end) const {
    for (Index token = first; token < end; token += kScanChunk) {
      const ChunkSteps<Team> chunk = opened({first, token, end});
      chunk.score();
      chunk.carry_with_output();
    }
  }

  TURNOUT_DEVICE void backward(Index first, Index end, float* checkpoints) const {
    if (first == end) return;
    Index token = first;
    for (; token + kScanChunk < end; token += kScanChunk)
      opened({first, token, end}).carry_to_checkpoint(checkpoints);
    for (; token >= first; token -= kScanChunk) {
      const ChunkSteps<Team> chunk = opened({first, token, end});
      chunk.restore(checkpoints);
      chunk.score();
      chunk.differentiate_values();
      chunk.differentiate_keys_and_gates();
      chunk.differentiate_state();
    }
  }

 private:
  TURNOUT_DEVICE ChunkSteps<Team> opened(ScanChunk chunk) const {
    const ChunkSteps<Team> steps(team_, call_, scratch_, head_, chunk, call_.value_dim);
    steps.open();
    return steps;
  }

  const Team& team_;
  const ScanCall& call_;
  const ScanScratch& scratch_;
  const int head_;
};

}  // namespace turnout
