// Rows of a matrix in any format as floats, for the products that touch only a few of them.
#pragma once
#include <type_traits>

#include "simd.h"

// Its rows are contiguous.
struct Matrix {
  void* data;
  int64_t rows, width, row_stride, format;

  // The row itself if it is float32, or else its copy in `buffer`.
  float* floats(int64_t row, float* buffer) const {
    with_format(format, [&](auto format) {
      using Format = decltype(format);
      auto* raw = static_cast<typename Format::Raw*>(data) + row * row_stride;
      if constexpr (std::is_same_v<Format, Float32>) buffer = reinterpret_cast<float*>(raw);
      else for (int64_t i = 0; i < width; i++) buffer[i] = Format::decode(raw[i]);
    });
    return buffer;
  }

  // Takes what `floats` gave, once it has been changed.
  void write_back(int64_t row, const float* values) const {
    with_format(format, [&](auto format) {
      using Format = decltype(format);
      auto* raw = static_cast<typename Format::Raw*>(data) + row * row_stride;
      if constexpr (!std::is_same_v<Format, Float32>)
        for (int64_t i = 0; i < width; i++) raw[i] = Format::encode(values[i]);
    });
  }
};

namespace {

INLINE float dot(const float* left, const float* right, int64_t count) {
  constexpr int CHAINS = 4;  // independent sums, which hide the latency of an addition
  Floats sums[CHAINS] = {};
  int64_t i = 0;
  for (; i + CHAINS * LANES <= count; i += CHAINS * LANES)
    for (int chain = 0; chain < CHAINS; chain++)
      sums[chain] += read<Floats>(left + i + chain * LANES) * read<Floats>(right + i + chain * LANES);
  double total = add_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  for (; i < count; i++) total += double(left[i]) * right[i];
  return total;
}

}  // namespace
