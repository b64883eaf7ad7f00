// This file holds the forward and the backward pass of one chunk through a network's layers.
#pragma once

#include "matmul.h"
#include "scratch.h"

constexpr float kNormEpsilon = 1e-6f;  // flax's

// A Pass runs a body on a chunk. The backward methods read what the forward ones have left in the scratch.
class Pass {
 public:
  Pass(const Network& net, Body body, const float* params, const Scratch& scratch, const Chunk& chunk)
      : net_(net),
        body_(body),
        params_(params),
        scratch_(scratch),
        rows_(chunk.size),
        vectors_(chunk.vectors()) {}

  // Computes the body's last hidden layer from `scratch.features`.
  void forward_body() const {
    for (Index i = 0; i < body_.depth; ++i) {
      dense(body_[i], scratch_.input(i), scratch_.output(i));
      if (body_[i].has_norm()) normalize(body_[i], scratch_.output(i), scratch_.standardized(i));
      activate(body_[i].outputs, scratch_.output(i), scratch_.derivative(i));
    }
  }

  // Computes `scratch.head` from the last hidden layer.
  void forward_head(const Layer& head) const { dense(head, scratch_.input(body_.depth), scratch_.head); }

  // Takes `scratch.head_grad` back to the head's parameters and its input. A second head on a body `adds`.
  void backward_head(const Layer& head, bool adds, float* gradient) const {
    add_dense_gradient(head, scratch_.input(body_.depth), scratch_.head_grad, gradient);
    if (body_.depth) input_gradient(head, scratch_.head_grad, output_grad(body_.depth - 1), adds);
  }

  // Takes the gradient that the heads have left back to the body's parameters.
  void backward_body(float* gradient) const {
    for (Index i = body_.depth - 1; i >= 0; --i) {
      const Panel grad = output_grad(i);
      activate_backward(body_[i].outputs, scratch_.output(i), scratch_.derivative(i), grad);
      if (body_[i].has_norm()) normalize_backward(body_[i], scratch_.standardized(i), grad, gradient);
      add_dense_gradient(body_[i], scratch_.input(i), grad, gradient);
      if (i) input_gradient(body_[i], grad, output_grad(i - 1), false);
    }
  }

 private:
  static constexpr Index kFewOutputs = 4;  // up to here, dot products beat a product with mostly empty lanes

  const Network& net_;
  const Body body_;
  const float* params_;
  const Scratch& scratch_;
  const Index rows_, vectors_;

  Panel output_grad(Index layer) const { return scratch_.grads[layer % 2]; }

  // Calls `visit(unit, row)` for each vector of a panel.
  template <class Visit>
  void each_vector(Index units, Visit visit) const {
    const Index rows = rows_;
    for (Index unit = 0; unit < units; ++unit) {
      for (Index row = 0; row < rows; row += kLanes) visit(unit, row);
    }
  }

  void dense(const Layer& layer, Panel input, Panel output) const {
    each_vector(1, [=](Index, Index row) { input.set(-1, row, broadcast(1.0f)); });
    if (rows_ <= kLanes / 2 && layer.outputs % kLanes == 0) return dense_on_few_rows(layer, input, output);
    multiply({layer.outputs, 1 + layer.inputs, vectors_,   //
              params_ + layer.dense_at, 1, layer.outputs,  //
              input[-1], Panel::kStride,                   //
              output.data, Panel::kStride, false});
  }

  // With a few envs most lanes of a panel are empty, so here a vector holds neighbouring outputs instead.
  void dense_on_few_rows(const Layer& layer, Panel input, Panel output) const {
    const Index rows = rows_, stride = scratch_.transposed_stride;
    float* transposed = scratch_.transposed;
    multiply({rows, 1 + layer.inputs, layer.outputs / kLanes,  //
              input[-1], 1, Panel::kStride,                    //
              params_ + layer.dense_at, layer.outputs,         //
              transposed, stride, false});
    for (Index unit = 0; unit < layer.outputs; unit += kLanes) {
      copy_transposed([=](int row) { return row < rows ? load(transposed + row * stride + unit) : Vec{}; },
                      [=](int i, Vec x) { output.set(unit + i, 0, x); });
    }
  }

  void input_gradient(const Layer& layer, Panel output_grad, Panel input_grad, bool adds) const {
    multiply({layer.inputs, layer.outputs, vectors_,                       //
              params_ + layer.dense_at + layer.outputs, layer.outputs, 1,  //
              output_grad.data, Panel::kStride,                            //
              input_grad.data, Panel::kStride, adds});
  }

  // Adds the gradient of a layer's bias and kernel. It may add 0 to the kLanes floats that follow them.
  void add_dense_gradient(const Layer& layer, Panel input, Panel output_grad, float* gradient) const {
    gradient += layer.dense_at;
    if (layer.outputs <= kFewOutputs) {
      for (Index i = -1; i < layer.inputs; ++i) {
        for (Index j = 0; j < layer.outputs; ++j) *gradient++ += dot(input[i], output_grad[j]);
      }
      return;
    }
    transpose_grad(layer.outputs, output_grad);
    multiply({1 + layer.inputs, rows_, divide_up(layer.outputs, kLanes),  //
              input[-1], Panel::kStride, 1,                               //
              scratch_.transposed, scratch_.transposed_stride,            //
              gradient, layer.outputs, true});
  }

  // Sums over samples. One of the two lines is a gradient, which is 0 past the last sample.
  float dot(const float* a, const float* b) const {
    Vec sum{};
    for (Index row = 0; row < rows_; row += kLanes) sum += load(a + row) * load(b + row);
    return sum_lanes(sum);
  }

  // Copies a panel to `scratch.transposed`, and fills each row's last vector with zeros.
  void transpose_grad(Index units, Panel grad) const {
    const Index stride = scratch_.transposed_stride;
    float* transposed = scratch_.transposed;
    for (Index unit = 0; unit < units; unit += kLanes) {
      for (Index row = 0; row < rows_; row += kLanes) {
        copy_transposed([=](int i) { return unit + i < units ? grad.get(unit + i, row) : Vec{}; },
                        [=](int i, Vec x) { store(transposed + (row + i) * stride + unit, x); });
      }
    }
  }

  void activate(Index units, Panel x, Panel derivative) const {
    auto apply = [=](auto function) {
      each_vector(units, [=](Index unit, Index row) { x.set(unit, row, function(x.get(unit, row))); });
    };
    switch (net_.activation) {
      case Activation::kTanh:
        return apply([](Vec z) { return tanh(z); });
      case Activation::kRelu:
        return apply([](Vec z) { return at_least(z, Vec{}); });
      case Activation::kElu:
        return apply([](Vec z) { return z > 0.0f ? z : expm1(z); });
      case Activation::kSwish:
        return each_vector(units, [=](Index unit, Index row) {
          const Vec z = x.get(unit, row), sigmoid = 1.0f / (1.0f + exp(-z)), y = z * sigmoid;
          x.set(unit, row, y);
          derivative.set(unit, row, sigmoid + y * (1.0f - sigmoid));
        });
    }
  }

  void activate_backward(Index units, Panel output, Panel derivative, Panel grad) const {
    auto apply = [=](Panel saved, auto function) {
      each_vector(units, [=](Index unit, Index row) {
        grad.set(unit, row, function(saved.get(unit, row), grad.get(unit, row)));
      });
    };
    switch (net_.activation) {
      case Activation::kTanh:
        return apply(output, [](Vec y, Vec g) { return g * (1.0f - y * y); });
      case Activation::kRelu:
        return apply(output, [](Vec y, Vec g) { return y > 0.0f ? g : Vec{}; });
      case Activation::kElu:
        return apply(output, [](Vec y, Vec g) { return y > 0.0f ? g : g * (y + 1.0f); });
      case Activation::kSwish:
        return apply(derivative, [](Vec slope, Vec g) { return g * slope; });
    }
  }

  void normalize(const Layer& layer, Panel x, Panel standardized) const {
    const Index units = layer.outputs;
    const float *bias = params_ + layer.norm_at, *scale = bias + units;
    for (Index row = 0; row < rows_; row += kLanes) {
      Vec mean{}, variance{};
      for (Index unit = 0; unit < units; ++unit) mean += x.get(unit, row);
      mean /= static_cast<float>(units);
      for (Index unit = 0; unit < units; ++unit) {
        const Vec centred = x.get(unit, row) - mean;
        variance += centred * centred;
      }
      const Vec inverse_std = 1.0f / sqrt(variance / static_cast<float>(units) + kNormEpsilon);
      standardized.set(-1, row, inverse_std);
      for (Index unit = 0; unit < units; ++unit) {
        const Vec z = (x.get(unit, row) - mean) * inverse_std;
        standardized.set(unit, row, z);
        x.set(unit, row, z * scale[unit] + bias[unit]);
      }
    }
  }

  void normalize_backward(const Layer& layer, Panel standardized, Panel grad, float* gradient) const {
    const Index units = layer.outputs;
    const float *scale = params_ + layer.norm_at + units, *ones = scratch_.features[-1];
    for (Index unit = 0; unit < units; ++unit) {
      gradient[layer.norm_at + unit] += dot(ones, grad[unit]);
      gradient[layer.norm_at + units + unit] += dot(standardized[unit], grad[unit]);
    }
    for (Index row = 0; row < rows_; row += kLanes) {
      Vec mean{}, mean_along_z{};
      for (Index unit = 0; unit < units; ++unit) {
        const Vec g = grad.get(unit, row) * scale[unit];
        mean += g;
        mean_along_z += g * standardized.get(unit, row);
      }
      mean /= static_cast<float>(units);
      mean_along_z /= static_cast<float>(units);
      for (Index unit = 0; unit < units; ++unit) {
        const Vec g = grad.get(unit, row) * scale[unit] - mean - standardized.get(unit, row) * mean_along_z;
        grad.set(unit, row, g * standardized.get(-1, row));
      }
    }
  }
};
