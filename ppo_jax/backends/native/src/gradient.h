// The gradient of PPO's loss on a whole minibatch.
//
// Every sum is cut into pieces that the shapes alone decide, and the pieces are added in order. So the bits
// of a result do not depend on the number of threads.
#pragma once

#include "loss.h"

// Computes the packed gradient and the statistics of minibatches of one size.
//
// A wave is cut into parts. A task takes one part through one body, or through one encoder's convolutions,
// and has a partial gradient of its own. The actor's tasks come first, so with few threads each keeps to one
// body, and the weights stay in one core's cache.
class Gradient {
 public:
  // `shape` is any minibatch.
  [[gnu::noinline]] Gradient(const Network& net, const Samples& samples, const TrainBatch& batch,
                             const Sequences& shape, Threads& threads)
      : net_(net),
        batch_(batch),
        threads_(threads),
        wave_(net, samples, shape, true, threads),
        towers_(net.is_joint ? 1 : 2),
        slice_(larger(round_up(net.packed_size / 64, 16), 1024)),
        sums_(towers_ + net.encoders.size),
        transposes_(net.transposed_size),
        total_(net.packed_size),
        squares_(slices()) {
    // More parts let more cores work, and each costs a gradient to clear and to add.
    const Index size = wave_.capacity(), sequences = size / shape.steps;
    const Index parts = smaller(larger(smaller(divide_up(size, 128), 4), smaller(size / 512, 64)), sequences);
    Index floats = 0;
    const auto plan = [&](Range params, Index count) {
      const Sum sum{params, count, floats};
      floats += count * sum.stride();
      return sum;
    };
    for (Index tower = 0; tower < towers_; ++tower) {
      const Range params{first_body(tower).params.first, last_body(tower).params.end};
      // A large table of choices has far more parameters than arithmetic.
      const Index work = size * larger(first_body(tower).multiply_adds, last_body(tower).multiply_adds);
      sums_[tower] = plan(params, larger(smaller(parts, work / (32 * params.size())), 1));
    }
    for (Index i = 0; i < net.encoders.size; ++i) {
      const Encoder& encoder = net.encoders[i];
      Index count = 0;
      if (encoder.layers.size) {
        const Index affordable = size * encoder.multiply_adds / (256 * encoder.conv_params.size());
        count = smaller(smaller(larger(affordable, 2), divide_up(size, encoder.group)), 32);
      }
      sums_[towers_ + i] = plan(encoder.conv_params, count);
    }
    partials_.reserve(floats);
    clear(total_.data(), net.packed_size);
  }

  // Parameters are summed and updated a slice at a time.
  Index slices() const { return divide_up(net_.packed_size, slice_); }
  Range slice(Index number) const { return Range{0, net_.packed_size}.cut(number, slice_); }
  Index most_threads() const { return threads_worth(3 * wave_.capacity() * net_.packed_size); }

  // The results of `compute`.
  const float* values() const { return total_.data(); }
  const float* stats() const { return stats_; }
  float norm() const { return norm_; }

  [[gnu::noinline]] void compute(const float* params, const LossScalars& scalars,
                                 const Sequences& minibatch) {
    transpose_weights(net_, params, transposes_.data(), threads_);
    const Weights weights{params, transposes_.data()};
    for (Index number = 0; number < wave_.count(); ++number) {
      wave_.start(minibatch, number);
      for (const Body& body : net_.bodies) wave_.forward(body, weights);
      run_bodies(weights, scalars, number > 0);
      for (Index i = 0; i < net_.encoders.size; ++i) {
        if (net_.encoders[i].layers.size) run_encoder_backward(i, weights, number > 0);
      }
    }
    threads_.for_each(slices(), most_threads(), [this](Index i) { squares_[i] = add_partials(slice(i)); });
    float squares = 0;
    for (Index i = 0; i < slices(); ++i) squares += squares_[i];
    norm_ = __builtin_sqrtf(squares);
    clear(stats_, kStats);
    for (Index tower = 0; tower < towers_; ++tower) {
      for (Index part = 0; part < sums_[tower].parts; ++part) {
        for (int stat = 0; stat < kStats; ++stat) stats_[stat] += partial_stats(sums_[tower], part)[stat];
      }
    }
  }

 private:
  // The partial gradients of a range of parameters. The loss's statistics follow each.
  struct Sum {
    Range params;
    Index parts, at;

    Index stride() const { return params.size() + 16; }
  };

  const Network& net_;
  const TrainBatch batch_;
  Threads& threads_;
  Wave wave_;
  const Index towers_;  // the actor and the critic, or both as one
  const Index slice_;
  const Buffer<Sum> sums_;  // of the towers, and then of the encoders
  Buffer<float> transposes_, partials_, total_, squares_;
  float stats_[kStats], norm_ = 0;

  const Body& first_body(Index tower) const { return net_.bodies[tower]; }
  const Body& last_body(Index tower) const { return net_.is_joint ? net_.critic() : net_.bodies[tower]; }
  float* partial(const Sum& sum, Index part) const { return &partials_[sum.at + part * sum.stride()]; }
  float* partial_stats(const Sum& sum, Index part) const { return partial(sum, part) + sum.params.size(); }

  // Returns a part's gradient, which starts from 0 unless the task `adds` to an earlier wave's.
  Grads begin(const Sum& sum, Index part, bool adds) const {
    if (!adds) clear(partial(sum, part), sum.stride());
    return {partial(sum, part), sum.params.first};
  }

  void run_bodies(const Weights& weights, const LossScalars& scalars, bool adds) {
    const Sequences& all = wave_.sequences();
    const Index tasks = sums_[0].parts + (towers_ > 1 ? sums_[1].parts : 0);
    const Index work = 3 * all.samples() * (net_.actor().multiply_adds + net_.critic().multiply_adds);
    threads_.for_each(tasks, threads_worth(work), [&](Index task) {
      const Index tower = task >= sums_[0].parts, part = task - tower * sums_[0].parts;
      const Sum& sum = sums_[tower];
      const Grads grads = begin(sum, part, adds);
      const Terms terms = net_.is_joint ? kAllTerms : tower ? kCriticTerms : kActorTerms;
      each_chunk(net_, all.part(Range{0, all.count()}.piece(part, sum.parts)), [&](const Chunk& chunk) {
        ChunkLoss(net_, weights, wave_, batch_, scalars, chunk)
            .add_to(terms, grads, partial_stats(sum, part));
      });
    });
  }

  void run_encoder_backward(Index number, const Weights& weights, bool adds) {
    const Encoder& encoder = net_.encoders[number];
    const Sum& sum = sums_[towers_ + number];
    const Range images{0, wave_.sequences().samples()};
    wave_.backward_dense(encoder, weights, {total_.data(), 0}, adds);
    threads_.for_each(sum.parts, threads_worth(2 * images.size() * encoder.multiply_adds), [&](Index part) {
      wave_.backward_images(encoder, weights, images.piece(part, sum.parts), begin(sum, part, adds));
    });
  }

  // Completes a range of the total, and returns the sum of its squares.
  float add_partials(Range range) const {
    float* total = total_.data();
    for (Index i = 0; i < towers_ + net_.encoders.size; ++i) {
      const Sum& sum = sums_[i];
      const Index first = larger(range.first, sum.params.first), end = smaller(range.end, sum.params.end);
      for (Index part = 0; first < end && part < sum.parts; ++part) {
        const float* added = partial(sum, part) + (first - sum.params.first);
        for (Index k = first; k < end; k += kLanes, added += kLanes) {
          store(total + k, part ? load(total + k) + load(added) : load(added));
        }
      }
    }
    Vec squares{};
    for (Index i = range.first; i < range.end; i += kLanes) squares += load(total + i) * load(total + i);
    return sum_lanes(squares);
  }
};
