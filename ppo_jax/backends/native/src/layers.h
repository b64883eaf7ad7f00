// The dense layers, forward and backward, on a chunk.
//
// A backward function reads what its forward one has left in the chunk, and adds to the parameters' gradient.
#pragma once

#include "chunk.h"
#include "weights.h"

constexpr float kNormEpsilon = 1e-6f;  // flax's

// Calls `visit(row, vector)` for each vector of a matrix.
template <class Visit>
inline void each_vector(Index rows, Index vectors, Visit visit) {
  for (Index row = 0; row < rows; ++row) {
    for (Index vector = 0; vector < vectors; ++vector) visit(row, vector);
  }
}

// Adds the sum of `term(row, vector)` over the rows to `sums`.
template <class Summand>
inline void add_column_sums(Index rows, Index vectors, float* sums, Summand term) {
  for (Index vector = 0; vector < vectors; ++vector) {
    Vec even = load(sums + vector * kLanes), odd{};
    Index row = 0;
    for (; row + 1 < rows; row += 2) even += term(row, vector), odd += term(row + 1, vector);
    if (row < rows) even += term(row, vector);
    store(sums + vector * kLanes, even + odd);
  }
}

[[gnu::noinline]] inline void add_column_sums(Rows x, Index rows, Index vectors, float* sums) {
  add_column_sums(rows, vectors, sums, [=](Index row, Index vector) { return x.get(row, vector); });
}

// Calls `visit(sample, row)` with the row of the weights that each choice picks. One out of range picks none.
template <class Visit>
inline void each_choice(const Term& term, const Chunk& chunk, Visit visit) {
  const Rows input = chunk.values(term.input);
  for (Index sample = 0; sample < chunk.size; ++sample) {
    for (Index column = 0; column < term.input.width; ++column) {
      const float choice = input[sample][column];
      if (choice >= 0 && choice < static_cast<float>(term.choices)) {
        visit(sample, column * term.choices + static_cast<Index>(choice));
      }
    }
  }
}

[[gnu::noinline]] inline void forward(const Affine& affine, const Weights& weights, const Chunk& chunk,
                                      Rows output) {
  const Index vectors = affine.bias.vectors();
  const float* bias = weights.vector(affine.bias);
  if (!affine.terms.size || affine.terms[0].choices) {
    each_vector(chunk.size, vectors,
                [=](Index row, Index v) { output.set(row, v, load(bias + v * kLanes)); });
    bias = nullptr;
  }
  for (const Term& term : affine.terms) {
    const Right kernel = weights[term.weights];
    if (term.choices) {
      each_choice(term, chunk, [=](Index sample, Index row) {
        for (Index v = 0; v < vectors; ++v)
          output.set(sample, v, output.get(sample, v) + load(kernel.at(row, v)));
      });
    } else {
      const Left input = chunk.values(term.input).left();
      multiply(
          {{0, chunk.size}, term.input.width, {0, vectors}, input, kernel, output.result(), !bias, bias});
      bias = nullptr;
    }
  }
}

// Takes the gradient of an affine map's output back to its kernel and its inputs, but not to its bias.
[[gnu::noinline]] inline void backward(const Affine& affine, const Weights& weights, const Chunk& chunk,
                                       Rows grad, const Grads& grads) {
  const Index vectors = affine.bias.vectors();
  for (const Term& term : affine.terms) {
    const Result kernel_grad = grads[term.weights];
    if (term.choices) {
      each_choice(term, chunk, [=](Index sample, Index row) {
        for (Index v = 0; v < vectors; ++v) add_to(kernel_grad.at(row, v), grad.get(sample, v));
      });
      continue;
    }
    const Left inputs = chunk.values(term.input).left().transposed();
    multiply({{0, term.input.width}, chunk.size, {0, vectors}, inputs, grad.right(), kernel_grad, true});
    if (term.flow == Flow::kStops) continue;
    multiply({{0, chunk.size},
              vectors * kLanes,
              {0, term.input.vectors()},
              grad.left(),  //
              weights.transposed(term.weights),
              chunk.grad(term.input).result(),
              term.flow == Flow::kAdds});
  }
}

inline void activate(const Dense& layer, const Chunk& chunk) {
  const Rows x = chunk.values(layer.output);
  const auto apply = [&](auto function) {
    each_vector(chunk.size, layer.output.vectors(),
                [=](Index row, Index v) { x.set(row, v, function(x.get(row, v))); });
  };
  switch (layer.activation) {
    case Activation::kTanh:
      // A chunk has room for whole vectors of rows, so the last few rows need no code of their own.
      return each_vector(divide_up(chunk.size, 4), layer.output.vectors(), [=](Index quad, Index v) {
        Vec z[] = {x.get(4 * quad, v), x.get(4 * quad + 1, v), x.get(4 * quad + 2, v),
                   x.get(4 * quad + 3, v)};
        apply_tanh(z);
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) x.set(4 * quad + i, v, z[i]);
      });
    case Activation::kRelu:
      return apply([](Vec z) { return relu(z); });
    case Activation::kElu:
      return apply([](Vec z) { return z > 0.0f ? z : expm1(z); });
    case Activation::kSwish:
      const Rows slope = chunk.values(layer.slope);
      return each_vector(chunk.size, layer.output.vectors(), [=](Index row, Index v) {
        const Vec z = x.get(row, v), gate = 1.0f / (1.0f + exp(-z)), y = z * gate;
        x.set(row, v, y);
        slope.set(row, v, gate + y * (1.0f - gate));
      });
  }
}

// Takes the gradient back through the activation, in place, and adds its sum over the samples to `bias_grad`.
inline void activate_backward(const Dense& layer, const Chunk& chunk, float* bias_grad) {
  const Rows grad = chunk.grad(layer.output);
  const auto apply = [&](const Tensor& tensor, auto function) {
    const Rows saved = chunk.values(tensor);
    add_column_sums(chunk.size, layer.output.vectors(), bias_grad, [=](Index row, Index v) {
      const Vec g = function(saved.get(row, v), grad.get(row, v));
      grad.set(row, v, g);
      return g;
    });
  };
  switch (layer.activation) {
    case Activation::kTanh:
      return apply(layer.output, [](Vec y, Vec g) { return g * (1.0f - y * y); });
    case Activation::kRelu:
      return apply(layer.output, [](Vec y, Vec g) { return y > 0.0f ? g : Vec{}; });
    case Activation::kElu:
      return apply(layer.output, [](Vec y, Vec g) { return y > 0.0f ? g : g * (y + 1.0f); });
    case Activation::kSwish:
      return apply(layer.slope, [](Vec slope, Vec g) { return g * slope; });
  }
}

inline void normalize(const Dense& layer, const Weights& weights, const Chunk& chunk) {
  const Index units = layer.output.width, vectors = layer.output.vectors();
  const float *bias = weights.vector(layer.norm[0]), *scale = weights.vector(layer.norm[1]);
  const Rows x = chunk.values(layer.output), standardized = chunk.values(layer.standardized);
  const Rows inverse_stds = chunk.values(layer.inverse_std);
  const float share = 1 / static_cast<float>(units);
  for (Index row = 0; row < chunk.size; ++row) {
    Vec sum{}, squares{};
    for (Index v = 0; v < vectors; ++v) sum += x.get(row, v);
    const float mean = sum_lanes(sum) * share;
    const auto centred = [&](Index v) { return first_lanes(x.get(row, v) - mean, units - v * kLanes); };
    for (Index v = 0; v < vectors; ++v) squares += centred(v) * centred(v);
    const float inverse_std = *inverse_stds[row] =
        1 / __builtin_sqrtf(sum_lanes(squares) * share + kNormEpsilon);
    for (Index v = 0; v < vectors; ++v) {
      const Vec z = centred(v) * inverse_std;
      standardized.set(row, v, z);
      x.set(row, v, z * load(scale + v * kLanes) + load(bias + v * kLanes));
    }
  }
}

inline void normalize_backward(const Dense& layer, const Weights& weights, const Chunk& chunk,
                               const Grads& grads) {
  const Index units = layer.output.width, vectors = layer.output.vectors();
  const float* scale = weights.vector(layer.norm[1]);
  const Rows grad = chunk.grad(layer.output), z = chunk.values(layer.standardized);
  const Rows inverse_stds = chunk.values(layer.inverse_std);
  const float share = 1 / static_cast<float>(units);
  add_column_sums(chunk.size, vectors, grads.vector(layer.norm[1]),
                  [=](Index row, Index v) { return z.get(row, v) * grad.get(row, v); });
  for (Index row = 0; row < chunk.size; ++row) {
    const auto scaled = [&](Index v) { return grad.get(row, v) * load(scale + v * kLanes); };
    Vec sum{}, sum_along_z{};
    for (Index v = 0; v < vectors; ++v) sum += scaled(v), sum_along_z += scaled(v) * z.get(row, v);
    const float mean = sum_lanes(sum) * share, mean_along_z = sum_lanes(sum_along_z) * share;
    for (Index v = 0; v < vectors; ++v) {
      const Vec g = (scaled(v) - mean - z.get(row, v) * mean_along_z) * *inverse_stds[row];
      grad.set(row, v, first_lanes(g, units - v * kLanes));
    }
  }
}

// Adds up the parts of a layer whose weights a goal generates.
inline void mix(const Dense& layer, const Chunk& chunk) {
  const Rows parts = chunk.values(layer.parts), code = chunk.values(layer.code);
  const Rows output = chunk.values(layer.output);
  const Index vectors = layer.output.vectors(), numbers = layer.code.width;
  each_vector(chunk.size, vectors, [=](Index row, Index v) {
    Vec sum = parts.get(row, v);
    for (Index k = 0; k < numbers; ++k) sum += code[row][k] * parts.get(row, (1 + k) * vectors + v);
    output.set(row, v, sum);
  });
}

// Sets the code's gradient, and replaces the parts with theirs. The first group's bias has its gradient
// already.
inline void mix_backward(const Dense& layer, const Chunk& chunk, float* bias_grad) {
  const Rows parts = chunk.values(layer.parts), code = chunk.values(layer.code);
  const Rows grad = chunk.grad(layer.output), code_grad = chunk.grad(layer.code);
  const Index vectors = layer.output.vectors(), numbers = layer.code.width, width = vectors * kLanes;
  for (Index row = 0; row < chunk.size; ++row) {
    code_grad.set(row, layer.code.vectors() - 1, Vec{});
    for (Index v = 0; v < vectors; ++v) parts.set(row, v, grad.get(row, v));
    for (Index k = 0; k < numbers; ++k) {
      const float number = code[row][k];
      Vec sum{};
      for (Index v = 0, part = (1 + k) * vectors; v < vectors; ++v, ++part) {
        sum += grad.get(row, v) * parts.get(row, part);
        parts.set(row, part, number * grad.get(row, v));
      }
      code_grad[row][k] = sum_lanes(sum);
    }
  }
  add_column_sums({parts.data + width, parts.stride}, chunk.size, numbers * vectors, bias_grad + width);
}

[[gnu::noinline]] inline void forward(const Dense& layer, const Weights& weights, const Chunk& chunk) {
  forward(layer.affine, weights, chunk, chunk.values(layer.code.width ? layer.parts : layer.output));
  if (layer.code.width) mix(layer, chunk);
  if (layer.norm.size) normalize(layer, weights, chunk);
  activate(layer, chunk);
}

[[gnu::noinline]] inline void backward(const Dense& layer, const Weights& weights, const Chunk& chunk,
                                       const Grads& grads) {
  const Rows grad = chunk.grad(layer.output);
  activate_backward(layer, chunk, grads.vector(layer.norm.size ? layer.norm[0] : layer.affine.bias));
  if (layer.norm.size) {
    normalize_backward(layer, weights, chunk, grads);
    add_column_sums(grad, chunk.size, layer.output.vectors(), grads.vector(layer.affine.bias));
  }
  if (layer.code.width) mix_backward(layer, chunk, grads.vector(layer.affine.bias));
  backward(layer.affine, weights, chunk, layer.code.width ? chunk.values(layer.parts) : grad, grads);
}
