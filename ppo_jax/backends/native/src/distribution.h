// The distribution over actions, as `policy/distributions.py` defines it.
#pragma once

#include "heads.h"

constexpr float kMaskedLogit = -1e9f;
constexpr float kLogTwo = 0.693147181f, kHalfLogTwoPi = 0.918938533f;
constexpr float kMaxLogStdShift = 5.0f;

// A chunk's panels for the distribution.
struct ActionPanels {
  Panel head, head_grad;       // the logits and then the means, and the loss's gradient on them
  Panel shift, shift_grad;     // of log_std, if it depends on the state
  Panel mask, log_probs;       // of each choice
  Panel discrete, continuous;  // the action, as floats
  Panel noise;                 // Gumbel noise for the logits, and normal noise for the means

  ActionPanels(const Panels& at, const Chunk& chunk)
      : head(chunk.panel(at.head)),
        head_grad(chunk.panel(at.head_grad)),
        shift(chunk.panel(at.shift)),
        shift_grad(chunk.panel(at.shift_grad)),
        mask(chunk.panel(at.mask)),
        log_probs(chunk.panel(at.log_probs)),
        discrete(chunk.panel(at.discrete)),
        continuous(chunk.panel(at.continuous)),
        noise(chunk.panel(at.noise)) {}

  // Runs the actor's heads, and copies the chunk's rows of the mask if there is one.
  void fill(const Network& net, const Weights& weights, const Chunk& chunk, const bool* masks) const {
    forward_head(net.actor_head, weights, chunk, head);
    for (const Affine& affine : net.log_std_head) forward_head(affine, weights, chunk, shift);
    if (masks) chunk.gather(masks, net.logits(), mask);
  }
};

// The tanh at some points, with the logarithm of its slope, which stays finite where tanh is 1.
struct Squashed {
  Vec value, log_slope;

  [[gnu::noinline]] explicit Squashed(Vec x) {
    const Vec size = at_least(x, -x);
    value = tanh(x), log_slope = 2.0f * (kLogTwo - size - log(1.0f + exp(-2.0f * size)));
  }
};

// Categorical branches beside a diagonal Gaussian, for the kLanes samples from `row` on.
class Distribution {
 public:
  [[gnu::noinline]] Distribution(const Network& net, const Weights& weights, const ActionPanels& panels,
                                 bool masked, Index row)
      : net_(net), s_(panels), log_std_(weights.vector(net.log_std)), masked_(masked), row_(row) {
    each_branch([this](Index, Index first, Index end) {
      Vec top = logit(first), total{};
      for (Index i = first + 1; i < end; ++i) top = at_least(logit(i), top);
      for (Index i = first; i < end; ++i) total += exp(logit(i) - top);
      const Vec log_total = log(total);
      for (Index i = first; i < end; ++i) s_.log_probs.set(i, row_, logit(i) - top - log_total);
    });
  }

  // Sets the action from the noise.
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
    for (Index i = 0; i < net_.continuous(); ++i) {
      s_.continuous.set(i, row_, mean(i) + exp(log_std(i)) * s_.noise.get(net_.logits() + i, row_));
    }
  }

  Vec log_prob() const {
    Vec total{};
    for (Index i = 0; i < net_.continuous(); ++i) {
      const Vec action = s_.continuous.get(i, row_), spread = log_std(i),
                z = (action - mean(i)) * exp(-spread);
      total -= 0.5f * z * z + spread + kHalfLogTwoPi;
      if (net_.squash) total -= Squashed(action).log_slope;
    }
    each_branch([&](Index branch, Index first, Index end) {
      for (Index i = first; i < end; ++i) {
        total += is_chosen(branch, i - first) ? s_.log_probs.get(i, row_) : Vec{};
      }
    });
    return total;
  }

  // Sets the heads' gradients from the loss's derivatives, and adds to that of log_std. Returns the entropy.
  Vec backward(Vec dloss_dlogp, Vec dloss_dentropy, float* log_std_grad) const {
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
    for (Index i = 0; i < net_.continuous(); ++i) {
      const Vec spread = log_std(i), scale = exp(-spread), z = (s_.continuous.get(i, row_) - mean(i)) * scale;
      Vec mean_grad = dloss_dlogp * z * scale,
          spread_grad = dloss_dlogp * z * z - dloss_dlogp + dloss_dentropy;
      entropy += spread + 0.5f + kHalfLogTwoPi;
      if (net_.squash) {
        const Integral squashing = mean_log_slope(mean(i), 1.0f / scale);
        entropy += squashing.value;
        mean_grad += dloss_dentropy * squashing.by_mean, spread_grad += dloss_dentropy * squashing.by_log_std;
      }
      s_.head_grad.set(net_.logits() + i, row_, mean_grad);
      log_std_grad[i] += sum_lanes(spread_grad);
      if (net_.log_std_head.size) s_.shift_grad.set(i, row_, spread_grad * (1.0f - shift(i) * shift(i)));
    }
    return entropy;
  }

 private:
  struct Integral {
    Vec value, by_mean, by_log_std;
  };

  const Network& net_;
  const ActionPanels& s_;
  const float* log_std_;
  const bool masked_;
  const Index row_;

  // Returns the mean of tanh's log slope over a Gaussian, with its derivatives, by the trapezoid rule.
  [[gnu::noinline]] static Integral mean_log_slope(Vec mean, Vec std) {
    Integral sum{};
    float total = 0;
    for (int i = -10; i <= 10; ++i) {
      const float node = 0.45f * static_cast<float>(i), weight = exp(broadcast(-0.5f * node * node))[0];
      const Squashed point(mean + std * node);
      sum.value += weight * point.log_slope;
      sum.by_mean -= 2 * weight * point.value;
      sum.by_log_std -= 2 * weight * node * point.value;
      total += weight;
    }
    return {sum.value / total, sum.by_mean / total, sum.by_log_std * std / total};
  }

  // Calls `visit(branch, first, end)` with the range of each branch's logits.
  template <class Visit>
  void each_branch(Visit visit) const {
    for (Index branch = 0, first = 0; branch < net_.branches.size; first += net_.branches[branch++]) {
      visit(branch, first, first + net_.branches[branch]);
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
  Vec shift(Index i) const { return tanh(s_.shift.get(i, row_) * (1 / kMaxLogStdShift)); }  // from -1 to 1
  Vec log_std(Index i) const {
    return net_.log_std_head.size ? log_std_[i] + kMaxLogStdShift * shift(i) : broadcast(log_std_[i]);
  }
};
