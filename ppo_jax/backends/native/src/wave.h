// The encoders' pass over a wave: the sequences whose images are encoded together.
//
// An encoder's dense layer is too large for each thread to have a gradient of its own. So all threads encode
// a wave, then take its chunks through the bodies, and then take the gradient back through the encoders.
// Without images, a whole call is one wave.
#pragma once

#include "convolutions.h"
#include "sparse.h"

// The network's inputs in the arrays that XLA passes.
struct Samples {
  const float *features, *features_end;
  Index feature_width;
  const float *memory, *memory_end;  // before each sequence
  Index memory_width;
  const bool* ended = nullptr;
  // By argument. The rows of a user's encoder are in the order of the wave's samples.
  Buffer<EncoderInput> encoder_inputs;
  float* encoder_grads[2] = {};  // of the user's encoder, for each body
};

class Wave {
 public:
  // Makes room for the largest wave of `all`.
  [[gnu::noinline]] Wave(const Network& net, const Samples& samples, const Sequences& all, bool trains,
                         Threads& threads)
      : net_(net),
        samples_(samples),
        trains_(trains),
        threads_(threads),
        count_(has_images() ? divide_up(all.count(), most_sequences(net, all.steps)) : 1),
        capacity_(divide_up(all.count(), count_) * all.steps),
        memory_(capacity_ * (trains ? net.backward_floats : net.forward_floats)),
        rows_(has_images() ? capacity_ : 0) {}

  // The number of waves, and the samples in the largest.
  Index count() const { return count_; }
  Index capacity() const { return capacity_; }
  const Sequences& sequences() const { return sequences_; }
  const Samples& samples() const { return samples_; }

  void start(const Sequences& all, Index number) {
    sequences_ = all.part(Range{0, all.count()}.piece(number, count_));
    if (has_images()) sequences_.list_rows(rows_.data());
  }

  // An encoder's output and its gradient, with a row for each of the wave's samples in order of time.
  Rows output(const Encoder& encoder) const {
    if (encoder.layers.size) return values(encoder.output);
    const void* given = samples_.encoder_inputs[encoder.argument].data;
    return {static_cast<float*>(const_cast<void*>(given)), encoder.output.width};
  }
  Rows output_grad(const Encoder& encoder) const {
    if (encoder.layers.size) return grad(encoder.output);
    return {samples_.encoder_grads[encoder.argument], encoder.output.width};
  }

  void forward(const Body& body, const Weights& weights) const {
    for (Index i = body.encoders.first; i < body.encoders.end; ++i) {
      if (net_.encoders[i].layers.size) forward(net_.encoders[i], weights);
    }
  }

  // Sets or `adds` to the dense layer's gradient in `total`, and takes the gradient back to the last map.
  [[gnu::noinline]] void backward_dense(const Encoder& encoder, const Weights& weights, const Grads& total,
                                        bool adds) const {
    const Matrix &kernel = encoder.dense[0], &bias = encoder.dense[1];
    const Index size = sequences_.samples(), vectors = kernel.vectors();
    const Rows y = values(encoder.output), g = grad(encoder.output);
    if (!adds) clear(total.vector(bias), vectors * kLanes);
    add_column_sums(size, vectors, total.vector(bias), [=](Index row, Index v) {
      const Vec passed = y.get(row, v) > 0.0f ? g.get(row, v) : Vec{};
      g.set(row, v, passed);
      return passed;
    });
    const Left inputs = values(encoder.flat).left().transposed();
    share({{0, kernel.rows}, size, {0, vectors}, inputs, g.right(), total[kernel], adds});
    share({{0, size},
           kernel.width,
           {0, encoder.flat.vectors()},
           g.left(),
           weights.transposed(kernel),
           grad(encoder.flat).result(),
           false});
  }

  // Takes some of the wave's images back through the convolutions, on the calling thread.
  void backward_images(const Encoder& encoder, const Weights& weights, Range images,
                       const Grads& grads) const {
    const Index groups = divide_up(images.size(), encoder.group);
    for (Index i = 0; i < groups; ++i) {
      const Range range = images.piece(i, groups);
      group(encoder, weights, range).backward(images_from(encoder, range.first), grads);
    }
  }

 private:
  const Network& net_;
  const Samples& samples_;
  const bool trains_;
  Threads& threads_;
  const Index count_, capacity_;
  const Buffer<float> memory_;
  const Buffer<Index> rows_;
  Sequences sequences_{};

  // A wave has enough samples to pay for reading the dense layer, unless their maps would fill the memory.
  static Index most_sequences(const Network& net, Index steps) {
    constexpr Index kSamples = 256, kSequences = 8, kFloats = 32 << 20;
    const Index fitting = larger(kFloats / net.backward_floats, 8) / steps;
    return larger(smaller(larger(kSamples / steps, kSequences), fitting), 1);
  }

  bool has_images() const { return net_.forward_floats > 0; }
  Rows values(const Tensor& tensor) const { return {&memory_[tensor.at * capacity_], tensor.stride}; }
  Rows grad(const Tensor& tensor) const { return {&memory_[tensor.grad_at * capacity_], tensor.stride}; }

  Images images_from(const Encoder& encoder, Index first) const {
    return {samples_.encoder_inputs[encoder.argument], &rows_[first]};
  }
  ImageGroup group(const Encoder& encoder, const Weights& weights, Range images) const {
    return ImageGroup(encoder, weights, memory_.data(), capacity_, images, trains_);
  }

  [[gnu::noinline]] void forward(const Encoder& encoder, const Weights& weights) const {
    const Index size = sequences_.samples(), groups = divide_up(size, encoder.group);
    threads_.for_each(groups, threads_worth(size * encoder.multiply_adds), [&](Index i) {
      const Range range = Range{0, size}.piece(i, groups);
      group(encoder, weights, range).forward(images_from(encoder, range.first));
    });
    const Matrix &kernel = encoder.dense[0], &bias = encoder.dense[1];
    share({{0, size},
           kernel.rows,
           {0, kernel.vectors()},
           values(encoder.flat).left(),
           weights[kernel],
           values(encoder.output).result(),
           false,
           weights.vector(bias)},
          true);
  }

  // Shares the tiles of a dense layer's product among the threads, with a ReLU on each if `rectifies`.
  // Its left factor has always come through a ReLU: the last map, or the gradient of the layer's sums.
  [[gnu::noinline]] void share(const Product& whole, bool rectifies = false) const {
    constexpr Index kVectors = 128 / kLanes;
    const Index rows = whole.rows.end, vectors = whole.vectors.end, across = divide_up(vectors, kVectors);
    // No sum crosses a tile, so their size may follow the threads. A tall one reads the weights least often.
    const Index height = smaller(round_up(divide_up(rows * across, threads_.count()), 16), 128);
    const Index work = rows * whole.depth * vectors * kLanes;
    threads_.for_each(divide_up(rows, height) * across, threads_worth(work), [&](Index task) {
      Product p = whole;
      p.rows = Range{0, rows}.cut(task / across, height);
      p.vectors = Range{0, vectors}.cut(task % across, kVectors);
      multiply_sparse(p);
      if (!rectifies) return;
      const Rows y{p.out.at(p.rows.first, p.vectors.first), p.out.rows.stride};
      each_vector(p.rows.size(), p.vectors.size(),
                  [=](Index row, Index v) { y.set(row, v, relu(y.get(row, v))); });
    });
  }
};
