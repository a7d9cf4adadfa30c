// The passes over a row of logits from each of two models. _kernels/_divergence.py derives them.
#pragma once
#include "rows.h"

namespace {

// One model's row. Its cap is a run-time flag, since a template for each pair would be slow to build.
struct ShiftedRow {
  const float* logits;
  int64_t columns;
  float softcap, scale;
  Floats capped_max;

  ShiftedRow(const float* logits, int64_t columns, Transform transform, float max_logit)
      : logits(logits), columns(columns), softcap(transform.softcap) {
    scale = transform.scale * (softcap ? softcap : 1);
    // While a row is all -inf, subtracting its max would give NaN.
    capped_max = cap(splat(!softcap && max_logit == -INFINITY ? 0 : max_logit));
  }
  INLINE Floats load(int64_t i) const {
    if (i + LANES <= columns) return read<Floats>(logits + i);
    return load_few<Float32>(reinterpret_cast<const int32_t*>(logits + i), columns - i);
  }
  INLINE Floats cap(Floats x) const { return softcap ? tanh_over(x, softcap) : x; }
  INLINE Floats shift(Floats capped) const { return (capped - capped_max) * scale; }
};

INLINE Floats exp_of(Floats shifted) {
  Exp2 e = split_exp2<6>(at_least(splat(float(-127 / LOG2_E)), shifted), splat(float(LOG2_E)));
  return (e.fraction * e.polynomial + 1) * e.power;
}

// Exactly 0 for equal logits, -inf included, even if the compiler fuses a product into the difference.
INLINE Floats log_ratio(Floats a, Floats b) { return a == b ? Floats{} : a - b; }

// exp_b - exp_a, where d = a - b. The series is that of expm1(-d).
INLINE Floats exp_gap(Floats exp_a, Floats exp_b, Floats d) {
  Floats series = ((d * (1.f / 720) - 1.f / 120) * d + 1.f / 24) * d - 1.f / 6;
  series = ((series * d + 0.5f) * d - 1) * d;
  return d * d < 0.0625f ? exp_a * series : exp_b - exp_a;
}

struct DivergenceStats {
  double p_max, q_max, peak, tail, peak_ratio, tail_ratio, q_sum, gap;

  // As `move_to` in _divergence.py.
  void move_to(double new_p_max, double new_q_max, Transform p_form, Transform q_form) {
    const double p_sum = peak + tail;
    const double p_shift = p_sum == 0 ? 0 : p_form.scaled(p_max) - p_form.scaled(new_p_max);
    const double q_shift = q_sum == 0 ? 0 : q_form.scaled(q_max) - q_form.scaled(new_q_max);
    const double p_rescale = std::exp(p_shift), q_rescale = std::exp(q_shift);
    gap = gap * std::min(p_rescale, q_rescale) + (q_rescale - p_rescale) * (p_shift < q_shift ? q_sum : p_sum);
    peak_ratio += (p_shift - q_shift) * peak;
    tail_ratio += (p_shift - q_shift) * tail;
    if (p_max < new_p_max) {
      tail = p_sum * p_rescale;
      tail_ratio = (tail_ratio + peak_ratio) * p_rescale;
      peak = peak_ratio = 0;
    }
    q_sum *= q_rescale;
    p_max = new_p_max;
    q_max = new_q_max;
  }
};

inline void row_divergence(const float* p_logits, const float* q_logits, int64_t columns, Transform p_form,
                           Transform q_form, DivergenceStats& stats) {
  // 1. Move the sums so far to the new maxima. The rows are a tile's, and stay in the cache.
  auto new_max = [&](const float* logits, double old) {
    return std::max<double>(old, block_max<Float32>(reinterpret_cast<const int32_t*>(logits), columns));
  };
  const float p_max = new_max(p_logits, stats.p_max), q_max = new_max(q_logits, stats.q_max);
  if (p_max > stats.p_max || q_max > stats.q_max) stats.move_to(p_max, q_max, p_form, q_form);

  // 2. Add this tile's terms. Float32 sums stay short, as in `row_stats`.
  const ShiftedRow p(p_logits, columns, p_form, p_max), q(q_logits, columns, q_form, q_max);
  Floats lane;
  for (int j = 0; j < LANES; j++) lane[j] = j;
  for (int64_t i = 0; i < columns;) {
    Floats peak = {}, tail = {}, peak_ratio = {}, tail_ratio = {}, q_sum = {}, gap = {};
    for (int64_t end = std::min<int64_t>(columns, i + 32 * LANES); i < end; i += LANES) {
      const Floats x = p.load(i), a = p.shift(p.cap(x)), b = q.shift(q.cap(q.load(i)));
      Floats exp_a = exp_of(a), exp_b = exp_of(b);
      if (i + LANES > columns) {
        exp_a = lane < float(columns - i) ? exp_a : Floats{};
        exp_b = lane < float(columns - i) ? exp_b : Floats{};
      }
      const Floats d = log_ratio(a, b), ratio = exp_a == 0 ? Floats{} : exp_a * d;
      const auto at_peak = x == p_max;
      peak += at_peak ? exp_a : Floats{};
      tail += at_peak ? Floats{} : exp_a;
      peak_ratio += at_peak ? ratio : Floats{};
      tail_ratio += at_peak ? Floats{} : ratio;
      q_sum += exp_b;
      gap += exp_gap(exp_a, exp_b, d);
    }
    stats.peak += add_lanes(peak);
    stats.tail += add_lanes(tail);
    stats.peak_ratio += add_lanes(peak_ratio);
    stats.tail_ratio += add_lanes(tail_ratio);
    stats.q_sum += add_lanes(q_sum);
    stats.gap += add_lanes(gap);
  }
}

struct DivergenceCoefficients {
  float student_max, teacher_max, weight, centre, peak_floor, peak_centred;
};

// Adds to `out`, or else overwrites it.
template <bool REVERSE>
void row_divergence_gradient(const ShiftedRow student, const ShiftedRow teacher, DivergenceCoefficients row,
                             bool add, float* out) {
  const float teacher_rescale = REVERSE ? 0 : std::exp(row.centre);
  for (int64_t i = 0; i < student.columns; i += LANES) {
    const Floats capped = student.cap(student.load(i)), a = student.shift(capped), exp_a = exp_of(a);
    const Floats b = teacher.shift(teacher.cap(teacher.load(i))), centred = log_ratio(a, b) - row.centre;
    Floats gradient;
    if (REVERSE) {
      gradient = exp_a * (exp_a > row.peak_floor ? splat(row.peak_centred) : centred);
      gradient = exp_a == 0 ? Floats{} : gradient;
    } else {
      gradient = -exp_gap(exp_a, exp_of(b) * teacher_rescale, centred);
    }
    gradient *= student.softcap ? row.weight * (1 - capped * capped) : splat(row.weight);
    if (i + LANES <= student.columns) {
      if (add) gradient += read<Floats>(out + i);
      std::memcpy(out + i, &gradient, sizeof gradient);
    } else {
      for (int j = 0; i + j < student.columns; j++) out[i + j] = gradient[j] + (add ? out[i + j] : 0);
    }
  }
}

}  // namespace
