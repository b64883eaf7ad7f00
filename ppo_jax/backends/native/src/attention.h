// Attention over lists of objects, forward and backward, on a chunk.
//
// The objects of all samples are gathered into one matrix, so an empty slot costs no arithmetic.
#pragma once

#include "layers.h"

class AttentionPass {
 public:
  AttentionPass(const Attention& stage, const Weights& weights, const Chunk& chunk)
      : stage_(stage),
        weights_(weights),
        chunk_(chunk),
        size_(stage.hidden.width),
        vectors_{0, stage.hidden.vectors()},
        scale_(1 / __builtin_sqrtf(static_cast<float>(size_))),
        objects_(chunk.values(stage.objects)),
        hidden_(chunk.values(stage.hidden)),
        embedded_(chunk.values(stage.embedded)),
        context_(chunk.values(stage.context)) {}

  [[gnu::noinline]] void forward(const float* lists) const {
    ::forward(stage_.affine, weights_, chunk_, context_);
    const Range all{0, gather(lists)};
    multiply({all, stage_.objects.width, vectors_, objects_.left(), weights_[stage_.first_kernel],
              hidden_.result(), false});
    each_list([&](Index sample, Range list) {
      const Rows x = hidden_.from(list.first), shift = context_.from(sample);
      each_vector(list.size(), vectors_.end,
                  [=](Index row, Index v) { x.set(row, v, relu(x.get(row, v) + shift.get(0, v))); });
    });
    multiply({all, size_, vectors_, hidden_.left(), weights_[stage_.second_kernel], embedded_.result(), false,
              weights_.vector(stage_.second_bias)});
    each_list([&](Index sample, Range list) {
      const Rows x = embedded_.from(list.first), queries = by_head(context_[sample] + size_);
      const Rows shares = chunk_.values(stage_.shares).from(sample * stage_.heads);
      each_vector(list.size(), vectors_.end, [=](Index row, Index v) { x.set(row, v, relu(x.get(row, v))); });
      for (Index head = 0; head < stage_.heads; ++head) {
        dots(x, list.size(), queries[head], shares[head]);
        softmax(shares[head], list.size());
      }
      weighted_sums(shares, x, list.size(), chunk_.values(stage_.output)[sample]);
    });
  }

  [[gnu::noinline]] void backward(const Grads& grads) const {
    const Rows embedded_grad = chunk_.grad(stage_.embedded), hidden_grad = chunk_.grad(stage_.hidden);
    const Rows context_grad = chunk_.grad(stage_.context);
    const Index total = each_list([&](Index sample, Range list) { pool_backward(sample, list); });
    through_relu(embedded_, embedded_grad, total, grads.vector(stage_.second_bias));
    multiply({{0, size_},
              total,
              vectors_,
              hidden_.left().transposed(),
              embedded_grad.right(),
              grads[stage_.second_kernel],
              true});
    multiply({{0, total},
              size_,
              vectors_,
              embedded_grad.left(),
              weights_.transposed(stage_.second_kernel),
              hidden_grad.result(),
              false});
    each_list([&](Index sample, Range list) {
      clear(context_grad[sample], size_);
      through_relu(hidden_.from(list.first), hidden_grad.from(list.first), list.size(), context_grad[sample]);
    });
    multiply({{0, stage_.objects.width},
              total,
              vectors_,
              objects_.left().transposed(),
              hidden_grad.right(),
              grads[stage_.first_kernel],
              true});
    add_column_sums(context_grad, chunk_.size, stage_.context.vectors(), grads.vector(stage_.affine.bias));
    ::backward(stage_.affine, weights_, chunk_, context_grad, grads);
  }

 private:
  const Attention& stage_;
  const Weights& weights_;
  const Chunk& chunk_;
  const Index size_;     // of an embedding
  const Range vectors_;  // in one
  const float scale_;    // of the scores
  const Rows objects_, hidden_, embedded_, context_;

  Rows by_head(float* row) const { return {row, size_}; }

  // Copies the objects that are present into `objects_`, and returns their number.
  Index gather(const float* lists) const {
    const Index width = stage_.objects.width, length = stage_.slots * (width + 1);
    Index total = 0;
    for (Index sample = 0; sample < chunk_.size; ++sample) {
      const float *slot = lists + chunk_.row(sample) * length, *const end = slot + length;
      const Index first = total;
      for (; slot != end; slot += width + 1) {
        if (slot[width] != 0) copy_padded(slot, end, width, objects_[total++]);
      }
      *chunk_.values(stage_.present)[sample] = static_cast<float>(total - first);
    }
    return total;
  }

  // Calls `visit(sample, rows)` with the rows of each sample's objects, and returns the number of all.
  template <class Visit>
  Index each_list(Visit visit) const {
    Range list{0, 0};
    for (Index sample = 0; sample < chunk_.size; ++sample) {
      list = {list.end, list.end + static_cast<Index>(*chunk_.values(stage_.present)[sample])};
      visit(sample, list);
    }
    return list.end;
  }

  // Writes the product of each of `count` rows with `other`, and fills the last vector with zeros.
  // It reads whole vectors of rows, which a chunk has room for.
  void dots(Rows x, Index count, const float* other, float* products) const {
    for (Index row = 0; row < count; row += kLanes) {
      Vec sums[kLanes] = {};
      for (Index v = 0; v < vectors_.end; ++v) {
        const Vec factor = load(other + v * kLanes);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) sums[i] += x.get(row + i, v) * factor;
      }
      store(products + row, first_lanes(sum_each(sums), count - row));
    }
  }

  // Replaces `count` scores with their shares, beside one more score of 0.
  void softmax(float* scores, Index count) const {
    Vec tops{}, sum{};
    for (Index i = 0; i < count; i += kLanes) tops = at_least(load(scores + i), tops);
    float top = 0;
    for (int lane = 0; lane < kLanes; ++lane) top = tops[lane] > top ? tops[lane] : top;
    for (Index i = 0; i < count; i += kLanes) {
      const Vec power = first_lanes(exp((load(scores + i) - top) * scale_), count - i);
      store(scores + i, power);
      sum += power;
    }
    const Vec inverse = 1.0f / (sum_lanes(sum) + exp(broadcast(-top * scale_)));
    for (Index i = 0; i < count; i += kLanes) store(scores + i, load(scores + i) * inverse);
  }

  // Writes, for each head, the sum of `count` rows under its row of `factors`.
  void weighted_sums(Rows factors, Rows x, Index count, float* sums) const {
    if (!count) return clear(sums, stage_.heads * size_);
    multiply({{0, stage_.heads}, count, vectors_, factors.left(), x.right(), by_head(sums).result(), false});
  }

  // Takes the gradient of a sample's output back to its queries and its embeddings.
  void pool_backward(Index sample, Range list) const {
    const Index count = list.size(), heads = stage_.heads;
    const Rows x = embedded_.from(list.first), grad = by_head(chunk_.grad(stage_.output)[sample]);
    const Rows shares = chunk_.values(stage_.shares).from(sample * heads);
    const Rows score_grad = chunk_.grad(stage_.shares).from(sample * heads);
    for (Index head = 0; head < heads; ++head) {
      dots(x, count, grad[head], score_grad[head]);
      Vec sum{};
      for (Index v = 0; v * kLanes < count; ++v) sum += shares.get(head, v) * score_grad.get(head, v);
      const float mean = sum_lanes(sum);
      for (Index v = 0; v * kLanes < count; ++v) {
        score_grad.set(head, v, shares.get(head, v) * (score_grad.get(head, v) - mean) * scale_);
      }
    }
    weighted_sums(score_grad, x, count, chunk_.grad(stage_.context)[sample] + size_);
    const Rows queries = by_head(context_[sample] + size_);
    const Result x_grad = chunk_.grad(stage_.embedded).from(list.first).result();
    multiply({{0, count}, heads, vectors_, shares.left().transposed(), grad.right(), x_grad, false});
    multiply({{0, count}, heads, vectors_, score_grad.left().transposed(), queries.right(), x_grad, true});
  }

  // Takes a gradient back through the ReLU that gave `y`, in place, and adds its sum over the rows to `sums`.
  void through_relu(Rows y, Rows grad, Index rows, float* sums) const {
    add_column_sums(rows, vectors_.end, sums, [=](Index row, Index v) {
      const Vec passed = y.get(row, v) > 0.0f ? grad.get(row, v) : Vec{};
      grad.set(row, v, passed);
      return passed;
    });
  }
};
