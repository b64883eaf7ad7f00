// The matrix product whose left factor has come through a ReLU, and so is mostly zeros.
//
// It skips them. That takes under half the time of `multiply` where a quarter of the numbers are not 0, as
// much at two thirds, and 1.3 times as much where none is 0. Each sum is one chain in the order of the depth,
// so its bits depend on its own row of the left factor alone.
#pragma once

#include "matmul.h"

// A piece of the depth has a bit for each place, and its rows of `b` stay in the L1 cache.
using Places = uint64_t;
constexpr Index kPlaces = 64, kHalfPlaces = kPlaces / 2;

using BitsVec = uint32_t __attribute__((vector_size(sizeof(Vec))));

template <int kBit = kLanes / 2>
inline uint32_t join_lanes(BitsVec bits) {
  bits |= (BitsVec)flip_lane_bit<kBit>((Vec)bits, EachLane{});
  if constexpr (kBit > 1) return join_lanes<kBit / 2>(bits);
  return bits[0];
}

// Finds where each of some rows of `a` is not 0, in a piece of the depth. `a` is read in whole vectors.
[[gnu::noinline]] inline void find_places(const Left& a, Range rows, Range depth, Places* places) {
  const auto bits_at = [](const float* x, BitsVec bits) { return load(x) != 0.0f ? bits : BitsVec{}; };
  const BitsVec ones = BitsVec{} + 1, by_lane = ones << (BitsVec)lane_numbers(EachLane{});
  std::memset(places, 0, rows.size() * sizeof(Places));
  for (Index shift = 0; shift < depth.size(); shift += kHalfPlaces) {
    const Index count = smaller(depth.size() - shift, kHalfPlaces);
    const float* first = a.data + a.depth[depth.first + shift];
    if (a.depth.stride == 1) {
      for (Index row = rows.first; row < rows.end; ++row) {
        BitsVec bits{};
        for (int k = 0; k < count; k += kLanes)
          bits |= bits_at(first + row * a.rows.stride + k, by_lane << k);
        places[row - rows.first] |= Places{join_lanes(bits)} << shift;
      }
    } else {
      for (Index row = rows.first; row < rows.end; row += kLanes) {
        BitsVec bits{};
        for (int k = 0; k < count; ++k) bits |= bits_at(first + k * a.depth.stride + row, ones << k);
        for (int i = 0; i < kLanes; ++i) places[row - rows.first + i] |= Places{bits[i]} << shift;
      }
    }
  }
}

// Computes the result from `vector` on, for some rows and the piece of the depth that starts at `depth`.
template <int kVectors>
[[gnu::noinline]] void multiply_places(const Product& p, Range rows, Index depth, const Places* places,
                                       Index vector) {
  alignas(64) static constexpr float kZeros[kVectors * kLanes] = {};
  const bool adds = p.adds || depth > 0;
  const Index a_stride = p.a.depth.stride, b_stride = p.b.row_stride, b_strip = p.b.strip_stride;
  const Index out_stride = p.out.rows.stride, out_strip = p.out.strip_stride;
  for (; vector + kVectors <= p.vectors.end; vector += kVectors) {
    const float *const bias = p.bias ? p.bias + vector * kLanes : kZeros, *const b = p.b.at(depth, vector);
    const float* a = p.a.data + p.a.rows[rows.first] + depth * a_stride;
    float* out = p.out.at(rows.first, vector);
    for (Index i = 0; i < rows.size(); ++i, a += p.a.rows.stride, out += out_stride) {
      if (adds && !places[i]) continue;
      Vec sums[kVectors];
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v)
        sums[v] = load(adds ? out + vector_offset(v, out_strip) : bias + v * kLanes);
      for (Places left = places[i]; left; left &= left - 1) {
        const Index k = __builtin_ctzll(left);
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v)
          sums[v] += a[k * a_stride] * load(b + k * b_stride + vector_offset(v, b_strip));
      }
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) store(out + vector_offset(v, out_strip), sums[v]);
    }
  }
  if constexpr (kVectors > 1) multiply_places<1>(p, rows, depth, places, vector);
}

// Does `multiply`, for factors without tables. Along `a`'s axis of stride 1, the product has whole vectors.
[[gnu::noinline]] inline void multiply_sparse(const Product& p) {
  constexpr Index kRows = 128;
  Places places[kRows];
  for (Index piece = 0; piece < divide_up(p.rows.size(), kRows); ++piece) {
    const Range rows = p.rows.cut(piece, kRows);
    for (Index k = 0; k < p.depth; k += kPlaces) {
      find_places(p.a, rows, {k, smaller(k + kPlaces, p.depth)}, places);
      multiply_places<8>(p, rows, k, places, p.vectors.first);
    }
  }
}
