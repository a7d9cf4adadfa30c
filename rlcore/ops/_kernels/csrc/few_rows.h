// A few rows times a large weight, as in decoding. BLAS would first copy the weight into a layout of its own.
#pragma once
#include "simd.h"

namespace {

constexpr int MOST_INPUTS = 4, MOST_WEIGHTS = 3;  // their sums and operands just fill 16 registers
constexpr int WEIGHTS_FOR_ONE_INPUT = 6;
constexpr int OUTPUTS_PER_BATCH = 96;
constexpr int PREFETCH_DISTANCE = 128;  // floats

// The dot product of each of INPUTS rows with each of WEIGHTS rows, `gap` rows apart. All have `width` floats.
// Every sum has the same order whatever the block, so a result does not depend on the other rows.
template <int INPUTS, int WEIGHTS>
INLINE void dot_block(const float* input, const float* weight, int64_t gap, int64_t width, float* out,
                      int64_t out_stride) {
  Floats sums[INPUTS][WEIGHTS] = {};
  int64_t i = 0;
  for (; i + LANES <= width; i += LANES) {
    Floats weights[WEIGHTS];
    for (int w = 0; w < WEIGHTS; w++) {
      prefetch<LANES>(weight + w * gap * width + i, PREFETCH_DISTANCE);
      weights[w] = read<Floats>(weight + w * gap * width + i);
    }
    for (int x = 0; x < INPUTS; x++) {
      const Floats values = read<Floats>(input + x * width + i);
      for (int w = 0; w < WEIGHTS; w++) sums[x][w] += values * weights[w];
    }
  }
  for (int x = 0; x < INPUTS; x++) {
    for (int w = 0; w < WEIGHTS; w++) {
      float total = add_lanes(sums[x][w]);
      for (int64_t j = i; j < width; j++) total += input[x * width + j] * weight[w * gap * width + j];
      out[x * out_stride + w * gap] = total;
    }
  }
}

// All inputs times `outputs` rows of the weight, of which WEIGHTS at a time stay in the first-level cache.
// Those come from separate parts of it, since one core reads several streams from memory faster than one.
template <int WEIGHTS>
void dot_rows(const float* input, int64_t rows, const float* weight, int64_t outputs, int64_t width, float* out,
              int64_t out_stride) {
  const int64_t gap = outputs / WEIGHTS, done = gap * WEIGHTS;
  for (int64_t i = 0; i < gap; i++) {
    int64_t row = 0;
    if constexpr (WEIGHTS <= MOST_WEIGHTS)
      for (; row + MOST_INPUTS <= rows; row += MOST_INPUTS)
        dot_block<MOST_INPUTS, WEIGHTS>(input + row * width, weight + i * width, gap, width,
                                        out + row * out_stride + i, out_stride);
    for (; row < rows; row++)
      dot_block<1, WEIGHTS>(input + row * width, weight + i * width, gap, width, out + row * out_stride + i,
                            out_stride);
  }
  if constexpr (WEIGHTS > 1)
    dot_rows<1>(input, rows, weight + done * width, outputs - done, width, out + done, out_stride);
}

}  // namespace
