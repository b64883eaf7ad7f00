// The layers of an image encoder, forward and backward, on a group of a few images.
//
// A convolution is the matrix product of patches and weights. The product reads the patches where they lie,
// through tables of offsets, so they are never copied. A group is small enough to stay in the cache.
#pragma once

#include "layers.h"

// One of the call's arrays [rows, height, width, channels], of bytes or of floats.
struct Images {
  EncoderInput all;
  const Index* rows;  // of a group's images
};

[[gnu::noinline]] inline void scale_bytes(const uint8_t* __restrict bytes, Index count,
                                          float* __restrict target) {
  Index i = 0;
  for (; i + 64 <= count; i += 64) {
    for (int k = 0; k < 64; ++k)
      target[i + k] = bytes[i + k] * (1.0f / 255);  // a fixed length, so in vectors
  }
  for (; i < count; ++i) target[i] = bytes[i] * (1.0f / 255);
}

// Runs an encoder's layers on `count` images.
class ImageGroup {
 public:
  // `kept` is the wave's memory, which has room for `capacity` images, and the group starts at image `first`.
  // The last map goes there. If the group `trains`, all maps do, and their gradients are the thread's.
  ImageGroup(const Encoder& encoder, const Weights& weights, float* kept, Index capacity, Range images,
             bool trains)
      : encoder_(encoder),
        weights_(weights),
        kept_(kept),
        capacity_(capacity),
        first_(images.first),
        count_(images.size()),
        trains_(trains) {
    static thread_local Buffer<float> memory;
    local_ = memory.reserve(encoder.local_floats * count_);
  }

  [[gnu::noinline]] void forward(const Images& images) const {
    read(images);
    for (Index i = 0; i < encoder_.layers.size; ++i) {
      if (map(i + 1).border) clear(values(i + 1), count_ * map(i + 1).stride);
      switch (encoder_.layers[i].op) {
        case ImageOp::kConv:
          convolve(i);
          break;
        case ImageOp::kMaxPool:
          pool(i);
          break;
        case ImageOp::kRelu:
          rectify(i, i + 1);
          break;
      }
    }
  }

  // Takes the gradient of the last map, which is in the wave's memory, back to the parameters.
  [[gnu::noinline]] void backward(const Images& images, const Grads& grads) const {
    read(images);
    for (Index i = 1; i < encoder_.layers.size; ++i) clear(grad(i), count_ * map(i).stride);
    for (Index i = encoder_.layers.size - 1; i >= 0; --i) {
      switch (encoder_.layers[i].op) {
        case ImageOp::kConv:
          convolve_backward(i, grads);
          break;
        case ImageOp::kMaxPool:
          pool_backward(i);
          break;
        case ImageOp::kRelu:
          rectify_backward(i);
          break;
      }
    }
  }

 private:
  // A map, with its values or its gradient.
  struct Place {
    const Map& map;
    float* data;

    float* at(Index image, Index y, Index x = 0) const { return data + map.offset(image, y, x); }
  };

  // The offsets that a convolution's products need.
  struct Patches {
    Index count, size;
    const int32_t *corners, *elements;  // of each patch in the source, and of each element in a patch
    const int32_t* pixels;              // of each patch's result in the target
    const int32_t* filters;             // of each number in such a result
  };

  const Encoder& encoder_;
  const Weights& weights_;
  float* const kept_;
  const Index capacity_, first_, count_;
  const bool trains_;
  float* local_;

  const Map& map(Index i) const { return encoder_.maps[i]; }
  bool is_last(Index i) const { return i == encoder_.layers.size; }
  float* in_wave(Index at, Index i) const { return kept_ + at * capacity_ + first_ * map(i).stride; }
  float* local(Index i) const { return local_ + map(i).local_at * count_; }
  float* values(Index i) const { return is_last(i) || (trains_ && i) ? in_wave(map(i).at, i) : local(i); }
  float* grad(Index i) const { return is_last(i) ? in_wave(encoder_.flat.grad_at, i) : local(i); }
  Place values_of(Index i) const { return {map(i), values(i)}; }
  Place grad_of(Index i) const { return {map(i), grad(i)}; }

  // Calls `visit` with a pointer into each place, for each vector of their pixels. They have one shape.
  template <class Visit, class... Places>
  void each_pixel_vector(Visit visit, Place first, Places... others) const {
    const Index length = first.map.line();
    const auto along_line = [=](auto... lines) {
      for (Index i = 0; i < length; i += kLanes) visit((lines + i)...);
    };
    for (Index image = 0; image < count_; ++image) {
      for (Index y = 0; y < first.map.height; ++y) along_line(first.at(image, y), others.at(image, y)...);
    }
  }

  // Copies the images to the first map. Bytes become floats from 0 to 1 only here.
  [[gnu::noinline]] void read(const Images& images) const {
    const Map& input = map(0);
    if (input.border) clear(values(0), count_ * input.stride);
    const Index lines = input.border ? input.height : 1, length = input.pixels() * input.channels / lines;
    for (Index image = 0; image < count_; ++image) {
      for (Index y = 0; y < lines; ++y) {
        const Index from = (images.rows[image] * lines + y) * length;
        float* target = values_of(0).at(image, y);
        if (images.all.is_bytes) {
          scale_bytes(static_cast<const uint8_t*>(images.all.data) + from, length, target);
        } else {
          copy(static_cast<const float*>(images.all.data) + from, length, target);
        }
      }
    }
  }

  [[gnu::noinline]] Patches patches(Index i) const {
    const ImageLayer& layer = encoder_.layers[i];
    const Map source = map(i), target = map(i + 1);
    const Index count = count_ * target.pixels(), size = layer.params[0].rows, stride = layer.stride;
    static thread_local Buffer<int32_t> memory;
    int32_t *corners = memory.reserve(2 * count + size + target.channels), *pixels = corners + count;
    int32_t *elements = pixels + count, *filters = elements + size;
    const auto fill = [](int32_t* table, Index length, Index first, Index step) {
      for (Index k = 0; k < length; ++k) table[k] = static_cast<int32_t>(first + k * step);
    };
    for (Index image = 0, patch = 0; image < count_; ++image) {
      for (Index y = 0; y < target.height; ++y, patch += target.width) {
        const Index corner = source.offset(image, y * stride - layer.top, -layer.left);
        fill(corners + patch, target.width, corner, stride * source.channels);
        fill(pixels + patch, target.width, target.offset(image, y), target.channels);
      }
    }
    const Index run = size / layer.window, pitch = source.offset(0, 1) - source.offset(0, 0);
    for (Index y = 0; y < layer.window; ++y) fill(elements + y * run, run, y * pitch, 1);
    fill(filters, target.channels, 0, 1);
    return {count, size, corners, elements, pixels, filters};
  }

  void convolve(Index i) const {
    const ImageLayer& layer = encoder_.layers[i];
    const Matrix &kernel = layer.params[0], &bias = layer.params[1];
    const Patches p = patches(i);
    multiply({{0, p.count},
              p.size,
              {0, kernel.vectors()},
              {values(i), {0, p.corners}, {0, p.elements}},
              weights_[kernel],
              {values(i + 1), {0, p.pixels}},
              false,
              weights_.vector(bias)});
    if (layer.skip >= 0) add(values_of(layer.skip), values_of(i + 1));
    if (layer.relu) rectify(i + 1, i + 1);
  }

  void convolve_backward(Index i, const Grads& grads) const {
    const ImageLayer& layer = encoder_.layers[i];
    const Matrix &kernel = layer.params[0], &bias = layer.params[1];
    const Patches p = patches(i);
    // The gradient of the sums is kept without a border, so that it has a row for each patch.
    Map plain = map(i + 1);
    plain.border = 0, plain.stride = plain.pixels() * plain.channels;
    static thread_local Buffer<float> memory;
    const Rows sums{memory.reserve(count_ * plain.stride), plain.channels};
    const bool relu = layer.relu;
    each_pixel_vector(
        [=](float* sum, float* y, float* g) {
          store(sum, !relu ? load(g) : load(y) > 0.0f ? load(g) : Vec{});
        },
        Place{plain, sums.data}, values_of(i + 1), grad_of(i + 1));
    if (layer.skip >= 0) add({plain, sums.data}, grad_of(layer.skip));
    add_column_sums(sums, p.count, kernel.vectors(), grads.vector(bias));
    multiply({{0, p.size},
              p.count,
              {0, kernel.vectors()},
              {values(i), {0, p.elements}, {0, p.corners}},
              sums.right(),
              grads[kernel],
              true});
    if (i == 0) return;
    // Above the first layer channels are whole vectors, so each vector of a patch is contiguous.
    multiply({{0, p.count},
              plain.channels,
              {0, p.size / kLanes},
              {sums.data, {sums.stride}, {0, p.filters}},
              weights_.transposed(kernel),
              {grad(i), {0, p.corners}, 0, p.elements},
              true});
  }

  [[gnu::noinline]] void add(Place source, Place target) const {
    each_pixel_vector([](float* x, float* y) { add_to(y, load(x)); }, source, target);
  }

  [[gnu::noinline]] void rectify(Index source, Index target) const {
    each_pixel_vector([](float* x, float* y) { store(y, relu(load(x))); }, values_of(source),
                      values_of(target));
  }

  void rectify_backward(Index i) const {
    each_pixel_vector([](float* y, float* g, float* back) { add_to(back, load(y) > 0.0f ? load(g) : Vec{}); },
                      values_of(i + 1), grad_of(i + 1), grad_of(i));
  }

  // Calls `visit(offset, each_input)` for each vector of a pooling's result. `each_input(read)` calls `read`
  // with the offset of each vector in its window.
  template <class Visit>
  void each_window(Index i, Visit visit) const {
    const ImageLayer& layer = encoder_.layers[i];
    const Map source = map(i), target = map(i + 1);
    const auto inside = [&](Index place, Index padding, Index size) {
      const Index first = place * layer.stride - padding;
      return Range{larger(first, 0), smaller(first + layer.window, size)};
    };
    for (Index line = 0; line < count_ * target.height; ++line) {
      const Index image = line / target.height, y = line % target.height;
      for (Index x = 0; x < target.width; ++x) {
        const Range ys = inside(y, layer.top, source.height), xs = inside(x, layer.left, source.width);
        for (Index channel = 0; channel < target.channels; channel += kLanes) {
          visit(target.offset(image, y, x) + channel, [&](auto read) {
            for (Index row = ys.first; row < ys.end; ++row) {
              for (Index column = xs.first; column < xs.end; ++column) {
                read(source.offset(image, row, column) + channel);
              }
            }
          });
        }
      }
    }
  }

  void pool(Index i) const {
    float *source = values(i), *target = values(i + 1);
    each_window(i, [=](Index offset, auto each_input) {
      Vec best = broadcast(-__builtin_inff());
      each_input([&](Index input) {
        const Vec x = load(source + input);
        best = x != x ? x : at_least(best, x);
      });
      store(target + offset, best);
    });
  }

  // Of equal maxima the first gets the gradient, as in XLA.
  void pool_backward(Index i) const {
    float *source = values(i), *target = values(i + 1), *source_grad = grad(i), *target_grad = grad(i + 1);
    each_window(i, [=](Index offset, auto each_input) {
      const Vec best = load(target + offset);
      Vec unclaimed = load(target_grad + offset);
      each_input([&](Index input) {
        const auto is_best = load(source + input) == best;
        add_to(source_grad + input, is_best ? unclaimed : Vec{});
        unclaimed = is_best ? Vec{} : unclaimed;
      });
    });
  }
};
