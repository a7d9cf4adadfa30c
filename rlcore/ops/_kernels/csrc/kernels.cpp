// The C interface that _native.py loads: strides, threads and the choice of template.
#include <atomic>
#include <thread>
#include <type_traits>
#include <vector>

#include "divergence.h"
#include "few_rows.h"
#include "rows.h"
#include "sparse.h"
#include "transpose.h"

// Logits of shape [outer, inner, columns], with strides in elements.
struct Tile {
  void* data;
  int64_t outer, inner, columns, outer_stride, inner_stride, column_stride;
  int64_t first_id, format, threads;
  const bool* mask;
  double scale, softcap;

  // Only for one outer row, and contiguous rows.
  Matrix matrix() const { return {data, inner, columns, inner_stride, format}; }
};

namespace {

// Turns a run-time flag into a template argument, so that inner loops do not test it.
template <class Body>
void with_flag(bool flag, Body body) {
  flag ? body(std::true_type{}) : body(std::false_type{});
}

template <class Raw>
Raw* row_address(const Tile& tile, int64_t row) {
  const int64_t outer = row / tile.inner, inner = row % tile.inner;
  return static_cast<Raw*>(tile.data) + outer * tile.outer_stride + inner * tile.inner_stride;
}

template <class Work>
void run_on_threads(int threads, Work work) {
#ifdef _OPENMP
#pragma omp parallel num_threads(threads) if (threads > 1)
  work();
#else
  std::vector<std::thread> others;
  for (int i = 1; i < threads; i++) others.emplace_back(work);
  work();
  for (auto& other : others) other.join();
#endif
}

// Calls body(format, capped, row, logits), with contiguous logits, or null for a masked row.
template <class Body>
void for_each_row(const Tile& tile, Body body) {
  const int64_t rows = tile.outer * tile.inner, batch = 1 + 32768 / (tile.columns + 1);
  auto run = [&](auto format, auto capped) {
    using Raw = typename decltype(format)::Raw;
    std::atomic<int64_t> next{0};  // claimed in batches, since masks make rows unequal
    run_on_threads(rows > batch ? tile.threads : 1, [&] {
      std::vector<Raw> gathered(tile.column_stride == 1 ? 0 : tile.columns);
      for (int64_t first; (first = next.fetch_add(batch)) < rows;) {
        for (int64_t row = first; row < std::min(rows, first + batch); row++) {
          const Raw* logits = !tile.mask || tile.mask[row] ? row_address<Raw>(tile, row) : nullptr;
          if (logits && tile.column_stride != 1) {
            for (int64_t i = 0; i < tile.columns; i++) gathered[i] = logits[i * tile.column_stride];
            logits = gathered.data();
          }
          body(format, capped, row, logits);
        }
      }
    });
  };
  with_flag(tile.softcap != 0, [&](auto capped) {
    with_format(tile.format, [&](auto format) { run(format, capped); });
  });
}

// Calls body(first, end, buffers) for batches of `count` items, with three rows of floats to work in.
template <class Body>
void for_each_batch(int64_t count, int64_t batch, int64_t width, int64_t threads, Body body) {
  std::atomic<int64_t> next{0};
  run_on_threads(count > batch ? threads : 1, [&] {
    std::vector<float> buffers(3 * width);
    for (int64_t first; (first = next.fetch_add(batch)) < count;)
      body(first, std::min(count, first + batch), buffers.data());
  });
}

}  // namespace

extern "C" {

// 0 for portable code, 1 for AVX2, 2 for AVX-512.
int cpu_level() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  return 1 + (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
              __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"));
#else
  return 0;
#endif
}

void accumulate_scan(const Tile* tile, int64_t entropy, RowStats* stats, int64_t num_targets,
                     const int64_t* targets, float* target_logits, int64_t num_keys, int64_t* keys,
                     int64_t* spilled) {
  with_flag(!entropy, [&](auto softmax_only) {
    for_each_row(*tile, [&](auto format, auto capped, int64_t row, auto* logits) {
      using Format = decltype(format);
      if (!logits) return;
      row_stats<Format, decltype(capped)::value, decltype(softmax_only)::value>(
          logits, tile->columns, {tile->scale, tile->softcap}, -INFINITY, stats[row]);
      for (int64_t i = row * num_targets; i < (row + 1) * num_targets; i++) {
        const int64_t column = targets[i] - tile->first_id;
        if (column >= 0 && column < tile->columns) target_logits[i] = Format::decode(logits[column]);
      }
      if (num_keys)
        row_candidates<Format>(logits, tile->columns, tile->first_id, num_keys, keys + row * num_keys,
                               spilled[row]);
    });
  });
}

void accumulate_kept(const Tile* tile, const float* thresholds, RowStats* stats) {
  for_each_row(*tile, [&](auto format, auto capped, int64_t row, auto* logits) {
    if (!logits) return;
    row_stats<decltype(format), decltype(capped)::value, false>(
        logits, tile->columns, {tile->scale, tile->softcap}, thresholds[row], stats[row]);
  });
}

void write_gradient(const Tile* tile, const Tile* out, const Coefficients* coefficients,
                    int64_t is_softmax_only, int64_t num_targets, const int64_t* targets,
                    const float* target_grads) {
  with_flag(is_softmax_only, [&](auto softmax_only) {
    for_each_row(*tile, [&](auto format, auto capped, int64_t row, auto* logits) {
      using Format = decltype(format);
      auto* gradient = row_address<typename Format::Raw>(*out, row);
      if (!logits) {
        std::fill_n(gradient, tile->columns, 0);
        return;
      }
      // Rounding to bf16 would carry a NaN's full payload into the sign, so use the usual NaN.
      Coefficients own = coefficients[row];
      for (float* value : {&own.softmax, &own.kept, &own.entropy})
        if (*value != *value) *value = NAN;
      row_gradient<Format, decltype(capped)::value, decltype(softmax_only)::value>(
          logits, gradient, tile->columns, {tile->scale, tile->softcap}, own);
      for (int64_t i = row * num_targets; i < (row + 1) * num_targets; i++) {
        const int64_t column = targets[i] - tile->first_id;
        if (column >= 0 && column < tile->columns) gradient[column] = Format::encode(target_grads[i]);
      }
    });
  });
}

void accumulate_divergence(const Tile* p, const Tile* q, DivergenceStats* stats) {
  const int64_t width = p->columns;
  for_each_batch(p->inner, 16, width, p->threads, [&](int64_t first, int64_t end, float* buffers) {
    for (int64_t row = first; row < end; row++)
      row_divergence(p->matrix().floats(row, buffers), q->matrix().floats(row, buffers + width), width,
                     {p->scale, p->softcap}, {q->scale, q->softcap}, stats[row]);
  });
}

void write_divergence_gradient(const Tile* student, const Tile* teacher, const DivergenceCoefficients* coefficients,
                               int64_t reverse, const Matrix* out, int64_t add) {
  const int64_t width = student->columns;
  const auto row_gradient = reverse ? row_divergence_gradient<true> : row_divergence_gradient<false>;
  for_each_batch(student->inner, 16, width, student->threads, [&](int64_t first, int64_t end, float* buffers) {
    for (int64_t row = first; row < end; row++) {
      const DivergenceCoefficients own = coefficients[row];
      auto shifted = [&](const Tile* tile, float* buffer, float max_logit) {
        return ShiftedRow(tile->matrix().floats(row, buffer), width, {tile->scale, tile->softcap}, max_logit);
      };
      float* gradient = out->floats(row, buffers + 2 * width);
      if (own.weight != 0)
        row_gradient(shifted(student, buffers, own.student_max), shifted(teacher, buffers + width, own.teacher_max),
                     own, add, gradient);
      else if (!add)
        std::fill_n(gradient, width, 0);
      out->write_back(row, gradient);
    }
  });
}

void accumulate_histogram(const Tile* tile, const float* max_logits, const float* lows,
                          const float* highs, int64_t bit_shift, int64_t* bins) {
  for_each_row(*tile, [&](auto format, auto capped, int64_t row, auto* logits) {
    if (!logits) return;
    const float* max_logit = max_logits ? max_logits + row : nullptr;
    row_histogram<decltype(format), decltype(capped)::value>(
        logits, tile->columns, {tile->scale, tile->softcap}, max_logit, lows[row], highs[row],
        bit_shift, bins + 256 * row);
  });
}

void sampled_product(const Matrix* hidden, const Matrix* weight, int64_t per_row,
                     const int64_t* columns, float* products, int64_t threads) {
  const int64_t width = hidden->width;
  for_each_batch(hidden->rows, 8, width, threads, [&](int64_t first, int64_t end, float* buffers) {
    for (int64_t row = first; row < end; row++) {
      const float* state = hidden->floats(row, buffers);
      for (int64_t i = row * per_row; i < (row + 1) * per_row; i++) {
        const bool held = columns[i] >= 0 && columns[i] < weight->rows;
        products[i] = held ? dot(state, weight->floats(columns[i], buffers + width), width) : NAN;
      }
    }
  });
}

void add_sparse_product(const Matrix* total, int64_t count, const int64_t* rows, const int64_t* columns,
                        const float* values, const Matrix* right, int64_t threads) {
  const int64_t width = total->width;
  for_each_batch(count, 256, width, threads, [&](int64_t i, int64_t end, float* buffers) {
    // A row belongs to the batch that holds its first entry, so one thread sums it, in order.
    while (i > 0 && i < end && rows[i] == rows[i - 1]) i++;
    while (i < end) {
      const int64_t row = rows[i];
      float* sums = total->floats(row, buffers);
      for (; i < count && rows[i] == row; i++) {
        const float factor = values[i], *term = right->floats(columns[i], buffers + width);
        for (int64_t j = 0; j < width; j++) sums[j] += factor * term[j];
      }
      total->write_back(row, sums);
    }
  });
}

void few_rows_product(const float* input, int64_t rows, const float* weight, int64_t outputs, int64_t width,
                      float* out, int64_t threads) {
  const auto multiply = rows < MOST_INPUTS ? dot_rows<WEIGHTS_FOR_ONE_INPUT> : dot_rows<MOST_WEIGHTS>;
  for_each_batch(outputs, OUTPUTS_PER_BATCH, 0, threads, [&](int64_t first, int64_t end, float*) {
    multiply(input, rows, weight + first * width, end - first, width, out + first, outputs);
  });
}

void transpose(const uint16_t* in, int64_t rows, int64_t width, uint16_t* out, int64_t threads) {
  for_each_batch(width, COLUMNS_PER_BATCH, 0, threads,
                 [&](int64_t first, int64_t end, float*) { transpose_columns(in, rows, width, first, end, out); });
}

void rms_norm(const float* input, int64_t rows, const float* weight, int64_t width, double eps, float* out) {
  for (int64_t row = 0; row < rows; row++, input += width, out += width) {
    const float scale = 1 / std::sqrt(dot(input, input, width) / width + float(eps));
    for (int64_t i = 0; i < width; i++) out[i] = input[i] * scale * weight[i];
  }
}

}  // extern "C"
