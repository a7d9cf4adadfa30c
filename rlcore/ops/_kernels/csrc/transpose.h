// The transpose of a matrix of 16-bit values, which torch copies one value at a time.
#pragma once
#include <algorithm>

#include "simd.h"

namespace {

using Shorts = uint16_t __attribute__((vector_size(16)));
constexpr int SQUARE = 8;
constexpr int COLUMNS_PER_BATCH = 128;
constexpr int ROWS_AHEAD = 16;

INLINE Shorts zip_low(Shorts a, Shorts b) { return Shorts{a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3]}; }
INLINE Shorts zip_high(Shorts a, Shorts b) { return Shorts{a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]}; }

// Interleaving the upper half of the rows with the lower half, three times over, transposes 8 x 8 values.
INLINE void transpose_square(const uint16_t* in, int64_t in_stride, uint16_t* out, int64_t out_stride) {
  Shorts rows[SQUARE], zipped[SQUARE];
  for (int i = 0; i < SQUARE; i++) rows[i] = read<Shorts>(in + i * in_stride);
  for (int round = 0; round < 3; round++) {
    for (int i = 0; i < SQUARE / 2; i++) {
      zipped[2 * i] = zip_low(rows[i], rows[i + SQUARE / 2]);
      zipped[2 * i + 1] = zip_high(rows[i], rows[i + SQUARE / 2]);
    }
    for (int i = 0; i < SQUARE; i++) rows[i] = zipped[i];
  }
  for (int i = 0; i < SQUARE; i++) std::memcpy(out + i * out_stride, &rows[i], sizeof(Shorts));
}

// Up to one row of a block.
INLINE void copy_row(const uint16_t* in, int64_t count, uint16_t* out) {
  if (count == COLUMNS_PER_BATCH)
    std::memcpy(out, in, COLUMNS_PER_BATCH * sizeof *in);  // a known size needs no call
  else
    std::copy_n(in, count, out);
}

// Columns `first` to `end` of in[rows, width] become those rows of out[width, rows].
void transpose_columns(const uint16_t* in, int64_t rows, int64_t width, int64_t first, int64_t end, uint16_t* out) {
  // Rows a power of two apart compete for the same few places in the cache. So each block is copied
  // into a small buffer, whole cache lines at a time, transposed there, and copied out.
  constexpr int SIDE = COLUMNS_PER_BATCH;
  uint16_t block[SIDE * SIDE] = {}, transposed[SIDE * SIDE];
  const int64_t columns = end - first;
  for (int64_t top = 0; top < rows; top += SIDE) {
    const int64_t height = std::min<int64_t>(SIDE, rows - top);
    for (int64_t i = 0; i < height; i++) {
      const uint16_t* row = in + (top + i) * width + first;
      prefetch<SIDE>(row, ROWS_AHEAD * width);  // the processor does not foresee such strides
      copy_row(row, columns, block + i * SIDE);
    }
    for (int i = 0; i < height; i += SQUARE)
      for (int j = 0; j < columns; j += SQUARE)
        transpose_square(block + i * SIDE + j, SIDE, transposed + j * SIDE + i, SIDE);
    for (int64_t j = 0; j < columns; j++) {
      uint16_t* row = out + (first + j) * rows + top;
      prefetch<SIDE>(row, SIDE);
      copy_row(transposed + j * SIDE, height, row);
    }
  }
}

}  // namespace
