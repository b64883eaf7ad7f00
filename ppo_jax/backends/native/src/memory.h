// The recurrent cells of `policy/recurrent.py`, forward and backward through a chunk's steps.
//
// Only the product with the previous output runs a step at a time. That with the input, and the gradients of
// both kernels, are taken for all steps at once. The gates' gradients overwrite the gates.
#pragma once

#include "layers.h"

constexpr float kForgetBias = 1.0f;

// Runs one memory on a chunk.
class Recurrence {
 public:
  // `ended` says after which rows the state is cleared. It is null for single steps.
  Recurrence(const Memory& memory, const Weights& weights, const Chunk& chunk, const bool* ended)
      : memory_(memory),
        weights_(weights),
        chunk_(chunk),
        ended_(ended),
        count_(chunk.sequences.count()),
        vectors_(memory.output.vectors()) {}

  // Copies each sequence's first state from an array [sequences, width] that ends at `end`.
  void start(const float* states, const float* end, Index width) const {
    const Index size = memory_.output.width;
    for (Index i = 0; i < count_; ++i) {
      const float* state = states + chunk_.sequences.start_of(chunk_.row(i)) * width + memory_.column;
      for (Index part = 0; part < parts(); ++part) {
        copy_padded(state + part * size, end, size, chunk_.values(memory_.states[part])[i]);
      }
    }
  }

  // Copies each sequence's last state to such an array.
  void finish(float* states, Index width) const {
    const Index size = memory_.output.width;
    for (Index i = 0; i < count_; ++i) {
      float* state = states + chunk_.sequences.start_of(chunk_.row(i)) * width + memory_.column;
      for (Index part = 0; part < parts(); ++part) {
        copy(chunk_.values(memory_.states[part])[chunk_.size + i], size, state + part * size);
      }
    }
  }

  [[gnu::noinline]] void forward() const {
    ::forward(memory_.affine, weights_, chunk_, chunk_.values(memory_.gates));
    for (Index first = 0; first < chunk_.size; first += count_) {
      const Range step{first, first + count_};
      for (const Matrix& kernel : memory_.recurrent) {
        multiply({step,
                  kernel.rows,
                  {0, kernel.vectors()},
                  chunk_.values(memory_.states[0]).left(),
                  weights_[kernel],
                  chunk_.values(memory_.from_hidden).result(),
                  is_lstm()});
      }
      switch (memory_.cell) {
        case Cell::kGru:
          gru(step);
          break;
        case Cell::kLstm:
          lstm(step);
          break;
        case Cell::kMinGru:
          mingru(step);
          break;
      }
      clear_ended(step, [&](const Tensor& state, Index row) { return chunk_.values(state)[row + count_]; });
    }
  }

  // The gradient of the states holds one step, in its first rows: what later steps want of that one's result.
  [[gnu::noinline]] void backward(const Grads& grads) const {
    const Rows gates = chunk_.values(memory_.gates), from_hidden = chunk_.values(memory_.from_hidden);
    for (Index part = 0; part < parts(); ++part) {
      clear(chunk_.grad(memory_.states[part]).data, count_ * memory_.states[part].stride);
    }
    for (Index first = chunk_.size - count_; first >= 0; first -= count_) {
      const Range step{first, first + count_};
      clear_ended(step, [&](const Tensor& state, Index row) { return chunk_.grad(state)[row - first]; });
      switch (memory_.cell) {
        case Cell::kGru:
          gru_backward(step);
          break;
        case Cell::kLstm:
          lstm_backward(step);
          break;
        case Cell::kMinGru:
          mingru_backward(step);
          break;
      }
      if (first == 0 || !memory_.recurrent.size) continue;
      const Matrix& kernel = memory_.recurrent[0];
      multiply({{0, count_},
                kernel.vectors() * kLanes,
                {0, vectors_},
                from_hidden.from(first).left(),
                weights_.transposed(kernel),
                chunk_.grad(memory_.states[0]).result(),
                !is_lstm()});
    }
    for (const Matrix& kernel : memory_.recurrent) {
      const Left previous = chunk_.values(memory_.states[0]).left().transposed();
      multiply({{0, kernel.rows},
                chunk_.size,
                {0, kernel.vectors()},
                previous,
                from_hidden.right(),
                grads[kernel],
                true});
    }
    add_column_sums(gates, chunk_.size, memory_.affine.bias.vectors(), grads.vector(memory_.affine.bias));
    ::backward(memory_.affine, weights_, chunk_, gates, grads);
  }

 private:
  const Memory& memory_;
  const Weights& weights_;
  const Chunk& chunk_;
  const bool* const ended_;
  const Index count_, vectors_;

  // An LSTM adds both products, so its `from_hidden` is its `gates`.
  bool is_lstm() const { return memory_.cell == Cell::kLstm; }
  Index parts() const { return is_lstm() ? 2 : 1; }

  // Clears `line(state, row)` for each row of a step that ends an episode.
  template <class Line>
  void clear_ended(Range step, Line line) const {
    if (!ended_) return;
    for (Index row = step.first; row < step.end; ++row) {
      if (!ended_[chunk_.row(row)]) continue;
      for (Index part = 0; part < parts(); ++part) clear(line(memory_.states[part], row), vectors_ * kLanes);
    }
  }

  // In the functions below, row i is sequence i at this step, and gate g of vector v is vector g * n + v.
  Rows at(const Tensor& tensor, Range step) const { return chunk_.values(tensor).from(step.first); }
  Rows after(const Tensor& state, Range step) const { return chunk_.values(state).from(step.end); }
  Rows output_grad(Range step) const { return chunk_.grad(memory_.output).from(step.first); }

  // The gates are taken in one pass and the state in another, since one long chain would stall the CPU.
  void gru(Range step) const {
    const Rows gates = at(memory_.gates, step), hidden = at(memory_.from_hidden, step);
    const Rows before = at(memory_.states[0], step), next = after(memory_.states[0], step);
    const Rows output = at(memory_.output, step);
    const Index n = vectors_;
    each_vector(count_, n, [=](Index i, Index v) {
      gates.set(i, v, sigmoid(gates.get(i, v) + hidden.get(i, v)));
      gates.set(i, n + v, sigmoid(gates.get(i, n + v) + hidden.get(i, n + v) + kForgetBias));
    });
    each_vector(count_, n, [=](Index i, Index v) {
      const Vec candidate = tanh(gates.get(i, 2 * n + v) + gates.get(i, v) * hidden.get(i, 2 * n + v));
      const Vec state = candidate + gates.get(i, n + v) * (before.get(i, v) - candidate);
      gates.set(i, 2 * n + v, candidate);
      output.set(i, v, state);
      next.set(i, v, state);
    });
  }

  void gru_backward(Range step) const {
    const Rows gates = at(memory_.gates, step), hidden = at(memory_.from_hidden, step);
    const Rows before = at(memory_.states[0], step), later = chunk_.grad(memory_.states[0]);
    const Rows direct = output_grad(step);
    const Index n = vectors_;
    each_vector(count_, n, [=](Index i, Index v) {
      const Vec reset = gates.get(i, v), update = gates.get(i, n + v), candidate = gates.get(i, 2 * n + v);
      const Vec grad = direct.get(i, v) + later.get(i, v), kept = grad * update, replaced = grad - kept;
      const Vec d_candidate = replaced * (1.0f - candidate * candidate), d_hidden = d_candidate * reset;
      const Vec d_update = replaced * update * (before.get(i, v) - candidate);
      const Vec d_reset = d_hidden * hidden.get(i, 2 * n + v) * (1.0f - reset);
      gates.set(i, v, d_reset), gates.set(i, n + v, d_update), gates.set(i, 2 * n + v, d_candidate);
      hidden.set(i, v, d_reset), hidden.set(i, n + v, d_update), hidden.set(i, 2 * n + v, d_hidden);
      later.set(i, v, kept);
    });
  }

  void lstm(Range step) const {
    const Rows gates = at(memory_.gates, step), output = at(memory_.output, step);
    const Rows before = at(memory_.states[1], step), squashed = at(memory_.squashed_cell, step);
    const Rows next_output = after(memory_.states[0], step), next_cell = after(memory_.states[1], step);
    const Index n = vectors_;
    each_vector(count_, n, [=](Index i, Index v) {
      gates.set(i, v, sigmoid(gates.get(i, v)));
      gates.set(i, n + v, sigmoid(gates.get(i, n + v) + kForgetBias));
      gates.set(i, 2 * n + v, tanh(gates.get(i, 2 * n + v)));
      gates.set(i, 3 * n + v, sigmoid(gates.get(i, 3 * n + v)));
    });
    each_vector(count_, n, [=](Index i, Index v) {
      const Vec cell = gates.get(i, n + v) * before.get(i, v) + gates.get(i, v) * gates.get(i, 2 * n + v);
      const Vec shown = tanh(cell), state = gates.get(i, 3 * n + v) * shown;
      squashed.set(i, v, shown), output.set(i, v, state);
      next_output.set(i, v, state), next_cell.set(i, v, cell);
    });
  }

  void lstm_backward(Range step) const {
    const Rows gates = at(memory_.gates, step), direct = output_grad(step);
    const Rows before = at(memory_.states[1], step), squashed = at(memory_.squashed_cell, step);
    const Rows later_output = chunk_.grad(memory_.states[0]), later_cell = chunk_.grad(memory_.states[1]);
    const Index n = vectors_;
    each_vector(count_, n, [=](Index i, Index v) {
      const Vec input = gates.get(i, v), forget = gates.get(i, n + v), candidate = gates.get(i, 2 * n + v);
      const Vec output = gates.get(i, 3 * n + v), shown = squashed.get(i, v);
      const Vec d_shown = (direct.get(i, v) + later_output.get(i, v)) * output;
      const Vec d_cell = later_cell.get(i, v) + d_shown * (1.0f - shown * shown);
      const Vec d_candidate = d_cell * input, kept = d_cell * forget;
      gates.set(i, v, d_candidate * candidate * (1.0f - input));
      gates.set(i, n + v, kept * before.get(i, v) * (1.0f - forget));
      gates.set(i, 2 * n + v, d_candidate * (1.0f - candidate * candidate));
      gates.set(i, 3 * n + v, d_shown * shown * (1.0f - output));
      later_cell.set(i, v, kept);
    });
  }

  void mingru(Range step) const {
    const Rows gates = at(memory_.gates, step), output = at(memory_.output, step);
    const Rows before = at(memory_.states[0], step), next = after(memory_.states[0], step);
    const Index n = vectors_;
    each_vector(count_, n, [=](Index i, Index v) {
      const Vec update = sigmoid(gates.get(i, v) + kForgetBias);
      const Vec state = update * before.get(i, v) + (1.0f - update) * gates.get(i, n + v);
      gates.set(i, v, update), output.set(i, v, state), next.set(i, v, state);
    });
  }

  void mingru_backward(Range step) const {
    const Rows gates = at(memory_.gates, step), direct = output_grad(step);
    const Rows before = at(memory_.states[0], step), later = chunk_.grad(memory_.states[0]);
    const Index n = vectors_;
    each_vector(count_, n, [=](Index i, Index v) {
      const Vec update = gates.get(i, v), grad = direct.get(i, v) + later.get(i, v);
      const Vec replaced = grad * (1.0f - update);
      gates.set(i, v, replaced * update * (before.get(i, v) - gates.get(i, n + v)));
      gates.set(i, n + v, replaced);
      later.set(i, v, grad * update);
    });
  }
};
