// This file holds the memory in which a thread works on one chunk.
#pragma once

#include <initializer_list>
#include <new>

#include "chunk.h"
#include "network.h"

// A Floats is an array that starts on a cache line. Its contents are undefined until they are written.
class Floats {
 public:
  explicit Floats(Index size = 0) { reserve(size); }
  Floats(const Floats&) = delete;
  ~Floats() { ::operator delete(data_, kAlignment); }

  float* data() const { return data_; }

  void reserve(Index size) {
    if (size <= size_) return;
    void* fresh = ::operator new(size * sizeof(float), kAlignment);
    ::operator delete(data_, kAlignment);
    data_ = static_cast<float*>(fresh), size_ = size;
  }

 private:
  static constexpr std::align_val_t kAlignment{64};
  float* data_ = nullptr;
  Index size_ = 0;
};

// A Scratch names the panels in the calling thread's memory, which the thread keeps between calls.
class Scratch {
 public:
  Panel features;                                      // its line -1 holds the bias's input
  Panel head, head_grad;                               // outputs of a head, and the loss's gradient on them
  Panel mask, discrete, continuous, noise, log_probs;  // see distribution.h
  Panel per_sample;                                    // a few numbers for each sample
  Panel grads[2];                                      // on a layer's outputs and on its inputs, in turn
  float* transposed;                                   // [samples, transposed_stride]
  Index transposed_stride;

  static constexpr Index kPerSample = 4;

  explicit Scratch(const Network& net) : lines_(net.widest + 1) {
    transposed_stride = round_up(net.widest, 32) + 16;
    const Index outputs = net.actor_head.outputs, depth = net.deepest();
    const Index lines = 1 + net.critic_features() + 7 * outputs + kPerSample + (2 + 3 * depth) * lines_;
    static thread_local Floats memory;
    memory.reserve(lines * Panel::kStride + kChunkRows * transposed_stride);
    Panel next{memory.data()};
    auto take = [&next](Index count) { return std::exchange(next, next.from(count)); };
    features = take(1 + net.critic_features()).from(1);
    for (Panel* panel : {&head, &head_grad, &mask, &discrete, &continuous, &noise, &log_probs}) {
      *panel = take(outputs);
    }
    per_sample = take(kPerSample);
    for (Panel& panel : grads) panel = take(lines_);
    layers_ = take(3 * depth * lines_);
    transposed = next.data;
  }

  // A hidden layer's output, after the activation. Line -1 holds the next bias's input.
  Panel output(Index layer) const { return layers_.from(3 * layer * lines_ + 1); }
  // What its layer norm has standardized. Line -1 holds one over the standard deviation.
  Panel standardized(Index layer) const { return output(layer).from(lines_); }
  // The derivative of its activation, where that does not follow from the output.
  Panel derivative(Index layer) const { return output(layer).from(2 * lines_); }
  // The input of a hidden layer, or for layer `depth` that of a head.
  Panel input(Index layer) const { return layer ? output(layer - 1) : features; }

 private:
  Index lines_;
  Panel layers_;
};
