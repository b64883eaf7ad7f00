// The description of a network's stages. `layout.py` writes it, as one array of integers.
//
// A vector holds neighbouring units of one sample, so widths are padded to whole vectors, with zeros.
#pragma once

#include "simd.h"

// Items that lie elsewhere in the same array.
template <class Item>
struct List {
  Index offset, size;

  const Item* begin() const { return reinterpret_cast<const Item*>(&offset + offset); }
  const Item* end() const { return begin() + size; }
  const Item& operator[](Index i) const { return begin()[i]; }
};

// Parameters [rows, groups * width]. `weights.h` says how they are packed.
struct Matrix {
  Index rows, groups, width;  // each group, such as a gate, is padded by itself
  Index is_head;
  Index flat_at, at;    // where it starts among the flat parameters, and among the packed ones
  Index transposed_at;  // where its transpose starts, or -1 if no gradient flows back through it

  Index vectors() const { return groups * divide_up(width, kLanes); }
};

// An array [samples, width] in a chunk's memory, or a wave's.
struct Tensor {
  Index width, stride;
  Index at, grad_at;  // where it and its gradient start, in floats for each sample; -1 for none

  Index vectors() const { return divide_up(width, kLanes); }
};

// What the backward pass does with the gradient of a term's input.
enum class Flow : Index { kStops, kSets, kAdds };

// One input of a layer, with its rows of the layer's kernel.
struct Term {
  Tensor input;
  Matrix weights;
  Index choices;  // if not 0, each column of the input picks one of so many rows
  Flow flow;
};

// A bias plus the sum of its terms.
struct Affine {
  List<Term> terms;
  Matrix bias;
};

enum class Activation : Index { kTanh, kRelu, kElu, kSwish };

struct Dense {
  Affine affine;
  Tensor output;
  Activation activation;
  Tensor slope;         // of swish, whose output does not give it
  List<Matrix> norm;    // a layer norm's bias and scale, or nothing
  Tensor standardized;  // what that has made of the sums
  Tensor inverse_std;
  // Where a goal generates the weights, the affine map gives `parts`: a group for each number of the goal's
  // `code`, after one that is taken whole. Otherwise both have width 0.
  Tensor code, parts;
};

// The encoder of a list of objects, as `policy/attention.py` defines it.
struct Attention {
  Index argument;  // its lists [samples, slots, features + 1], among the call's last arguments
  Index slots, heads;
  Affine affine;
  Tensor context;  // what that gives: the first layer's shift, and then each head's query
  Matrix first_kernel, second_kernel, second_bias;
  Tensor objects, hidden, embedded;  // these have a row for each object of a chunk, and none for empty slots
  Tensor present;                    // the number of each sample's objects
  Tensor shares;                     // the softmax over them, with a row for each sample and head
  Tensor output;
};

enum class Cell : Index { kGru, kLstm, kMinGru };

struct Memory {
  Cell cell;
  Index column;  // where its state starts among the policy's memory
  Affine affine;
  List<Matrix> recurrent;  // the kernel that reads the previous output, if there is one
  Tensor gates, from_hidden, output;
  Tensor states[2];  // the output and an LSTM's cell before each step. They have one more step than the rest.
  Tensor squashed_cell;
};

// An input, copied into a chunk from some columns of the features, or from an encoder's output.
struct Input {
  Index encoder;  // -1 for the features
  Index column;
  Tensor tensor;
};

// An array [images, height, width, channels]. Zeros surround each image for padded convolutions.
struct Map {
  Index height, width, channels, border;
  Index stride;    // from one image to the next
  Index at;        // in a wave's memory, in floats for each image
  Index local_at;  // in a thread's

  Index pixels() const { return height * width; }
  Index line() const { return width * channels; }
  Index offset(Index image, Index y, Index x = 0) const {
    return image * stride + ((y + border) * (width + 2 * border) + x + border) * channels;
  }
};

enum class ImageOp : Index { kConv, kMaxPool, kRelu };

// Image layer i writes map i + 1.
struct ImageLayer {
  ImageOp op;
  Index skip;                       // a map that is added to a convolution, or -1
  Index window, stride, top, left;  // the last two are the padding
  Index relu;
  List<Matrix> params;  // a convolution's kernel and bias
};

// An array of a call: images, lists of objects, or the output of the user's encoder.
struct EncoderInput {
  const void* data;
  bool is_bytes;  // or else floats
};

// Gives a vector for each sample. One that has no layers is the user's, and XLA computes it.
struct Encoder {
  Index argument;  // its images or its output, among the call's last arguments
  List<ImageLayer> layers;
  List<Map> maps;
  List<Matrix> dense;  // the kernel and the bias
  Tensor flat;         // the last map
  Tensor output;
  Index group;          // the images that a thread takes at once
  Index local_floats;   // for each of them
  Index multiply_adds;  // of the convolutions, for each
  Range conv_params;
};

struct Body {
  List<Input> inputs;
  List<Attention> attentions;
  List<Dense> goal;  // the layer that gives its code, or none
  List<Dense> layers;
  List<Memory> memory;  // one or none
  Index memory_is_first;
  Range encoders;
  Index multiply_adds;  // for each sample, without the encoders
  Range params;         // with those of its heads, and without the encoders'
};

// The first lines of a chunk's panels. See `distribution.h` and `loss.h`.
struct Panels {
  Index head, head_grad, shift, shift_grad, mask, discrete, continuous, noise, log_probs, per_sample;
};

struct Network {
  Index packed_size, transposed_size;
  List<Matrix> matrices;
  List<Encoder> encoders;
  List<Body> bodies;
  Index is_joint;  // whether the critic needs the actor's body, so that the two cannot run apart
  Affine actor_head, critic_head;
  List<Affine> log_std_head;  // one or none
  Matrix log_std;
  List<Index> branches;
  Index squash;
  Panels panels;
  Index chunk_floats;                     // for each sample
  Index forward_floats, backward_floats;  // of a wave, for each sample

  const Body& actor() const { return bodies[0]; }
  const Body& critic() const { return bodies[bodies.size - 1]; }
  // The actor's outputs are the logits, and then the means.
  Index continuous() const { return log_std.width; }
  Index logits() const { return actor_head.bias.width - continuous(); }
};
