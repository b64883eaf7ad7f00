// This file holds the one matrix product that the forward pass and both halves of the backward pass use.
#pragma once

#include "simd.h"

// The product keeps a block of its result in registers. The build defines how many vectors wide it is.
constexpr int kBlockRows = 6, kBlockVectors = BLOCK_VECTORS;

// A wide layer is multiplied in pieces, so that a piece of A stays in the L2 cache and one of B in L1.
constexpr Index kCachedRows = 11 * kBlockRows;
constexpr Index kCachedDepth = smaller(288, 33 * 1024 / (kBlockVectors * sizeof(Vec)));

// A Product is `out = A * B`, or `out += A * B`, for A [rows, depth] and B [depth, vectors * kLanes].
//
// A is read one number at a time, so it may have any strides, and a transposed matrix needs no copy. The rows
// of B and of `out` are read and written in whole vectors.
struct Product {
  Index rows, depth, vectors;
  const float* a;
  Index a_row_stride, a_depth_stride;
  const float* b;
  Index b_stride;
  float* out;
  Index out_stride;
  bool adds;

  Product rows_from(Index first, Index most) const {
    Product piece = *this;
    piece.rows = smaller(most, rows - first);
    piece.a += first * a_row_stride;
    piece.out += first * out_stride;
    return piece;
  }

  Product depth_from(Index first, Index most) const {
    Product piece = *this;
    piece.depth = smaller(most, depth - first);
    piece.a += first * a_depth_stride;
    piece.b += first * b_stride;
    piece.adds |= first > 0;
    return piece;
  }
};

// Computes blocks of kRows by kVectors down the result, from `row` on. Returns the first row that is left.
template <int kRows, int kVectors>
[[gnu::noinline]] Index multiply_blocks(const Product& product, Index row, Index vector) {
  const Product p = product;  // a copy, which no store can change
  for (; row + kRows <= p.rows; row += kRows) {
    Vec sums[kRows][kVectors] = {};
    const float* a = p.a + row * p.a_row_stride;
    const float* b = p.b + vector * kLanes;
    for (Index left = p.depth; left > 0; --left, a += p.a_depth_stride, b += p.b_stride) {
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) sums[i][v] += a[i * p.a_row_stride] * load(b + v * kLanes);
      }
    }
    float* out = p.out + row * p.out_stride + vector * kLanes;
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i, out += p.out_stride) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        store(out + v * kLanes, p.adds ? load(out + v * kLanes) + sums[i][v] : sums[i][v]);
      }
    }
  }
  return row;
}

// Computes the result from `vector` on, in blocks that are as large as what is left allows.
template <int kVectors>
void multiply_columns(const Product& p, Index vector) {
  for (; vector + kVectors <= p.vectors; vector += kVectors) {
    Index row = multiply_blocks<kBlockRows, kVectors>(p, 0, vector);
    if (p.rows - row == 5) row = multiply_blocks<5, kVectors>(p, row, vector);
    if (p.rows - row >= 4) row = multiply_blocks<4, kVectors>(p, row, vector);
    if (p.rows - row >= 2) row = multiply_blocks<2, kVectors>(p, row, vector);
    if (p.rows - row >= 1) multiply_blocks<1, kVectors>(p, row, vector);
  }
  if constexpr (kVectors > 1) multiply_columns<kVectors / 2>(p, vector);
}

[[gnu::noinline]] inline void multiply(const Product& p) {
  const Index depth = divide_up(p.depth, divide_up(p.depth, kCachedDepth));  // in equal pieces
  for (Index k = 0; k < p.depth; k += depth) {
    for (Index row = 0; row < p.rows; row += kCachedRows) {
      multiply_columns<kBlockVectors>(p.depth_from(k, depth).rows_from(row, kCachedRows), 0);
    }
  }
}
