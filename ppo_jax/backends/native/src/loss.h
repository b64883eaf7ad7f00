// This file holds the gradient of PPO's loss on one chunk. `algo/losses.py` defines the loss.
#pragma once

#include "distribution.h"
#include "layers.h"

// These are the fields of `LossStats`, in its order.
enum Stat { kPolicyLoss, kValueLoss, kEntropy, kApproxKl, kClipFraction, kStats };

// A TrainBatch is a rollout as the loss reads it. Each array has a row for each sample.
struct TrainBatch {
  const float* features;  // the critic's
  const bool* mask;       // null where the env has none
  const int32_t* discrete;
  const float *continuous, *log_prob, *advantage, *target;
  const bool* active;  // null where no agent is ever absent
};

// LossScalars are the numbers that weigh the terms of the loss on one minibatch.
struct LossScalars {
  float clip, entropy_coef, value_coef;
  float value_clip;  // 0 where it is off
  float advantage_mean, advantage_factor;
  float weight;  // of an active sample in the minibatch's means
};

// Terms are those of the loss that a task takes. Separate bodies can be differentiated apart.
enum Terms { kActorTerms = 1, kCriticTerms = 2, kAllTerms = 3 };

// A ChunkLoss adds one chunk's share to a minibatch's gradient and statistics.
class ChunkLoss {
 public:
  ChunkLoss(const Network& net, const float* params, const TrainBatch& samples, const LossScalars& c,
            const Chunk& chunk)
      : net_(net), params_(params), samples_(samples), c_(c), chunk_(chunk), s_(net) {}

  // `terms` is kAllTerms if the body is shared, and one of the others if it is not.
  void add_to(Terms terms, float* gradient, float* stats) const {
    const Body body = terms == kActorTerms ? net_.actor_body() : net_.critic_body();
    const Pass pass(net_, body, params_, s_, chunk_);
    gather_inputs();
    pass.forward_body();
    if (terms & kActorTerms) {
      pass.forward_head(net_.actor_head);
      policy_loss(gradient, stats);
      pass.backward_head(net_.actor_head, false, gradient);
    }
    if (terms & kCriticTerms) {
      pass.forward_head(net_.critic_head);
      value_loss(stats);
      pass.backward_head(net_.critic_head, terms == kAllTerms, gradient);
    }
    pass.backward_body(gradient);
  }

 private:
  enum Line { kOldLogProb, kAdvantage, kTarget, kActive };  // of `scratch.per_sample`

  const Network& net_;
  const float* params_;
  const TrainBatch& samples_;
  const LossScalars c_;
  const Chunk& chunk_;
  const Scratch s_;

  void gather_inputs() const {
    chunk_.gather_features(samples_.features, net_.critic_features(), s_.features);
    for (Index i = 0; i < kChunkRows; ++i) {
      s_.per_sample[kActive][i] = i < chunk_.size && (!samples_.active || samples_.active[chunk_.rows[i]]);
    }
  }

  // The clipped objective and the entropy bonus.
  void policy_loss(float* gradient, float* stats) const {
    if (samples_.mask) chunk_.gather(samples_.mask, net_.logits(), s_.mask);
    chunk_.gather(samples_.discrete, net_.branches, s_.discrete);
    chunk_.gather_features(samples_.continuous, net_.continuous, s_.continuous);
    chunk_.gather(samples_.log_prob, 1, s_.per_sample.from(kOldLogProb));
    chunk_.gather(samples_.advantage, 1, s_.per_sample.from(kAdvantage));
    Vec sums[kStats] = {};
    for (Index row = 0; row < chunk_.size; row += kLanes) {
      const Distribution distribution(net_, params_, s_, samples_.mask, row);
      const Vec weight = s_.per_sample.get(kActive, row) * c_.weight;
      const Vec advantage = (s_.per_sample.get(kAdvantage, row) - c_.advantage_mean) * c_.advantage_factor;
      const Vec change = distribution.log_prob() - s_.per_sample.get(kOldLogProb, row);
      const Vec log_ratio = weight > 0.0f ? change : Vec{}, ratio = exp(log_ratio);
      const Vec plain = ratio * advantage, clipped = clamp(ratio, 1 - c_.clip, 1 + c_.clip) * advantage;
      const Vec dloss_dlogp = -weight * ratio * (clipped < plain ? Vec{} : advantage);
      sums[kEntropy] += weight * distribution.backward(dloss_dlogp, -weight * c_.entropy_coef, gradient);
      sums[kPolicyLoss] -= weight * at_most(plain, clipped);
      sums[kApproxKl] += weight * (ratio - 1.0f - log_ratio);
      sums[kClipFraction] += at_least(ratio - 1.0f, 1.0f - ratio) > c_.clip ? weight : Vec{};
    }
    for (int stat = 0; stat < kStats; ++stat) stats[stat] += sum_lanes(sums[stat]);
  }

  // The critic's squared error.
  void value_loss(float* stats) const {
    chunk_.gather(samples_.target, 1, s_.per_sample.from(kTarget));
    if (c_.value_clip > 0) chunk_.gather(samples_.advantage, 1, s_.per_sample.from(kAdvantage));
    Vec sum{};
    for (Index row = 0; row < chunk_.size; row += kLanes) {
      const Vec weight = s_.per_sample.get(kActive, row) * c_.weight;
      Vec error = s_.head.get(0, row) - s_.per_sample.get(kTarget, row);
      Vec grad = 2.0f * c_.value_coef * weight * error;
      if (c_.value_clip > 0) {
        const Vec moved = error + s_.per_sample.get(kAdvantage, row);
        const Vec clipped = error - (moved - clamp(moved, -c_.value_clip, c_.value_clip));
        const auto is_larger = clipped * clipped > error * error;
        grad = is_larger ? Vec{} : grad;
        error = is_larger ? clipped : error;
      }
      s_.head_grad.set(0, row, grad);
      sum += weight * error * error;
    }
    stats[kValueLoss] += sum_lanes(sum);
  }
};
