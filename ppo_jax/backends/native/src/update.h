// The epochs of `algo/epochs.py`, with Adam.
#pragma once

#include "gradient.h"

// The traced scalars of an update, in the order in which `backend.py` stacks them.
struct Hyperparams {
  float clip, entropy_coef, value_coef;
  float value_clip;  // 0 where it is off
  float learning_rate, max_grad_norm;
  float kl_limit;  // infinite where an update never stops early
  float beta1, one_less_beta1, beta2, one_less_beta2, epsilon;
};

// The tiles that a gradient is taken on, as in `algo/minibatches.py`.
struct Minibatch {
  Sequences sequences;
  float advantage_mean, advantage_factor, active_factor;

  LossScalars scalars(const Hyperparams& c) const {
    const float weight = active_factor / static_cast<float>(sequences.samples());
    return {c.clip, c.entropy_coef, c.value_coef, c.value_clip, advantage_mean, advantage_factor, weight};
  }
};

// One step of Adam, on a gradient that is clipped to its largest norm.
struct AdamStep {
  Hyperparams c;
  float scale, mu_correction, nu_correction;

  // `count` includes this step.
  AdamStep(const Gradient& gradient, const Hyperparams& hyperparams, int32_t count)
      : c(hyperparams),
        mu_correction(1 / (1 - __builtin_powf(c.beta1, static_cast<float>(count)))),
        nu_correction(1 / (1 - __builtin_powf(c.beta2, static_cast<float>(count)))) {
    const float allowed = c.max_grad_norm / gradient.norm();
    scale = allowed > 1 ? 1 : allowed;  // keeps NaN
  }

  // Updates one vector of parameters.
  void apply(const float* gradient, float* params, float* mu, float* nu) const {
    const Vec g = load(gradient) * scale;
    const Vec first = c.beta1 * load(mu) + c.one_less_beta1 * g;
    const Vec second = c.beta2 * load(nu) + c.one_less_beta2 * g * g;
    const Vec direction = first * mu_correction / (sqrt(second * nu_correction) + c.epsilon);
    store(mu, first);
    store(nu, second);
    store(params, load(params) - c.learning_rate * direction);
  }
};

// The parameters and Adam's state during an update, packed.
class Adam {
 public:
  Adam(const Network& net, const float* params, const float* mu, const float* nu, int32_t count)
      : net_(net), memory_(3 * net.packed_size), count_(count) {
    const float* sources[] = {params, mu, nu};
    for (int i = 0; i < 3; ++i) pack(net, sources[i], array(i));
  }

  const float* params() const { return array(0); }

  void copy_to(float* params, float* mu, float* nu, int32_t* count) const {
    float* targets[] = {params, mu, nu};
    for (int i = 0; i < 3; ++i) unpack(net_, array(i), targets[i]);
    *count = count_;
  }

  // Clips the gradient to its largest norm, and takes a step.
  void step(const Gradient& gradient, const Hyperparams c, Threads& threads) {
    count_ += count_ < INT32_MAX;
    const AdamStep adam(gradient, c, count_);
    float *params = array(0), *mu = array(1), *nu = array(2);
    const float* values = gradient.values();
    threads.for_each(gradient.slices(), gradient.most_threads(), [=, &gradient](Index number) {
      const Range slice = gradient.slice(number);
      const AdamStep own = adam;  // a copy, which no store can change
      for (Index i = slice.first; i < slice.end; i += kLanes)
        own.apply(values + i, params + i, mu + i, nu + i);
    });
  }

 private:
  const Network& net_;
  const Buffer<float> memory_;
  int32_t count_;

  float* array(int i) const { return &memory_[i * net_.packed_size]; }
};

// Takes a step on each of `updates` minibatches, and sets `totals` as `UpdateState` has them.
template <class Optimizer, class MinibatchAt>
void run_epochs(Optimizer& optimizer, Gradient& gradient, const Hyperparams& c, Index updates,
                MinibatchAt minibatch_at, Threads& threads, float* totals) {
  clear(totals, kStats + 2);
  for (Index update = 0; update < updates; ++update) {
    const Minibatch minibatch = minibatch_at(update);
    gradient.compute(optimizer.params(), minibatch.scalars(c), minibatch.sequences);
    totals[0] += 1;
    for (int stat = 0; stat < kStats; ++stat) totals[1 + stat] += gradient.stats()[stat];
    totals[1 + kStats] += gradient.norm();
    if (update > 0 && gradient.stats()[kApproxKl] > c.kl_limit) return;
    optimizer.step(gradient, c, threads);
  }
}
