// The four primitives, on one contiguous row of logits. _kernels/__init__.py states what each computes.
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

// Turns raw logits into exp(z - max z).
template <bool CAPPED, int DEGREE>
struct Weigher {
  Floats peak, factor, lowest;
  float softcap;
  double unit;  // z - max z = unit * gap

  Weigher(Transform transform, float max) : softcap(transform.softcap) {
    unit = CAPPED ? transform.scale * transform.softcap : transform.scale;
    peak = CAPPED ? tanh_over(splat(max), softcap) : splat(max == -INFINITY ? 0 : max);
    factor = splat(float(unit * LOG2_E));
    lowest = -127 / factor;
  }
  INLINE Floats squash(Floats x) const { return CAPPED ? tanh_over(x, softcap) : x; }
  INLINE Floats gap(Floats squashed) const { return at_least(lowest, squashed - peak); }
  INLINE Floats weight(Floats gap) const {
    Exp2 e = split_exp2<DEGREE>(gap, factor);
    return (e.fraction * e.slope + 1) * e.power;
  }
};

// Up to one vector of columns, in order. Spare lanes repeat the first.
template <class Format>
INLINE Floats load_few(const typename Format::Raw* at, int64_t count) {
  Floats x;
  for (int i = 0; i < LANES; i++) x[i] = Format::decode(at[i < count ? i : 0]);
  return x;
}

template <class Raw, class Pick>
INLINE Raw extreme(const Raw* x, int64_t count, Pick pick) {
  typedef Raw Raws __attribute__((vector_size(sizeof(Words))));
  constexpr int WIDTH = sizeof(Raws) / sizeof(Raw);
  Raws a = x[0] + Raws{}, b = a;
  int64_t i = 0;
  for (; i + 2 * WIDTH <= count; i += 2 * WIDTH) a = pick(a, read<Raws>(x + i)), b = pick(b, read<Raws>(x + i + WIDTH));
  Raw lanes[WIDTH], best = x[0];
  a = pick(a, b);
  std::memcpy(lanes, &a, sizeof a);
  for (Raw lane : lanes) best = pick(best, lane);
  for (i = count - count % (2 * WIDTH); i < count; i++) best = pick(best, x[i]);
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

// PLAIN leaves out the floor and the moment, which plain logprobs do not need.
template <class Format, bool CAPPED, bool PLAIN>
void row_stats(const typename Format::Raw* row, int64_t columns, Transform transform, float floor, double* stats) {
  constexpr int DEGREE = PLAIN && !CAPPED ? 5 : 6;
  double max = stats[0], mass = stats[1], moment = stats[2];
  Weigher<CAPPED, DEGREE> weigher(transform, max);
  for (int64_t start = 0; start < columns; start += BLOCK) {
    const auto* x = row + start;
    int64_t count = std::min(BLOCK, columns - start), i = 0;
    if (float top = block_max<Format>(x, count); top > max) {
      if (mass != 0) {
        double shift = transform.scaled(max) - transform.scaled(top), decay = std::exp(shift);
        moment = (moment + shift * mass) * decay;
        mass *= decay;
      }
      max = top;
      weigher = {transform, top};
    }
    auto add = [&](Floats logits, Floats& masses, Floats& moments) __attribute__((always_inline)) {
      Floats gap = weigher.gap(weigher.squash(logits)), weight = weigher.weight(gap);
      if (!PLAIN) {
        weight = logits < floor ? Floats{} : weight;
        moments += weight * gap;
      }
      masses += weight;
    };
    // Short float32 sums: beside a weight of 1, a long one would lose the small weights.
    Doubles block_mass = {}, block_moment = {};
    while (i + 2 * STEP <= count) {
      Pair masses = {}, moments = {};
      for (int64_t end = std::min(count, i + 32 * STEP); i + 2 * STEP <= end; i += 2 * STEP) {
        prefetch<2 * STEP>(x + i, BLOCK);
        Pair first = Format::load(x + i), second = Format::load(x + i + STEP);
        add(first.a, masses.a, moments.a);
        add(first.b, masses.b, moments.b);
        add(second.a, masses.a, moments.a);
        add(second.b, masses.b, moments.b);
      }
      add_widened(block_mass, masses.a + masses.b);
      if (!PLAIN) add_widened(block_moment, moments.a + moments.b);
    }
    for (int j = 0; j < LANES / 2; j++) mass += block_mass[j], moment += weigher.unit * block_moment[j];
    for (; i < count; i += LANES) {
      Floats masses = {}, moments = {};
      add(load_few<Format>(x + i, count - i), masses, moments);
      for (int j = 0; j < LANES && i + j < count; j++) mass += masses[j], moment += weigher.unit * moments[j];
    }
  }
  stats[0] = max, stats[1] = mass, stats[2] = moment;
}

struct Slopes {
  float max, floor, everywhere, kept, kept_per_gap;
};

// PLAIN needs only slopes.everywhere. `out` may be `row`.
template <class Format, bool CAPPED, bool PLAIN>
void row_gradient(const typename Format::Raw* row, typename Format::Raw* out, int64_t columns, Transform transform,
                  Slopes slopes) {
  const Weigher<CAPPED, sizeof *row == 2 && PLAIN && !CAPPED ? 4 : 6> weigher(transform, slopes.max);
  const float per_gap = slopes.kept_per_gap * weigher.unit;
  auto gradient = [&](Floats logits) __attribute__((always_inline)) {
    Floats squashed = weigher.squash(logits), gap = weigher.gap(squashed), slope = splat(slopes.everywhere);
    if (!PLAIN) slope += logits < slopes.floor ? Floats{} : slopes.kept + per_gap * gap;
    if (CAPPED) slope *= 1 - squashed * squashed;
    return weigher.weight(gap) * slope;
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

template <class Format>
void row_select(const typename Format::Raw* row, int64_t columns, int64_t first_id, int64_t k, int64_t* keys) {
  constexpr int64_t SPAN = 128;
  const std::greater<int64_t> worst_first;
  std::make_heap(keys, keys + k, worst_first);
  for (int64_t start = 0; start < columns; start += SPAN) {
    int64_t count = std::min(SPAN, columns - start);
    if (ordered(block_max<Format>(row + start, count)) < keys[0] >> 32) continue;
    for (int64_t i = start; i < start + count; i++) {
      int64_t key = ordered(Format::decode(row[i])) * (int64_t(1) << 32) + (0xffffffff - (first_id + i));
      if (key <= keys[0]) continue;
      std::pop_heap(keys, keys + k, worst_first);
      keys[k - 1] = key;
      std::push_heap(keys, keys + k, worst_first);
    }
  }
}

// Without `max`, every logit weighs 1.
template <class Format, bool CAPPED>
void row_histogram(const typename Format::Raw* row, int64_t columns, Transform transform, const float* max, float low,
                   float high, int shift, int64_t* bins) {
  const Weigher<CAPPED, 6> weigher(transform, max ? *max : 0);
  int64_t partial[4][256] = {};  // neighbours often share a bin, and would wait for each other's stores
  auto add = [&](Floats logits, int lanes) {
    auto inside = (logits >= low) & (logits <= high);
    uint64_t halves[LANES / 2], any = 0;
    std::memcpy(halves, &inside, sizeof halves);
    for (uint64_t half : halves) any |= half;
    if (!any) return;
    Floats weights = max ? weigher.weight(weigher.gap(weigher.squash(logits))) * 0x1p40f : splat(1);
    weights = inside & (weights <= 0x1p41f) ? weights : Floats{};
    Words words = bits<Words>(logits + 0.f);
    Words digits = (words ^ ((0 - (words >> 31)) | 0x80000000)) >> shift & 255;
    for (int j = 0; j < lanes; j++) partial[j & 3][digits[j]] += int64_t(weights[j]);
  };
  int64_t i = 0;
  for (; i + STEP <= columns; i += STEP) {
    Pair logits = Format::load(row + i);
    add(logits.a, LANES);
    add(logits.b, LANES);
  }
  for (; i < columns; i += LANES) add(load_few<Format>(row + i, columns - i), std::min<int64_t>(LANES, columns - i));
  for (int bin = 0; bin < 256; bin++) bins[bin] += partial[0][bin] + partial[1][bin] + partial[2][bin] + partial[3][bin];
}

}  // namespace
