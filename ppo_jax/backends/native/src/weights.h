// The layout in which the kernels keep parameters, their gradients and Adam's moments.
//
// A matrix is cut into strips of columns, each of which is contiguous. A head has few columns, so it is kept
// transposed instead, with a row for each output. All padding is 0, and stays so, since its gradient is 0.
#pragma once

#include "buffer.h"
#include "matmul.h"
#include "network.h"
#include "threads.h"

inline Result in_strips(float* data, Index rows, Index vectors) {
  const Index stride = smaller(vectors * kLanes, kStrip);
  return {data, {stride}, rows * stride};
}

// Returns a matrix whose first element is at `data`.
inline Result packed(const Matrix& matrix, float* data) {
  if (matrix.is_head) return {data, {round_up(matrix.rows, kLanes)}};
  return in_strips(data, matrix.rows, matrix.vectors());
}

inline Result packed_transpose(const Matrix& matrix, float* all) {
  return in_strips(all + matrix.transposed_at, matrix.vectors() * kLanes, divide_up(matrix.rows, kLanes));
}

// The packed parameters, and for a backward pass their transposes.
struct Weights {
  const float *params, *transposes = nullptr;

  const float* vector(const Matrix& matrix) const { return params + matrix.at; }
  Right operator[](const Matrix& matrix) const {
    return readable(packed(matrix, const_cast<float*>(params) + matrix.at));
  }
  Right transposed(const Matrix& matrix) const {
    return readable(packed_transpose(matrix, const_cast<float*>(transposes)));
  }

 private:
  static Right readable(const Result& matrix) {
    return {matrix.data, matrix.rows.stride, matrix.strip_stride};
  }
};

// The gradient of the packed parameters from `first` on.
struct Grads {
  float* data;
  Index first;

  float* vector(const Matrix& matrix) const { return data + (matrix.at - first); }
  Result operator[](const Matrix& matrix) const { return packed(matrix, vector(matrix)); }
};

// Copies all parameters from the flat vector to the packed one, or back.
[[gnu::noinline]] inline void convert(const Network& net, float* flat, float* all, bool packs) {
  const auto move = [packs](float* in_flat, float* in_packed, Index count) {
    copy(packs ? in_flat : in_packed, count, packs ? in_packed : in_flat);
  };
  for (const Matrix& matrix : net.matrices) {
    const Result target = packed(matrix, all + matrix.at);
    float* next = flat + matrix.flat_at;
    for (Index row = 0; row < matrix.rows; ++row) {
      if (matrix.is_head) {
        for (Index column = 0; column < matrix.width; ++column) move(next++, target.at(column, 0) + row, 1);
        continue;
      }
      for (Index group = 0, vector = 0; group < matrix.groups; ++group) {
        Index left = matrix.width;
        for (; left >= kLanes; left -= kLanes, next += kLanes) move(next, target.at(row, vector++), kLanes);
        if (left) move(next, target.at(row, vector++), left);
        next += left;
      }
    }
  }
}

inline void pack(const Network& net, const float* flat, float* all) {
  clear(all, net.packed_size);
  convert(net, const_cast<float*>(flat), all, true);
}

inline void unpack(const Network& net, const float* all, float* flat) {
  convert(net, flat, const_cast<float*>(all), false);
}

// Writes the transposes of the matrices that a gradient flows back through.
inline void transpose_weights(const Network& net, const float* params, float* transposes, Threads& threads) {
  constexpr Index kRows = 64, kCost = 16;  // of a task, and of an element in multiply-adds
  for (const Matrix& matrix : net.matrices) {
    if (matrix.transposed_at < 0) continue;
    const Right source = Weights{params}[matrix];
    const Result target = packed_transpose(matrix, transposes);
    const Index rows = matrix.rows, vectors = matrix.vectors();
    threads.for_each(divide_up(rows, kRows), threads_worth(kCost * rows * vectors * kLanes), [&](Index task) {
      for (Index vector = 0; vector < vectors; ++vector) {
        for (Index row = task * kRows; row < smaller((task + 1) * kRows, rows); row += kLanes) {
          const float* from = source.at(row, vector);
          float* to = target.at(vector * kLanes, row / kLanes);
          const Index from_stride = source.row_stride, to_stride = target.rows.stride;
          copy_transposed([=](int i) { return row + i < rows ? load(from + i * from_stride) : Vec{}; },
                          [=](int i, Vec x) { store(to + i * to_stride, x); });
        }
      }
    });
  }
}
