// The memory in which a thread works on samples, and the copies into and out of it.
//
// Samples are taken in chunks of whole sequences, small enough to stay in the cache. Without a memory a
// sequence is one step. Layers hold a row for each sample. The heads' outputs and the loss are few numbers
// for each sample, so they are held as panels, in which a vector holds one number of neighbouring samples.
#pragma once

#include "buffer.h"
#include "matmul.h"
#include "network.h"

// Some of the sequences in the arrays that XLA passes, which are [tiles, steps, block, ...].
struct Sequences {
  Range range;  // counted through `tiles`
  Index steps = 1, block = 1;
  const int32_t* tiles = nullptr;  // null for all, in order

  Index count() const { return range.size(); }
  Index samples() const { return count() * steps; }
  Sequences part(Range within) const {
    return {{range.first + within.first, range.first + within.end}, steps, block, tiles};
  }

  // Writes the row of each sample in those arrays, in order of time.
  [[gnu::noinline]] void list_rows(Index* rows) const {
    const Index sequences = count();
    for (Index i = 0, tile = range.first / block, within = range.first % block; i < sequences; ++i) {
      rows[i] = (tiles ? tiles[tile] : tile) * steps * block + within;
      if (++within == block) ++tile, within = 0;
    }
    for (Index i = sequences; i < sequences * steps; ++i) rows[i] = rows[i - sequences] + block;
  }

  // Returns the row in an array [tiles, block, ...] of the sequence that starts in this row.
  Index start_of(Index row) const { return row / (steps * block) * block + row % block; }
};

// A matrix with a row for each sample.
struct Rows {
  float* data;
  Index stride;

  float* operator[](Index row) const { return data + row * stride; }
  Rows from(Index row) const { return {(*this)[row], stride}; }
  Vec get(Index row, Index vector) const { return load((*this)[row] + vector * kLanes); }
  void set(Index row, Index vector, Vec x) const { store((*this)[row] + vector * kLanes, x); }

  Left left() const { return {data, {stride}, {1}}; }
  Right right() const { return {data, stride}; }
  Result result() const { return {data, {stride}}; }
};

// A matrix with a column for each sample.
struct Panel {
  float* data;
  Index stride;

  float* operator[](Index line) const { return data + line * stride; }
  Panel from(Index line) const { return {(*this)[line], stride}; }
  Vec get(Index line, Index row) const { return load((*this)[line] + row); }
  void set(Index line, Index row, Vec x) const { store((*this)[line] + row, x); }
};

// Some sequences, and the calling thread's memory for them, which it keeps between calls.
class Chunk {
 public:
  const Sequences sequences;
  const Index size;  // in samples

  [[gnu::noinline]] Chunk(const Network& net, Sequences taken)
      : sequences(taken),
        size(taken.samples()),
        // An odd number of cache lines spreads a panel's lines over all cache sets.
        capacity_(round_up(size + (net.actor().memory.size ? taken.count() : 0), 16) | 16) {
    static thread_local Buffer<float> memory;
    static thread_local Buffer<Index> rows;
    memory_ = memory.reserve(net.chunk_floats * capacity_), rows_ = rows.reserve(size);
    taken.list_rows(rows_);
  }

  // Returns a sample's row in the arrays that XLA passes.
  Index row(Index sample) const { return rows_[sample]; }

  Rows values(const Tensor& tensor) const { return {memory_ + tensor.at * capacity_, tensor.stride}; }
  Rows grad(const Tensor& tensor) const { return {memory_ + tensor.grad_at * capacity_, tensor.stride}; }
  Panel panel(Index at) const { return {memory_ + at * capacity_, capacity_}; }

  // Copies the chunk's rows of an array [rows, width] into a panel. Lanes past the last sample become 0.
  template <class Number>
  [[gnu::noinline]] void gather(const Number* array, Index width, Panel panel) const {
    for (Index column = 0; column < width; ++column) {
      float* line = panel[column];
      store(line + round_up(size, kLanes) - kLanes, Vec{});
      for (Index i = 0; i < size; ++i) line[i] = static_cast<float>(array[rows_[i] * width + column]);
    }
  }

  // Copies a panel into the chunk's rows of an array [rows, width].
  template <class Number>
  [[gnu::noinline]] void scatter(Panel panel, Index width, Number* array) const {
    for (Index column = 0; column < width; ++column) {
      const float* line = panel[column];
      for (Index i = 0; i < size; ++i) array[rows_[i] * width + column] = static_cast<Number>(line[i]);
    }
  }

 private:
  const Index capacity_;
  float* memory_;
  Index* rows_;
};

// Copies `width` floats, and fills the last vector with zeros. The source can be read up to `end`.
inline void copy_padded(const float* source, const float* end, Index width, float* target) {
  Index i = 0;
  for (; i + kLanes <= width; i += kLanes) store(target + i, load(source + i));
  if (i == width) return;
  if (end - source >= i + kLanes) return store(target + i, first_lanes(load(source + i), width - i));
  store(target + i, Vec{});
  copy(source + i, width - i, target + i);
}
