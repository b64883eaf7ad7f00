// The heads, which turn a chunk's rows into a panel, forward and backward.
#pragma once

#include "layers.h"

// Sets the panel's lanes past the last sample to the bias.
[[gnu::noinline]] inline void forward_head(const Affine& head, const Weights& weights, const Chunk& chunk,
                                           Panel output) {
  const Index outputs = head.bias.width, samples = chunk.size;
  for (Index line = 0; line < outputs; ++line) {
    const Vec bias = broadcast(weights.vector(head.bias)[line]);
    for (Index row = 0; row < samples; row += kLanes) output.set(line, row, bias);
  }
  for (const Term& term : head.terms) {
    const Right kernel = weights[term.weights];
    if (term.choices) {
      each_choice(term, chunk, [=](Index sample, Index row) {
        for (Index line = 0; line < outputs; ++line) output[line][sample] += kernel.at(line, 0)[row];
      });
      continue;
    }
    const Rows input = chunk.values(term.input);
    const Index width = term.input.width;
    for (Index row = 0; row < samples; row += kLanes) {
      for (Index line = 0; line < outputs; ++line) {
        Vec sums[kLanes] = {};
        for (Index unit = 0; unit < width; unit += kLanes) {
          const Vec weight = load(kernel.at(line, 0) + unit);
          const float* x = input[row] + unit;
#pragma GCC unroll 16
          for (int i = 0; i < kLanes; ++i, x += input.stride) sums[i] += load(x) * weight;
        }
        output.set(line, row, output.get(line, row) + first_lanes(sum_each(sums), samples - row));
      }
    }
  }
}

// The panel's lanes past the last sample must be 0.
[[gnu::noinline]] inline void backward_head(const Affine& head, const Weights& weights, const Chunk& chunk,
                                            Panel grad, const Grads& grads) {
  const Index outputs = head.bias.width, samples = chunk.size;
  for (Index line = 0; line < outputs; ++line) {
    Vec sum{};
    for (Index row = 0; row < samples; row += kLanes) sum += grad.get(line, row);
    grads.vector(head.bias)[line] += sum_lanes(sum);
  }
  const Left by_output{grad.data, {grad.stride}, {1}};
  for (const Term& term : head.terms) {
    const Result kernel_grad = grads[term.weights];
    if (term.choices) {
      each_choice(term, chunk, [=](Index sample, Index row) {
        for (Index line = 0; line < outputs; ++line) kernel_grad.at(line, 0)[row] += grad[line][sample];
      });
      continue;
    }
    const Range vectors{0, term.input.vectors()};
    multiply(
        {{0, outputs}, samples, vectors, by_output, chunk.values(term.input).right(), kernel_grad, true});
    if (term.flow == Flow::kStops) continue;
    multiply({{0, samples},
              outputs,
              vectors,
              by_output.transposed(),
              weights[term.weights],  //
              chunk.grad(term.input).result(),
              term.flow == Flow::kAdds});
  }
}
