// Vectors, number formats and exp2. One source serves every instruction set through GCC's vector extensions.
#pragma once
#include <cmath>
#include <cstdint>
#include <cstring>
#if defined(__SSE2__)
#include <immintrin.h>
#endif

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#define INLINE inline __attribute__((always_inline))

namespace {

using Floats = float __attribute__((vector_size(4 * LANES)));
using Doubles = double __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));

// Values move two vectors at a time, which is one vector of a 16-bit format.
constexpr int STEP = 2 * LANES;
struct Pair {
  Floats a, b;
};

template <class To, class From>
INLINE To bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
INLINE T read(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

INLINE Floats splat(float value) { return value - Floats{}; }

// max(bound, x), keeping a NaN in x.
INLINE Floats at_least(Floats bound, Floats x) {
#if LANES == 16 && defined(__AVX512F__)
  return _mm512_max_ps(bound, x);
#elif LANES == 8 && defined(__AVX2__)
  return _mm256_max_ps(bound, x);
#elif LANES == 4 && defined(__SSE2__)
  return _mm_max_ps(bound, x);
#else
  return bound > x ? bound : x;
#endif
}

// Whether a comparison holds in any lane.
template <class Comparison>
INLINE bool any(Comparison comparison) {
  uint64_t pairs[LANES / 2], found = 0;
  std::memcpy(pairs, &comparison, sizeof pairs);
  for (uint64_t pair : pairs) found |= pair;
  return found;
}

INLINE float add_lanes(Floats x) {
  using Quarter = float __attribute__((vector_size(16)));
  Quarter parts[LANES / 4], sum = {};
  std::memcpy(parts, &x, sizeof x);
  for (Quarter part : parts) sum += part;
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

INLINE void add_widened(Doubles& sum, Floats x) {
  using Half = float __attribute__((vector_size(2 * LANES)));
  Half halves[2];
  std::memcpy(halves, &x, sizeof x);
  sum += __builtin_convertvector(halves[0] + halves[1], Doubles);
}

// COUNT values, `distance` values ahead. The address may lie past the end, so it is never formed as a pointer sum.
template <int COUNT, class T>
INLINE void prefetch(const T* at, int64_t distance) {
  for (size_t byte = 0; byte < COUNT * sizeof(T); byte += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(at) + distance * sizeof(T) + byte));
}

struct Float32 {
  using Raw = int32_t;
  static INLINE float decode(Raw raw) { return bits<float>(raw); }
  static INLINE Raw encode(float value) { return bits<Raw>(value); }
  static INLINE Pair load(const Raw* at) { return {read<Floats>(at), read<Floats>(at + LANES)}; }
  static INLINE void store(Raw* at, Pair x) {
    std::memcpy(at, &x.a, sizeof x.a);
    std::memcpy(at + LANES, &x.b, sizeof x.b);
  }
};

// A pair holds the even and the odd columns, which needs no shuffle. Ties round away from zero.
struct BFloat16 {
  using Raw = int16_t;
  static INLINE float decode(Raw raw) { return bits<float>(uint32_t(uint16_t(raw)) << 16); }
  static INLINE Raw encode(float value) {
    return value != value ? 0x7fc0 : Raw((bits<uint32_t>(value) + 0x8000) >> 16);
  }
  static INLINE Pair load(const Raw* at) {
    Words words = read<Words>(at);
    return {bits<Floats>(words << 16), bits<Floats>(words & 0xffff0000)};
  }
  static INLINE void store(Raw* at, Pair x) {
    Words words = (bits<Words>(x.a) + 0x8000) >> 16 | ((bits<Words>(x.b) + 0x8000) & 0xffff0000);
    std::memcpy(at, &words, sizeof words);
  }
};

struct Float16 {
  using Raw = int16_t;
  static INLINE float decode(Raw raw) {
    uint32_t sign = uint32_t(raw & 0x8000) << 16, magnitude = uint32_t(raw & 0x7fff) << 13;
    bool finite = (raw & 0x7c00) != 0x7c00;
    uint32_t word = finite ? bits<uint32_t>(bits<float>(magnitude) * 0x1p112f) : magnitude | 0x7f800000;
    return bits<float>(sign | word);
  }
  static INLINE Raw encode(float value) {
    uint32_t sign = bits<uint32_t>(value) >> 16 & 0x8000;
    float size = std::fabs(value);
    if (!(size < 65520.f)) return Raw(sign | (size != size ? 0x7e00 : 0x7c00));
    if (size < 0x1p-14f) return Raw(sign | uint32_t(std::lrint(size * 0x1p24f)));
    uint32_t word = bits<uint32_t>(size) - (112u << 23);
    return Raw(sign | (word + 0xfff + (word >> 13 & 1)) >> 13);
  }
  static INLINE Pair load(const Raw* at) {
    Pair x;
#if defined(__F16C__)
    for (int i = 0; i < STEP; i += 8) {
      __m256 eight = _mm256_cvtph_ps(read<__m128i>(at + i));
      std::memcpy(reinterpret_cast<char*>(&x) + 4 * i, &eight, sizeof eight);
    }
#else
    for (int i = 0; i < LANES; i++) x.a[i] = decode(at[i]), x.b[i] = decode(at[LANES + i]);
#endif
    return x;
  }
  static INLINE void store(Raw* at, Pair x) {
#if defined(__F16C__)
    for (int i = 0; i < STEP; i += 8) {
      __m128i eight = _mm256_cvtps_ph(read<__m256>(reinterpret_cast<char*>(&x) + 4 * i), _MM_FROUND_TO_NEAREST_INT);
      std::memcpy(at + i, &eight, sizeof eight);
    }
#else
    for (int i = 0; i < LANES; i++) at[i] = encode(x.a[i]), at[LANES + i] = encode(x.b[i]);
#endif
  }
};

// Numbered as `_FORMATS` in _native.py.
template <class Body>
void with_format(int64_t format, Body body) {
  if (format == 0) body(Float32{});
  else if (format == 1) body(BFloat16{});
  else body(Float16{});
}

// 2^(x * factor) = power * (1 + fraction * polynomial), for x * factor in [-127, 127].
// At -127, power is exactly 0.
struct Exp2 {
  Floats power, fraction, polynomial;
};

// Minimax fits on [-1/2, 1/2] with a relative error of 3e-6, 9e-8 and 1e-8 at degree 4, 5 and 6.
template <int DEGREE>
INLINE Exp2 split_exp2(Floats x, Floats factor) {
  constexpr float ROUNDER = 0x1.8p23f + 127;  // leaves the biased exponent in the low bits of a sum
  Floats shifted = x * factor + ROUNDER;
  Floats f = x * factor - (shifted - ROUNDER), polynomial;
  if (DEGREE == 4) {
    polynomial = ((9.582853221e-03f * f + 5.590642621e-02f) * f + 2.402409862e-01f) * f + 6.931241932e-01f;
  } else if (DEGREE == 5) {
    polynomial = (1.326472721e-03f * f + 9.671512813e-03f) * f + 5.550733745e-02f;
    polynomial = (polynomial * f + 2.402224208e-01f) * f + 6.931469776e-01f;
  } else {
    polynomial = ((1.540351273e-04f * f + 1.339073565e-03f) * f + 9.618237495e-03f) * f + 5.550357433e-02f;
    polynomial = (polynomial * f + 2.402264979e-01f) * f + 6.931471879e-01f;
  }
  return {bits<Floats>(bits<Words>(shifted) << 23), f, polynomial};
}

constexpr double LOG2_E = 1.4426950408889634;

// tanh(x / cap), from expm1 so that small arguments keep their relative precision.
INLINE Floats tanh_over(Floats x, float cap) {
  Words sign = bits<Words>(x) & 0x80000000;
  Floats minus_size = at_least(splat(-20 * cap), bits<Floats>(bits<Words>(x) | 0x80000000));
  Exp2 e = split_exp2<6>(minus_size, splat(float(2 * LOG2_E / cap)));
  Floats expm1 = e.power * (e.fraction * e.polynomial) + (e.power - 1);
  return bits<Floats>((bits<Words>(expm1 / (expm1 + 2)) & 0x7fffffff) | sign);
}

}  // namespace
