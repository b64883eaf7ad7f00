// This file holds the description of an MLP policy. `layout.py` writes it, as one array of integers.
#pragma once

#include "simd.h"

enum class Activation : Index { kTanh, kRelu, kElu, kSwish };

// A Layer is a dense layer, and where its parameters are in the flat vector.
struct Layer {
  Index inputs, outputs;
  // The bias, and then the kernel. Together they are a matrix [1 + inputs, outputs], whose first input is 1.
  Index dense_at;
  // The layer norm's bias, and then its scale; or -1.
  Index norm_at;

  bool has_norm() const { return norm_at >= 0; }
};

// A Body is the hidden layers below a head. There may be none.
struct Body {
  const Layer* layers;
  Index depth;

  const Layer& operator[](Index i) const { return layers[i]; }
  const Layer* end() const { return layers + depth; }
  // The layer that reads the features.
  const Layer& first(const Layer& head) const { return depth ? *layers : head; }
};

// A Network is an actor and a critic. In the array, the layers of both bodies and the branches follow it.
struct Network {
  Index params;                     // the length of the flat vector
  Index actor_depth, critic_depth;  // the hidden layers in each body
  Index widest;                     // of the hidden layers and the heads
  Activation activation;
  Index shared;  // whether the two bodies are one
  Index branches, continuous;
  Index log_std_at;
  Layer actor_head, critic_head;

  Body actor_body() const { return {reinterpret_cast<const Layer*>(this + 1), actor_depth}; }
  Body critic_body() const { return {actor_body().end(), critic_depth}; }
  Index deepest() const { return actor_depth > critic_depth ? actor_depth : critic_depth; }
  Index choices(Index branch) const { return reinterpret_cast<const Index*>(critic_body().end())[branch]; }

  // With two bodies, the flat vector holds the actor's layers, the critic's from here on, and then log_std.
  Index critic_at() const { return critic_body().first(critic_head).dense_at; }

  // The actor's outputs are the logits, and then the means.
  Index logits() const { return actor_head.outputs - continuous; }
  // The actor's features are the first of the critic's.
  Index actor_features() const { return actor_body().first(actor_head).inputs; }
  Index critic_features() const { return critic_body().first(critic_head).inputs; }
};
