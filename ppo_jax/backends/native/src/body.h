// Takes a chunk through a body's stages above its image encoders, forward and backward.
#pragma once

#include "attention.h"
#include "memory.h"
#include "wave.h"

// Calls `visit(chunk)` for each chunk of some sequences.
template <class Visit>
inline void each_chunk(const Network& net, const Sequences& sequences, Visit visit) {
  // The product takes rows six at a time, and a memory gives it one row of each sequence.
  constexpr Index kSamples = 96, kFewestSequences = 12;
  const Index size = larger(kSamples / sequences.steps, kFewestSequences);
  for (Index i = 0; i * size < sequences.count(); ++i) {
    visit(Chunk(net, sequences.part(Range{0, sequences.count()}.cut(i, size))));
  }
}

// Runs bodies on one chunk of a wave.
class Pass {
 public:
  Pass(const Network& net, const Weights& weights, const Wave& wave, const Chunk& chunk)
      : net_(net), weights_(weights), wave_(wave), samples_(wave.samples()), chunk_(chunk) {}

  [[gnu::noinline]] void forward(const Body& body) const {
    for (const Input& input : body.inputs) read(input);
    for (const Attention& attention : body.attentions) {
      const void* lists = samples_.encoder_inputs[attention.argument].data;
      AttentionPass(attention, weights_, chunk_).forward(static_cast<const float*>(lists));
    }
    for (const Dense& layer : body.goal) ::forward(layer, weights_, chunk_);
    if (body.memory_is_first) remember(body.memory[0]);
    for (const Dense& layer : body.layers) ::forward(layer, weights_, chunk_);
    if (body.memory.size && !body.memory_is_first) remember(body.memory[0]);
  }

  // Copies the body's part of the memory after the last step into an array like that of the first.
  void store_memory(const Body& body, float* states) const {
    for (const Memory& memory : body.memory) recurrence(memory).finish(states, samples_.memory_width);
  }

  // Takes the gradient that the heads have left back to the body's parameters and to its encoders' outputs.
  [[gnu::noinline]] void backward(const Body& body, const Grads& grads) const {
    if (body.memory.size && !body.memory_is_first) recurrence(body.memory[0]).backward(grads);
    for (Index i = body.layers.size - 1; i >= 0; --i) ::backward(body.layers[i], weights_, chunk_, grads);
    if (body.memory_is_first) recurrence(body.memory[0]).backward(grads);
    for (const Dense& layer : body.goal) ::backward(layer, weights_, chunk_, grads);
    for (const Attention& attention : body.attentions)
      AttentionPass(attention, weights_, chunk_).backward(grads);
    for (const Input& input : body.inputs) {
      if (input.encoder < 0) continue;
      const Rows grad = chunk_.grad(input.tensor), target = wave_.output_grad(net_.encoders[input.encoder]);
      for (Index i = 0; i < chunk_.size; ++i) copy(grad[i], input.tensor.width, target[place_in_wave(i)]);
    }
  }

 private:
  const Network& net_;
  const Weights& weights_;
  const Wave& wave_;
  const Samples& samples_;
  const Chunk& chunk_;

  Recurrence recurrence(const Memory& memory) const { return {memory, weights_, chunk_, samples_.ended}; }

  void remember(const Memory& memory) const {
    recurrence(memory).start(samples_.memory, samples_.memory_end, samples_.memory_width);
    recurrence(memory).forward();
  }

  Index place_in_wave(Index sample) const {
    const Sequences &ours = chunk_.sequences, &all = wave_.sequences();
    return sample / ours.count() * all.count() + (ours.range.first - all.range.first) + sample % ours.count();
  }

  void read(const Input& input) const {
    const Rows target = chunk_.values(input.tensor);
    const Index width = input.tensor.width, size = chunk_.size;
    if (input.encoder < 0) {
      const float *first = samples_.features + input.column, *end = samples_.features_end;
      const Index stride = samples_.feature_width;
      for (Index i = 0; i < size; ++i) copy_padded(first + chunk_.row(i) * stride, end, width, target[i]);
      return;
    }
    const Rows encoded = wave_.output(net_.encoders[input.encoder]);
    for (Index i = 0; i < size; ++i) {
      const float* source = encoded[place_in_wave(i)];
      copy_padded(source, source + width, width, target[i]);
    }
  }
};
