// The gradient of PPO's loss on one chunk. `algo/losses.py` defines the loss.
#pragma once

#include "body.h"
#include "distribution.h"

// The fields of `LossStats`, in its order.
enum Stat { kPolicyLoss, kValueLoss, kEntropy, kApproxKl, kClipFraction, kStats };

// What the loss reads beside the network's inputs, with a row for each sample.
struct TrainBatch {
  const bool* mask;  // null where the env has none
  const int32_t* discrete;
  const float *continuous, *log_prob, *advantage, *target;
  const bool* active;
};

// The numbers that weigh the terms of the loss on one minibatch.
struct LossScalars {
  float clip, entropy_coef, value_coef;
  float value_clip;  // 0 where it is off
  float advantage_mean, advantage_factor;
  float weight;  // of an active sample in the minibatch's means
};

// The terms of the loss that a task takes. Separate bodies can be differentiated apart.
enum Terms { kActorTerms = 1, kCriticTerms = 2, kAllTerms = 3 };

// Adds one chunk's share to a minibatch's gradient and statistics.
class ChunkLoss {
 public:
  ChunkLoss(const Network& net, const Weights& weights, const Wave& wave, const TrainBatch& batch,
            const LossScalars& c, const Chunk& chunk)
      : net_(net),
        weights_(weights),
        batch_(batch),
        c_(c),
        chunk_(chunk),
        pass_(net, weights, wave, chunk),
        s_(net.panels, chunk),
        per_sample_(chunk.panel(net.panels.per_sample)) {}

  // `terms` is kAllTerms if the network is joint, and one of the others if it is not.
  void add_to(Terms terms, const Grads& grads, float* stats) const {
    chunk_.gather(batch_.active, 1, per_sample_.from(kActive));
    if (terms & kActorTerms) {
      pass_.forward(net_.actor());
      s_.fill(net_, weights_, chunk_, batch_.mask);
      policy_loss(grads.vector(net_.log_std), stats);
      backward_head(net_.actor_head, weights_, chunk_, s_.head_grad, grads);
      for (const Affine& head : net_.log_std_head)
        backward_head(head, weights_, chunk_, s_.shift_grad, grads);
    }
    const bool has_own_body = net_.bodies.size > 1;
    if (terms & kCriticTerms) {
      if (has_own_body) pass_.forward(net_.critic());
      forward_head(net_.critic_head, weights_, chunk_, s_.head);
      value_loss(stats);
      backward_head(net_.critic_head, weights_, chunk_, s_.head_grad, grads);
      if (has_own_body) pass_.backward(net_.critic(), grads);
    }
    if (terms & kActorTerms) pass_.backward(net_.actor(), grads);
  }

 private:
  enum Line { kOldLogProb, kAdvantage, kTarget, kActive };  // of `per_sample_`

  const Network& net_;
  const Weights& weights_;
  const TrainBatch& batch_;
  const LossScalars c_;
  const Chunk& chunk_;
  const Pass pass_;
  const ActionPanels s_;
  const Panel per_sample_;

  // The clipped objective and the entropy bonus.
  void policy_loss(float* log_std_grad, float* stats) const {
    chunk_.gather(batch_.discrete, net_.branches.size, s_.discrete);
    chunk_.gather(batch_.continuous, net_.continuous(), s_.continuous);
    chunk_.gather(batch_.log_prob, 1, per_sample_.from(kOldLogProb));
    chunk_.gather(batch_.advantage, 1, per_sample_.from(kAdvantage));
    Vec sums[kStats] = {};
    for (Index row = 0; row < chunk_.size; row += kLanes) {
      const Distribution distribution(net_, weights_, s_, batch_.mask, row);
      const Vec weight = per_sample_.get(kActive, row) * c_.weight;
      const Vec advantage = (per_sample_.get(kAdvantage, row) - c_.advantage_mean) * c_.advantage_factor;
      const Vec change = distribution.log_prob() - per_sample_.get(kOldLogProb, row);
      const Vec log_ratio = weight > 0.0f ? change : Vec{}, ratio = exp(log_ratio);
      const Vec plain = ratio * advantage, clipped = clamp(ratio, 1 - c_.clip, 1 + c_.clip) * advantage;
      const Vec dloss_dlogp = -weight * ratio * (clipped < plain ? Vec{} : advantage);
      sums[kEntropy] += weight * distribution.backward(dloss_dlogp, -weight * c_.entropy_coef, log_std_grad);
      sums[kPolicyLoss] -= weight * at_most(plain, clipped);
      sums[kApproxKl] += weight * (ratio - 1.0f - log_ratio);
      sums[kClipFraction] += at_least(ratio - 1.0f, 1.0f - ratio) > c_.clip ? weight : Vec{};
    }
    for (int stat = 0; stat < kStats; ++stat) stats[stat] += sum_lanes(sums[stat]);
  }

  // The critic's squared error.
  void value_loss(float* stats) const {
    chunk_.gather(batch_.target, 1, per_sample_.from(kTarget));
    if (c_.value_clip > 0) chunk_.gather(batch_.advantage, 1, per_sample_.from(kAdvantage));
    Vec sum{};
    for (Index row = 0; row < chunk_.size; row += kLanes) {
      const Vec weight = per_sample_.get(kActive, row) * c_.weight;
      Vec error = s_.head.get(0, row) - per_sample_.get(kTarget, row);
      Vec grad = 2.0f * c_.value_coef * weight * error;
      if (c_.value_clip > 0) {
        const Vec moved = error + per_sample_.get(kAdvantage, row);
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
