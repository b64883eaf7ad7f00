// The optimizer of `algo/muon.py`: Muon for the hidden layers' matrices, and Adam for the rest.
//
// A packed matrix may be in pieces, one for each input of its layer, so this works on the flat parameters.
#pragma once

#include "update.h"

// The `Matrix` of `algo/muon.py`.
struct FlatMatrix {
  int32_t first, rows, columns;

  Index end() const { return first + Index{rows} * columns; }
  Index longer() const { return larger(rows, columns); }
  Index shorter() const { return smaller(rows, columns); }
  Index stride() const { return round_up(shorter(), kLanes); }
  // Two copies of it with its longer side first, and two square matrices.
  Index scratch() const { return 2 * (longer() + shorter()) * stride(); }
};

// The constants of `algo/muon.py`, in the order in which `backend.py` stacks them.
struct MuonConstants {
  float momentum, one_less_momentum, rms, a, b, c, iterations, epsilon;
};

class Muon {
 public:
  Muon(const Network& net, const float* params, const float* mu, const float* nu, int32_t count,
       const FlatMatrix* matrices, Index num_matrices, const MuonConstants& constants)
      : net_(net),
        matrices_(matrices),
        num_matrices_(num_matrices),
        k_(constants),
        packed_(net.packed_size),
        scratch_at_(num_matrices + 1),
        count_(count) {
    for (const Matrix& matrix : net.matrices) size_ += matrix.rows * matrix.groups * matrix.width;
    flat_.reserve(4 * size_);
    const float* sources[] = {params, mu, nu};
    for (int i = 0; i < 3; ++i) copy(sources[i], size_, array(i));
    pack(net, params, packed_.data());
    scratch_at_[0] = 0;
    for (Index i = 0; i < num_matrices; ++i) {
      scratch_at_[i + 1] = scratch_at_[i] + matrices[i].scratch();
      work_ += matrices[i].scratch() * matrices[i].shorter() * static_cast<Index>(k_.iterations);
    }
    scratch_.reserve(scratch_at_[num_matrices]);
  }

  const float* params() const { return packed_.data(); }

  void copy_to(float* params, float* mu, float* nu, int32_t* count) const {
    float* targets[] = {params, mu, nu};
    for (int i = 0; i < 3; ++i) copy(array(i), size_, targets[i]);
    *count = count_;
  }

  // Clips the gradient to its largest norm, and takes a step.
  void step(const Gradient& gradient, const Hyperparams c, Threads& threads) {
    count_ += count_ < INT32_MAX;
    const AdamStep adam(gradient, c, count_);
    unpack(net_, gradient.values(), array(kGradient));
    for (Index i = 0; i <= num_matrices_; ++i) {
      step_between(adam, {i ? matrices_[i - 1].end() : 0, i < num_matrices_ ? matrices_[i].first : size_});
    }
    threads.for_each(num_matrices_, threads_worth(work_), [&](Index i) {
      step_matrix(matrices_[i], &scratch_[scratch_at_[i]], adam.scale, c.learning_rate);
    });
    convert(net_, array(kParams), packed_.data(), true);
  }

 private:
  enum Array { kParams, kMu, kNu, kGradient };

  const Network& net_;
  const FlatMatrix* matrices_;
  const Index num_matrices_;
  const MuonConstants k_;
  const Buffer<float> packed_;
  const Buffer<Index> scratch_at_;
  Buffer<float> flat_, scratch_;
  Index size_ = 0, work_ = 0;
  int32_t count_;

  float* array(int i) const { return &flat_[i * size_]; }

  // Takes Adam's step on the parameters between two matrices, which need not fill whole vectors.
  void step_between(const AdamStep& adam, Range range) const {
    for (Index first = range.first; first < range.end; first += kLanes) {
      const Index count = smaller(kLanes, range.end - first);
      float lanes[4][kLanes] = {};
      for (int i = 0; i < 4; ++i) copy(array(i) + first, count, lanes[i]);
      adam.apply(lanes[kGradient], lanes[kParams], lanes[kMu], lanes[kNu]);
      for (int i = 0; i < 3; ++i) copy(lanes[i], count, array(i) + first);
    }
  }

  void step_matrix(const FlatMatrix& matrix, float* scratch, float scale, float learning_rate) const {
    const Index stride = matrix.stride(), size = matrix.longer() * stride;
    const bool is_tall = matrix.rows >= matrix.columns;
    const Index row_step = is_tall ? stride : 1, column_step = is_tall ? 1 : stride;
    const auto each_element = [&](auto visit) {
      for (Index row = 0, i = matrix.first; row < matrix.rows; ++row) {
        for (Index column = 0; column < matrix.columns; ++column) {
          visit(i++, row * row_step + column * column_step);
        }
      }
    };
    const float count = static_cast<float>(count_);
    const float of_momentum = k_.momentum / (1 - __builtin_powf(k_.momentum, count + 1));
    const float of_gradient = k_.one_less_momentum / (1 - __builtin_powf(k_.momentum, count));
    float *params = array(kParams), *mu = array(kMu), *gradient = array(kGradient);
    clear(scratch, size);
    each_element([=, k = k_](Index i, Index place) {
      const float g = gradient[i] * scale;
      mu[i] = k.momentum * mu[i] + k.one_less_momentum * g;
      scratch[place] = of_momentum * mu[i] + of_gradient * g;
    });
    const float* direction = orthogonalize(matrix, scratch);
    const float length = learning_rate * k_.rms * __builtin_sqrtf(static_cast<float>(matrix.longer()));
    each_element([=](Index i, Index place) { params[i] -= length * direction[place]; });
  }

  // Returns where the result is, given a tall matrix at the start of its scratch memory.
  const float* orthogonalize(const FlatMatrix& matrix, float* x) const {
    const Index rows = matrix.longer(), columns = matrix.shorter(), stride = matrix.stride();
    float *next = x + rows * stride, *gram = next + rows * stride, *factor = gram + columns * stride;
    Vec squares{};
    for (Index i = 0; i < rows * stride; i += kLanes) squares += load(x + i) * load(x + i);
    const float inverse_norm = 1 / (__builtin_sqrtf(sum_lanes(squares)) + k_.epsilon);
    for (Index i = 0; i < rows * stride; i += kLanes) store(x + i, load(x + i) * inverse_norm);
    const auto product = [=](Left a, Index height, Index depth, const float* b, float* out) {
      multiply({{0, height}, depth, {0, stride / kLanes}, a, {b, stride}, {out, {stride}}, false});
    };
    const auto by_rows = [=](const float* data) { return Left{data, {stride}, {1}}; };
    for (int iteration = 0; iteration < static_cast<int>(k_.iterations); ++iteration) {
      product(by_rows(x).transposed(), columns, rows, x, gram);
      product(by_rows(gram), columns, columns, gram, factor);
      for (Index i = 0; i < columns * stride; i += kLanes) {
        store(factor + i, k_.b * load(gram + i) + k_.c * load(factor + i));
      }
      for (Index i = 0; i < columns; ++i) factor[i * stride + i] += k_.a;
      product(by_rows(x), rows, columns, factor, next);
      std::swap(x, next);
    }
    return x;
  }
};
