// This file holds the distribution over actions, as `policy/distributions.py` defines it.
#pragma once

#include "scratch.h"

constexpr float kMaskedLogit = -1e9f;
constexpr float kHalfLogTwoPi = 0.918938533f;

// A Distribution is categorical branches beside a diagonal Gaussian, for the kLanes samples from `row` on.
//
// It reads the logits and means in `scratch.head`. The action is in `scratch.discrete`, as floats, and in
// `scratch.continuous`.
class Distribution {
 public:
  Distribution(const Network& net, const float* params, const Scratch& scratch, bool masked, Index row)
      : net_(net), s_(scratch), log_std_(params + net.log_std_at), masked_(masked), row_(row) {
    each_branch([this](Index, Index first, Index end) {
      Vec top = logit(first), total{};
      for (Index i = first + 1; i < end; ++i) top = at_least(logit(i), top);
      for (Index i = first; i < end; ++i) total += exp(logit(i) - top);
      const Vec log_total = log(total);
      for (Index i = first; i < end; ++i) s_.log_probs.set(i, row_, logit(i) - top - log_total);
    });
  }

  // Sets the action from `scratch.noise`, which holds Gumbel noise for the logits and normal for the means.
  void sample() const {
    each_branch([this](Index branch, Index first, Index end) {
      Vec best = logit(first) + s_.noise.get(first, row_), choice{};
      for (Index i = first + 1; i < end; ++i) {
        const Vec score = logit(i) + s_.noise.get(i, row_);
        choice = score > best ? broadcast(static_cast<float>(i - first)) : choice;
        best = score > best ? score : best;
      }
      s_.discrete.set(branch, row_, choice);
    });
    for (Index i = 0; i < net_.continuous; ++i) {
      const Vec noise = s_.noise.get(net_.logits() + i, row_);
      s_.continuous.set(i, row_, mean(i) + exp(broadcast(log_std_[i])) * noise);
    }
  }

  Vec log_prob() const {
    Vec total{};
    for (Index i = 0; i < net_.continuous; ++i) {
      const Vec z = (s_.continuous.get(i, row_) - mean(i)) * inverse_std(i);
      total -= 0.5f * z * z + log_std_[i] + kHalfLogTwoPi;
    }
    each_branch([&](Index branch, Index first, Index end) {
      for (Index i = first; i < end; ++i) {
        total += is_chosen(branch, i - first) ? s_.log_probs.get(i, row_) : Vec{};
      }
    });
    return total;
  }

  // Sets `scratch.head_grad` from the loss's derivatives, and adds to the gradient of log_std. Returns the
  // entropy.
  Vec backward(Vec dloss_dlogp, Vec dloss_dentropy, float* gradient) const {
    Vec entropy{};
    each_branch([&](Index branch, Index first, Index end) {
      const Panel probs = s_.head_grad;  // until each is replaced by its logit's gradient
      Vec branch_entropy{};
      for (Index i = first; i < end; ++i) {
        probs.set(i, row_, exp(s_.log_probs.get(i, row_)));
        branch_entropy -= probs.get(i, row_) * s_.log_probs.get(i, row_);
      }
      for (Index i = first; i < end; ++i) {
        const Vec p = probs.get(i, row_), surprise = -s_.log_probs.get(i, row_);
        const Vec grad = dloss_dlogp * (is_chosen(branch, i - first) ? 1.0f - p : -p) +
                         dloss_dentropy * p * (surprise - branch_entropy);
        s_.head_grad.set(i, row_, if_allowed(i, grad, 0.0f));
      }
      entropy += branch_entropy;
    });
    for (Index i = 0; i < net_.continuous; ++i) {
      const Vec scale = inverse_std(i), z = (s_.continuous.get(i, row_) - mean(i)) * scale;
      s_.head_grad.set(net_.logits() + i, row_, dloss_dlogp * z * scale);
      gradient[net_.log_std_at + i] += sum_lanes(dloss_dlogp * z * z - dloss_dlogp + dloss_dentropy);
      entropy += log_std_[i] + 0.5f + kHalfLogTwoPi;
    }
    return entropy;
  }

 private:
  const Network& net_;
  const Scratch& s_;
  const float* log_std_;
  const bool masked_;
  const Index row_;

  // Calls `visit(branch, first, end)` with the range of each branch's logits.
  template <class Visit>
  void each_branch(Visit visit) const {
    for (Index branch = 0, first = 0; branch < net_.branches; first += net_.choices(branch++)) {
      visit(branch, first, first + net_.choices(branch));
    }
  }

  Vec if_allowed(Index i, Vec x, float otherwise) const {
    return masked_ ? (s_.mask.get(i, row_) > 0.0f ? x : broadcast(otherwise)) : x;
  }

  IntVec is_chosen(Index branch, Index choice) const {
    return s_.discrete.get(branch, row_) == static_cast<float>(choice);
  }

  Vec logit(Index i) const { return if_allowed(i, s_.head.get(i, row_), kMaskedLogit); }
  Vec mean(Index i) const { return s_.head.get(net_.logits() + i, row_); }
  Vec inverse_std(Index i) const { return exp(broadcast(-log_std_[i])); }
};
