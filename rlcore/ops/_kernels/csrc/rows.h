// The passes over one contiguous row of logits.
// _kernels/__init__.py states what each computes, and defines the words.
#pragma once
#include <algorithm>
#include <functional>
#include <limits>

#include "simd.h"

namespace {

constexpr int64_t BLOCK = 2048;  // columns whose second reading comes from the first-level cache

struct Transform {
  double scale, softcap;  // softcap is 0 when unused
  double scaled(double x) const { return scale * (softcap ? softcap * std::tanh(x / softcap) : x); }
};

// Turns raw logits into exp(shifted) in three steps, since the callers need each step's result.
// DEGREE is that of the polynomial for exp2.
template <bool CAPPED, int DEGREE>
struct ShiftedExp {
  Floats capped_max, exp2_scale, lowest;
  float softcap;
  double scale;  // shifted = scale * difference; folding it into exp2 saves a product per logit

  ShiftedExp(Transform transform, float max_logit) : softcap(transform.softcap) {
    scale = CAPPED ? transform.scale * transform.softcap : transform.scale;
    // While a row is all -inf, subtracting its max would give NaN.
    capped_max = CAPPED ? tanh_over(splat(max_logit), softcap)
                        : splat(max_logit == -INFINITY ? 0 : max_logit);
    exp2_scale = splat(float(scale * LOG2_E));
    lowest = -127 / exp2_scale;  // finite, with an exp of exactly 0
  }
  INLINE Floats cap(Floats x) const { return CAPPED ? tanh_over(x, softcap) : x; }
  INLINE Floats subtract_max(Floats capped) const { return at_least(lowest, capped - capped_max); }
  INLINE Floats exp(Floats difference) const {
    Exp2 e = split_exp2<DEGREE>(difference, exp2_scale);
    return (e.fraction * e.polynomial + 1) * e.power;
  }
};

// Up to one vector of columns, in order. Spare lanes repeat the first.
template <class Format>
INLINE Floats load_few(const typename Format::Raw* at, int64_t count) {
  Floats x;
  for (int i = 0; i < LANES; i++) x[i] = Format::decode(at[i < count ? i : 0]);
  return x;
}

// The largest or the smallest of `count` integers, as `choose` says.
template <class Raw, class Choose>
INLINE Raw extreme(const Raw* x, int64_t count, Choose choose) {
  typedef Raw Raws __attribute__((vector_size(sizeof(Words))));
  constexpr int WIDTH = sizeof(Raws) / sizeof(Raw);
  Raws a = x[0] + Raws{}, b = a;
  int64_t i = 0;
  for (; i + 2 * WIDTH <= count; i += 2 * WIDTH) {
    a = choose(a, read<Raws>(x + i));
    b = choose(b, read<Raws>(x + i + WIDTH));
  }
  Raw lanes[WIDTH], best = x[0];
  a = choose(a, b);
  std::memcpy(lanes, &a, sizeof a);
  for (Raw lane : lanes) best = choose(best, lane);
  for (i = count - count % (2 * WIDTH); i < count; i++) best = choose(best, x[i]);
  return best;
}

// Floats order like their bits as signed integers, but backwards among the negative ones.
template <class Format>
INLINE float block_max(const typename Format::Raw* x, int64_t count) {
  using Raw = typename Format::Raw;
  Raw best = extreme(x, count, [](auto a, auto b) { return a > b ? a : b; });
  if (best < 0) best = extreme(x, count, [](auto a, auto b) { return a < b ? a : b; });
  return Format::decode(best);
}

struct RowStats {
  double max_logit, sum_exp, sum_exp_shifted;
};

// An online softmax. SOFTMAX_ONLY leaves out the threshold and sum_exp_shifted.
template <class Format, bool CAPPED, bool SOFTMAX_ONLY>
void row_stats(const typename Format::Raw* row, int64_t columns, Transform transform,
               float threshold, RowStats& stats) {
  constexpr int DEGREE = SOFTMAX_ONLY && !CAPPED ? 5 : 6;
  double max_logit = stats.max_logit, sum_exp = stats.sum_exp;
  double sum_exp_shifted = stats.sum_exp_shifted;
  ShiftedExp<CAPPED, DEGREE> steps(transform, max_logit);
  for (int64_t start = 0; start < columns; start += BLOCK) {
    const auto* x = row + start;
    int64_t count = std::min(BLOCK, columns - start), i = 0;

    // 1. If this block raises the max, move the sums so far to the new one.
    if (float new_max = block_max<Format>(x, count); new_max > max_logit) {
      if (sum_exp != 0) {
        double shift = transform.scaled(max_logit) - transform.scaled(new_max);
        double rescale = std::exp(shift);
        sum_exp_shifted = (sum_exp_shifted + shift * sum_exp) * rescale;
        sum_exp *= rescale;
      }
      max_logit = new_max;
      steps = {transform, new_max};
    }

    // 2. Add whole vectors. Float32 sums stay short: beside a term of 1, a long one would lose
    // the small terms.
    auto add = [&](Floats logits, Floats& sums, Floats& products) __attribute__((always_inline)) {
      Floats difference = steps.subtract_max(steps.cap(logits)), exps = steps.exp(difference);
      if (!SOFTMAX_ONLY) {
        exps = logits < threshold ? Floats{} : exps;
        products += exps * difference;
      }
      sums += exps;
    };
    Doubles block_sums = {}, block_products = {};
    while (i + 2 * STEP <= count) {
      Pair sums = {}, products = {};
      for (int64_t end = std::min(count, i + 32 * STEP); i + 2 * STEP <= end; i += 2 * STEP) {
        prefetch<2 * STEP>(x + i, BLOCK);
        Pair first = Format::load(x + i), second = Format::load(x + i + STEP);
        add(first.a, sums.a, products.a);
        add(first.b, sums.b, products.b);
        add(second.a, sums.a, products.a);
        add(second.b, sums.b, products.b);
      }
      add_widened(block_sums, sums.a + sums.b);
      if (!SOFTMAX_ONLY) add_widened(block_products, products.a + products.b);
    }
    for (int j = 0; j < LANES / 2; j++) {
      sum_exp += block_sums[j];
      sum_exp_shifted += steps.scale * block_products[j];
    }

    // 3. Add the columns that are left over.
    for (; i < count; i += LANES) {
      Floats sums = {}, products = {};
      add(load_few<Format>(x + i, count - i), sums, products);
      for (int j = 0; j < LANES && i + j < count; j++) {
        sum_exp += sums[j];
        sum_exp_shifted += steps.scale * products[j];
      }
    }
  }
  stats = {max_logit, sum_exp, sum_exp_shifted};
}

struct Coefficients {
  float max_logit, threshold, softmax, kept, entropy;
};

// SOFTMAX_ONLY leaves out the terms of the kept set. `out` may be `row`.
template <class Format, bool CAPPED, bool SOFTMAX_ONLY>
void row_gradient(const typename Format::Raw* row, typename Format::Raw* out, int64_t columns,
                  Transform transform, Coefficients coefficients) {
  // Rounding the result to 16 bits hides the error of the short polynomial.
  constexpr int DEGREE = sizeof *row == 2 && SOFTMAX_ONLY && !CAPPED ? 4 : 6;
  const ShiftedExp<CAPPED, DEGREE> steps(transform, coefficients.max_logit);
  const float entropy = coefficients.entropy * steps.scale;
  auto gradient = [&](Floats logits) __attribute__((always_inline)) {
    Floats capped = steps.cap(logits), difference = steps.subtract_max(capped);
    Floats factor = splat(coefficients.softmax);
    if (!SOFTMAX_ONLY)
      factor += logits < coefficients.threshold ? Floats{} : coefficients.kept + entropy * difference;
    if (CAPPED) factor *= 1 - capped * capped;
    return steps.exp(difference) * factor;
  };
  int64_t i = 0;
  for (; i + 2 * STEP <= columns; i += 2 * STEP) {
    prefetch<2 * STEP>(row + i, BLOCK / 2);
    Pair first = Format::load(row + i), second = Format::load(row + i + STEP);
    first = {gradient(first.a), gradient(first.b)};
    second = {gradient(second.a), gradient(second.b)};
    Format::store(out + i, first);
    Format::store(out + i + STEP, second);
  }
  for (; i < columns; i += LANES) {
    Floats values = gradient(load_few<Format>(row + i, columns - i));
    for (int j = 0; j < LANES && i + j < columns; j++) out[i + j] = Format::encode(values[j]);
  }
}

// The same order as _ordering.py: NaN on top, and one zero.
INLINE int32_t ordered(float value) {
  int32_t word = value != value ? 0x7fc00000 : bits<int32_t>(value + 0.f);
  return word ^ (word >> 31 & 0x7fffffff);
}

// Keeps the k best keys in a heap. Most spans are all below the worst of them, and are skipped.
template <class Format>
void row_candidates(const typename Format::Raw* row, int64_t columns, int64_t first_id, int64_t k,
                    int64_t* keys, int64_t& spilled) {
  const std::greater<int64_t> worst_first;
  if (!std::is_heap(keys, keys + k, worst_first)) std::make_heap(keys, keys + k, worst_first);
  auto worst_logit = [&] {  // NaN until the heap is full, so that nothing is below it
    const int32_t code = keys[0] >> 32;
    return bits<float>(code ^ (code >> 31 & 0x7fffffff));
  };
  float worst = worst_logit();
  for (int64_t start = 0; start < columns; start += 2 * STEP) {
    if (start + 2 * STEP <= columns) {
      const Pair first = Format::load(row + start), second = Format::load(row + start + STEP);
      if (!any(~((first.a < worst) & (first.b < worst) & (second.a < worst) & (second.b < worst)))) continue;
    }
    for (int64_t i = start; i < std::min(columns, start + 2 * STEP); i++) {
      const float logit = Format::decode(row[i]);
      if (logit < worst) continue;
      const int64_t code = ordered(logit), worst_code = keys[0] >> 32;
      if (code <= worst_code) {  // ids only rise, so a tie loses
        spilled += code == worst_code;
        continue;
      }
      const bool was_full = keys[0] != std::numeric_limits<int64_t>::min();
      std::pop_heap(keys, keys + k, worst_first);
      keys[k - 1] = code * (int64_t(1) << 32) + (0xffffffff - (first_id + i));  // as `_ordering.pack`
      std::push_heap(keys, keys + k, worst_first);
      spilled = was_full && keys[0] >> 32 == worst_code ? spilled + 1 : 0;
      worst = worst_logit();
    }
  }
}

// Without `max_logit`, every logit counts 1.
template <class Format, bool CAPPED>
void row_histogram(const typename Format::Raw* row, int64_t columns, Transform transform,
                   const float* max_logit, float low, float high, int bit_shift, int64_t* bins) {
  constexpr float FIXED_POINT_ONE = 0x1p40f;
  const ShiftedExp<CAPPED, 6> steps(transform, max_logit ? *max_logit : 0);
  // Four histograms: neighbours often share a bin, and would wait for each other's stores.
  int64_t partial[4][256] = {};
  auto add = [&](Floats logits, int lanes) {
    auto inside = (logits >= low) & (logits <= high);
    if (!any(inside)) return;
    Floats amounts =
        max_logit ? steps.exp(steps.subtract_max(steps.cap(logits))) * FIXED_POINT_ONE : splat(1);
    amounts = inside & (amounts <= 2 * FIXED_POINT_ONE) ? amounts : Floats{};  // NaN adds nothing
    Words words = bits<Words>(logits + 0.f);
    Words digits = (words ^ ((0 - (words >> 31)) | 0x80000000)) >> bit_shift & 255;
    for (int j = 0; j < lanes; j++) partial[j & 3][digits[j]] += int64_t(amounts[j]);
  };
  int64_t i = 0;
  for (; i + STEP <= columns; i += STEP) {
    Pair logits = Format::load(row + i);
    add(logits.a, LANES);
    add(logits.b, LANES);
  }
  for (; i < columns; i += LANES)
    add(load_few<Format>(row + i, columns - i), std::min<int64_t>(LANES, columns - i));
  for (int bin = 0; bin < 256; bin++)
    bins[bin] += partial[0][bin] + partial[1][bin] + partial[2][bin] + partial[3][bin];
}

}  // namespace
