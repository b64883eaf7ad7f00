// This file holds the layout in which the kernels work on samples, and the copies into and out of it.
//
// Samples are taken in chunks. A vector holds one feature of neighbouring samples, so layers of any width
// need no padding, weights are read straight from the flat parameters, and the loss is as vectorized as the
// rest.
#pragma once

#include "simd.h"

constexpr Index kChunkRows = 64;

// A Panel is a matrix [features, samples of a chunk].
struct Panel {
  // An odd number of cache lines spreads the features over all cache sets.
  static constexpr Index kStride = kChunkRows + 16;
  float* data;

  float* operator[](Index feature) const { return data + feature * kStride; }
  Panel from(Index feature) const { return {(*this)[feature]}; }
  Vec get(Index feature, Index row) const { return load((*this)[feature] + row); }
  void set(Index feature, Index row, Vec x) const { store((*this)[feature] + row, x); }
};

// A Chunk is up to kChunkRows samples, as their rows in the arrays that XLA passes.
struct Chunk {
  Index size;
  Index rows[kChunkRows];

  // Returns the chunk with this number when `total` rows are taken in order.
  static Chunk in_order(Index number, Index total) {
    Chunk chunk;
    chunk.size = smaller(kChunkRows, total - number * kChunkRows);
    for (Index i = 0; i < chunk.size; ++i) chunk.rows[i] = number * kChunkRows + i;
    return chunk;
  }

  // Returns the chunk with this number when the rows are those of `tiles`, which have `block` rows each.
  static Chunk of_tiles(Index number, Index total, const int32_t* tiles, Index block) {
    Chunk chunk;
    chunk.size = smaller(kChunkRows, total - number * kChunkRows);
    Index tile = number * kChunkRows / block, within = number * kChunkRows % block;
    for (Index i = 0; i < chunk.size; ++i) {
      chunk.rows[i] = tiles[tile] * block + within;
      if (++within == block) ++tile, within = 0;
    }
    return chunk;
  }

  Index vectors() const { return divide_up(size, kLanes); }

  // Copies the chunk's rows of an array [rows, width] into a panel. Lanes past the last sample become 0.
  template <class Number>
  void gather(const Number* array, Index width, Panel panel, Index first_column = 0) const {
    for (Index column = first_column; column < width; ++column) {
      float* line = panel[column];
      store(line + (vectors() - 1) * kLanes, Vec{});
      for (Index i = 0; i < size; ++i) line[i] = static_cast<float>(array[rows[i] * width + column]);
    }
  }

  // Does the same for floats, and faster where they are many.
  void gather_features(const float* array, Index width, Panel panel) const {
    Index column = 0;
    for (; column + kLanes <= width; column += kLanes) {
      for (Index first = 0; first < size; first += kLanes) {
        copy_transposed(
            [&](int i) { return first + i < size ? load(array + rows[first + i] * width + column) : Vec{}; },
            [&](int i, Vec x) { panel.set(column + i, first, x); });
      }
    }
    gather(array, width, panel, column);
  }

  // Copies a panel into the chunk's rows of an array [rows, width].
  template <class Number>
  void scatter(Panel panel, Index width, Number* array) const {
    for (Index column = 0; column < width; ++column) {
      const float* line = panel[column];
      for (Index i = 0; i < size; ++i) array[rows[i] * width + column] = static_cast<Number>(line[i]);
    }
  }
};
