// This file holds the gradient of a whole minibatch, and the epochs of `algo/epochs.py` with Adam.
//
// Every sum is cut into pieces that the shapes alone decide, and the pieces are added in order. So the bits
// of a result do not depend on the number of threads.
#pragma once

#include "loss.h"
#include "threads.h"

// Hyperparams are the traced scalars of an update, in the order in which `backend.py` stacks them.
struct Hyperparams {
  float clip, entropy_coef, value_coef;
  float value_clip;  // 0 where it is off
  float learning_rate, max_grad_norm;
  float kl_limit;  // infinite where an update never stops early
  float beta1, one_less_beta1, beta2, one_less_beta2, epsilon;
};

// A Minibatch is the tiles that a gradient is taken on, as in `algo/minibatches.py`.
struct Minibatch {
  const int32_t* tiles;
  float advantage_mean, advantage_factor, active_factor;
};

// A Gradient computes the gradient and the statistics of minibatches of one size.
//
// The minibatch is cut into parts. A task takes one part through one body, and has a partial gradient of its
// own. The actor's tasks come first, as its parameters do, so with few threads each keeps to one body, and
// the weights stay in one core's cache.
class Gradient {
 public:
  static constexpr Index kSlice = 1024;  // the parameters that one task sums, or updates

  Gradient(const Network& net, const TrainBatch& samples, Index tiles, Index block, Threads& threads)
      : net_(net),
        samples_(samples),
        threads_(threads),
        block_(block),
        rows_(tiles * block),
        chunks_(divide_up(rows_, kChunkRows)),
        // More parts let more cores work, and each costs a gradient to clear and to add.
        parts_(larger(smaller(divide_up(chunks_, 2), 4), smaller(chunks_ / 8, 64))),
        tasks_(net.shared ? parts_ : 2 * parts_),
        stats_at_(round_up(net.params, 16) + 16),  // past what `add_dense_gradient` may touch
        size_(stats_at_ + 16),
        partials_(tasks_ * size_),
        total_(size_),
        squares_(slices()) {}

  Index slices() const { return divide_up(net_.params, kSlice); }
  Index most_threads() const { return threads_worth(3 * rows_ * net_.params); }

  // The results of `compute`. The gradient is followed by zeros up to a whole vector.
  const float* values() const { return total_.data(); }
  const float* stats() const { return total_.data() + stats_at_; }
  float norm() const { return norm_; }

  void compute(const float* params, const Hyperparams& c, const Minibatch& minibatch) {
    const LossScalars scalars{c.clip,
                              c.entropy_coef,
                              c.value_coef,
                              c.value_clip,
                              minibatch.advantage_mean,
                              minibatch.advantage_factor,
                              minibatch.active_factor / static_cast<float>(rows_)};
    threads_.for_each(tasks_, most_threads(), [&](Index task) {
      for (Index slice = 0; slice < slices(); ++slice) clear(task, parameters_in(slice));
      clear(task, {stats_at_, size_});
      const Index part = task % parts_;
      for (Index number = chunks_ * part / parts_; number < chunks_ * (part + 1) / parts_; ++number) {
        const Chunk chunk = Chunk::of_tiles(number, rows_, minibatch.tiles, block_);
        const ChunkLoss loss(net_, params, samples_, scalars, chunk);
        loss.add_to(terms(task), partial(task), partial(task) + stats_at_);
      }
    });
    threads_.for_each(slices(), most_threads(),
                      [this](Index slice) { squares_.data()[slice] = add_partials(parameters_in(slice)); });
    add_partials({stats_at_, size_});
    float squares = 0;
    for (Index slice = 0; slice < slices(); ++slice) squares += squares_.data()[slice];
    norm_ = __builtin_sqrtf(squares);
  }

 private:
  struct Range {
    Index first, end;
  };

  const Network& net_;
  const TrainBatch samples_;
  Threads& threads_;
  const Index block_, rows_, chunks_, parts_, tasks_, stats_at_, size_;
  Floats partials_, total_, squares_;
  float norm_ = 0;

  float* partial(Index task) const { return partials_.data() + task * size_; }
  Terms terms(Index task) const {
    return net_.shared ? kAllTerms : task < parts_ ? kActorTerms : kCriticTerms;
  }

  Range parameters_in(Index slice) const {
    return {slice * kSlice, smaller((slice + 1) * kSlice, round_up(net_.params, 16))};
  }

  // Returns whether a task has anything to add to a range. The rest of its partial gradient is never read.
  bool adds_to(Index task, Range range) const {
    if (terms(task) == kActorTerms) return range.first < net_.critic_at() || range.end > net_.log_std_at;
    return terms(task) == kAllTerms || range.end > net_.critic_at();
  }

  void clear(Index task, Range range) const {
    if (!adds_to(task, range)) return;
    std::memset(partial(task) + range.first, 0, (range.end - range.first) * sizeof(float));
  }

  // Sets a range of the total, and returns the sum of its squares.
  float add_partials(Range range) const {
    const auto [first, end] = range;
    float* total = total_.data();
    std::memset(total + first, 0, (end - first) * sizeof(float));
    for (Index task = 0; task < tasks_; ++task) {
      if (!adds_to(task, range)) continue;
      const float* added = partial(task);
      for (Index i = first; i < end; i += kLanes) store(total + i, load(total + i) + load(added + i));
    }
    Vec squares{};
    for (Index i = first; i < end; i += kLanes) squares += load(total + i) * load(total + i);
    return sum_lanes(squares);
  }
};

// An Adam is the parameters and Adam's state during an update. Its arrays are padded to whole vectors.
class Adam {
 public:
  Adam(Index size, const float* params, const float* mu, const float* nu, int32_t count)
      : size_(size), padded_(round_up(size, 16)), memory_(3 * padded_), count_(count) {
    std::memset(memory_.data(), 0, 3 * padded_ * sizeof(float));
    const float* sources[] = {params, mu, nu};
    for (int i = 0; i < 3; ++i) std::memcpy(array(i), sources[i], size_ * sizeof(float));
  }

  const float* params() const { return array(0); }

  void copy_to(float* params, float* mu, float* nu, int32_t* count) const {
    float* targets[] = {params, mu, nu};
    for (int i = 0; i < 3; ++i) std::memcpy(targets[i], array(i), size_ * sizeof(float));
    *count = count_;
  }

  // Clips the gradient to its largest norm, and takes a step.
  void step(const Gradient& gradient, const Hyperparams c, Threads& threads) {
    count_ += count_ < INT32_MAX;
    const float allowed = c.max_grad_norm / gradient.norm(), scale = allowed > 1 ? 1 : allowed;  // keeps NaN
    const float mu_correction = 1 / (1 - __builtin_powf(c.beta1, static_cast<float>(count_)));
    const float nu_correction = 1 / (1 - __builtin_powf(c.beta2, static_cast<float>(count_)));
    float *params = array(0), *mu = array(1), *nu = array(2);
    const float* values = gradient.values();
    threads.for_each(gradient.slices(), gradient.most_threads(), [=, size = size_](Index slice) {
      const Index end = smaller((slice + 1) * Gradient::kSlice, size);
      for (Index i = slice * Gradient::kSlice; i < end; i += kLanes) {
        const Vec g = load(values + i) * scale;
        const Vec first = c.beta1 * load(mu + i) + c.one_less_beta1 * g;
        const Vec second = c.beta2 * load(nu + i) + c.one_less_beta2 * g * g;
        const Vec direction = first * mu_correction / (sqrt(second * nu_correction) + c.epsilon);
        store(mu + i, first);
        store(nu + i, second);
        store(params + i, load(params + i) - c.learning_rate * direction);
      }
    });
  }

 private:
  const Index size_, padded_;
  Floats memory_;
  int32_t count_;

  float* array(int i) const { return memory_.data() + i * padded_; }
};

// Takes a step on each of `updates` minibatches, and sets `totals` as `UpdateState` has them.
template <class MinibatchAt>
void run_epochs(Adam& adam, Gradient& gradient, const Hyperparams& c, Index updates, MinibatchAt minibatch_at,
                Threads& threads, float* totals) {
  std::memset(totals, 0, (kStats + 2) * sizeof(float));
  for (Index update = 0; update < updates; ++update) {
    gradient.compute(adam.params(), c, minibatch_at(update));
    totals[0] += 1;
    for (int stat = 0; stat < kStats; ++stat) totals[1 + stat] += gradient.stats()[stat];
    totals[1 + kStats] += gradient.norm();
    if (update > 0 && gradient.stats()[kApproxKl] > c.kl_limit) return;
    adam.step(gradient, c, threads);
  }
}
