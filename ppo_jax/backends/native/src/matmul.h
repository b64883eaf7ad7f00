// The layers' matrix product, forward and backward. `sparse.h` has one that skips zeros.
#pragma once

#include "simd.h"

// The product keeps a block of its result in registers. The build defines how many vectors wide it is.
constexpr int kBlockVectors = BLOCK_VECTORS;

// Weights are stored in strips of a block's width, so that the product reads them in the order of memory.
constexpr Index kStrip = kBlockVectors * kLanes;

// The places of a matrix's rows or columns. A table lets a convolution read patches in place.
struct Offsets {
  Index stride;
  const int32_t* table = nullptr;

  Index operator[](Index i) const { return table ? table[i] : i * stride; }
};

// The left factor is read one number at a time, so a transposed one needs no copy.
struct Left {
  const float* data;
  Offsets rows, depth;

  Left transposed() const { return {data, depth, rows}; }
};

// Returns where a vector of a row lies. In an ordinary matrix the strips follow each other.
constexpr Index vector_offset(Index vector, Index strip_stride) {
  return vector / kBlockVectors * strip_stride + vector % kBlockVectors * kLanes;
}

// The right factor is read in whole vectors.
struct Right {
  const float* data;
  Index row_stride, strip_stride = kStrip;

  const float* at(Index row, Index vector) const {
    return data + row * row_stride + vector_offset(vector, strip_stride);
  }
};

// The result is written in whole vectors. Where the product adds to it, they may overlap.
struct Result {
  float* data;
  Offsets rows;
  Index strip_stride = kStrip;
  const int32_t* columns = nullptr;  // in place of strips

  Index column(Index vector) const {
    return columns ? columns[vector * kLanes] : vector_offset(vector, strip_stride);
  }
  float* at(Index row, Index vector) const { return data + rows[row] + column(vector); }
};

// `out = a * b + bias`, or `out += a * b`, for a [rows, depth] and b [depth, vectors * kLanes].
//
// Where anything has a table, the depth of `a` must have one.
// The bits of a row of the result depend on that row of `a` alone, and not on its place among the others.
struct Product {
  Range rows;
  Index depth;
  Range vectors;  // they start on a strip
  Left a;
  Right b;
  Result out;
  bool adds;
  const float* bias = nullptr;
};

// Computes blocks of kRows by kVectors down some rows, over a range of the depth. Returns the rows left.
template <int kRows, int kVectors, bool kHasTable>
[[gnu::noinline]] Range multiply_blocks(const Product& p, Range rows, Range depth, Index vector) {
  alignas(64) static constexpr float kZeros[kStrip] = {};
  const float* const bias = p.bias && depth.first == 0 ? p.bias + vector * kLanes : kZeros;
  const bool adds = p.adds || depth.first > 0;
  const float *const b_first = p.b.at(depth.first, vector), *const b_end = p.b.at(depth.end, vector);
  const Left a = p.a;  // copies, which no store can change
  const Result out = p.out;
  const Index b_stride = p.b.row_stride;
  Index columns[kVectors];
  for (int v = 0; v < kVectors; ++v) columns[v] = kHasTable ? out.column(vector + v) : v * kLanes;
  // Without tables these run down the rows, since a thin product would spend much of its time on addresses.
  const float* a_row = a.data + rows.first * a.rows.stride;
  float* out_row = kHasTable ? out.data : out.at(rows.first, vector);

  for (; rows.size() >= kRows; rows.first += kRows) {
    Vec sums[kRows][kVectors];
    const float* lines[kRows];
#pragma GCC unroll 16
    for (int i = 0; i < kRows; ++i, a_row += a.rows.stride) {
      lines[i] = kHasTable ? a.data + a.rows[rows.first + i] : a_row;
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[i][v] = load(bias + v * kLanes);
    }
    const int32_t* table = kHasTable ? a.depth.table + depth.first : nullptr;
    Index k = depth.first * a.depth.stride;
    const float* b = b_first;
    do {
      if constexpr (kHasTable) k = *table++;
#pragma GCC unroll 16
      for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) sums[i][v] += lines[i][k] * load(b + v * kLanes);
      }
      k += a.depth.stride, b += b_stride;
    } while (b != b_end);
#pragma GCC unroll 16
    for (int i = 0; i < kRows; ++i, out_row += out.rows.stride) {
      float* line = kHasTable ? out.data + out.rows[rows.first + i] : out_row;
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        store(line + columns[v], adds ? load(line + columns[v]) + sums[i][v] : sums[i][v]);
      }
    }
  }
  return rows;
}

// Computes the result from `vector` on, in blocks that are as large as what is left allows.
template <int kVectors, bool kHasTable>
void multiply_columns(const Product& p, Range rows, Range depth, Index vector) {
  constexpr int kRows = kVectors > 1 ? 6 : 10;  // enough sums to hide the latency of a multiply-add
  for (; vector + kVectors <= p.vectors.end; vector += kVectors) {
    // Two rows alone would be slow, so the last eight are taken as two blocks of four.
    const Index kept = kRows == 6 && rows.size() > 6 && rows.size() % 6 == 2 ? 8 : 0;
    Range left{rows.first, rows.end - kept};
    if (left.size() >= kRows) left = multiply_blocks<kRows, kVectors, kHasTable>(p, left, depth, vector);
    left.end = rows.end;
    if (left.size() >= 4) left = multiply_blocks<4, kVectors, kHasTable>(p, left, depth, vector);
    if (left.size() >= 2) left = multiply_blocks<2, kVectors, kHasTable>(p, left, depth, vector);
    if (left.size() >= 1) multiply_blocks<1, kVectors, kHasTable>(p, left, depth, vector);
  }
  if constexpr (kVectors > 1) multiply_columns<kVectors / 2, kHasTable>(p, rows, depth, vector);
}

// A large product is taken in pieces, so that a piece of `a` stays in the L2 cache and one of `b` in L1.
[[gnu::noinline]] inline void multiply(const Product& p) {
  constexpr Index kCachedRows = 120, kCachedDepth = smaller(288, 33 * 1024 / (kStrip * sizeof(float)));
  const Index step = p.depth <= kCachedDepth ? p.depth : divide_up(p.depth, divide_up(p.depth, kCachedDepth));
  for (Index k = 0; k < p.depth; k += step) {
    const Range depth{k, smaller(k + step, p.depth)};
    for (Index row = p.rows.first, end; row < p.rows.end; row = end) {
      end = p.rows.end - row < kCachedRows * 3 / 2 ? p.rows.end : row + kCachedRows;
      if (p.a.depth.table) {
        multiply_columns<kBlockVectors, true>(p, {row, end}, depth, p.vectors.first);
      } else {
        multiply_columns<kBlockVectors, false>(p, {row, end}, depth, p.vectors.first);
      }
    }
  }
}
