// The vector type that all kernels compute with, and its elementary functions.
//
// It uses the vector extension of GCC and Clang, so one source serves every instruction set. The build
// defines LANES, the floats in a register. Every function here turns NaN into NaN, so that a diverged run
// stops.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

using Index = int64_t;

constexpr int kLanes = LANES;
using Vec = float __attribute__((vector_size(kLanes * sizeof(float))));
using IntVec = int32_t __attribute__((vector_size(kLanes * sizeof(int32_t))));

constexpr Index smaller(Index a, Index b) { return a < b ? a : b; }
constexpr Index larger(Index a, Index b) { return a > b ? a : b; }
constexpr Index divide_up(Index size, Index unit) { return (size + unit - 1) / unit; }
constexpr Index round_up(Index size, Index unit) { return divide_up(size, unit) * unit; }

struct Range {
  Index first, end;

  Index size() const { return end - first; }
  // Returns one of `count` pieces, which are as equal as can be.
  Range piece(Index number, Index count) const {
    return {first + size() * number / count, first + size() * (number + 1) / count};
  }
  // Returns one of the pieces of this length, of which the last may be shorter.
  Range cut(Index number, Index length) const {
    return {first + number * length, smaller(first + (number + 1) * length, end)};
  }
};

inline Vec broadcast(float x) { return x - Vec{}; }

inline Vec load(const float* source) {
  Vec x;
  std::memcpy(&x, source, sizeof x);
  return x;
}

inline void store(float* target, Vec x) {
  // A store through memcpy could alias anything, and would make the compiler read every pointer again.
  typedef Vec Unaligned __attribute__((aligned(alignof(float))));
  *reinterpret_cast<Unaligned*>(target) = x;
}

inline void add_to(float* target, Vec x) { store(target, load(target) + x); }

inline Vec at_least(Vec x, Vec low) { return low > x ? low : x; }
inline Vec at_most(Vec x, Vec high) { return high < x ? high : x; }
inline Vec relu(Vec x) { return at_least(x, Vec{}); }
inline Vec clamp(Vec x, float low, float high) {
  return at_most(at_least(x, broadcast(low)), broadcast(high));
}

// Returns the lanes of `a` and `b` at these places, where those of `b` are counted from kLanes.
template <int... kPlaces>
inline Vec shuffle(Vec a, Vec b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kPlaces...);
#else
  return __builtin_shuffle(a, b, IntVec{kPlaces...});
#endif
}

using EachLane = std::make_integer_sequence<int, kLanes>;

template <int... kLane>
inline IntVec lane_numbers(std::integer_sequence<int, kLane...>) {
  return IntVec{kLane...};
}

// Returns x with zeros from lane `count` on.
inline Vec first_lanes(Vec x, Index count) {
  return lane_numbers(EachLane{}) < static_cast<int32_t>(count) ? x : Vec{};
}

template <int kBit, int... kLane>
inline Vec flip_lane_bit(Vec x, std::integer_sequence<int, kLane...>) {
  return shuffle<(kLane ^ kBit)...>(x, x);
}

template <int kBit = kLanes / 2>
inline float sum_lanes(Vec x) {
  x += flip_lane_bit<kBit>(x, EachLane{});
  if constexpr (kBit > 1) return sum_lanes<kBit / 2>(x);
  return x[0];
}

// Swaps the lanes of `a` that have kBit set with the lanes of `b` that have it clear.
template <int kBit, int... kLane>
inline void swap_lanes(Vec& a, Vec& b, std::integer_sequence<int, kLane...>) {
  const Vec first = shuffle<(kLane & kBit ? kLanes + kLane - kBit : kLane)...>(a, b);
  b = shuffle<(kLane & kBit ? kLanes + kLane : kLane + kBit)...>(a, b);
  a = first;
}

// Returns the sum of the lanes of each vector. It overwrites them.
template <int kBit = kLanes / 2>
[[gnu::always_inline]] inline Vec sum_each(Vec (&vectors)[kLanes]) {
#pragma GCC unroll 16
  for (int i = 0; i < kBit; ++i) {
    swap_lanes<kBit>(vectors[i], vectors[i + kBit], EachLane{});
    vectors[i] += vectors[i + kBit];
  }
  if constexpr (kBit > 1) return sum_each<kBit / 2>(vectors);
  return vectors[0];
}

// Transposes a square matrix, by exchanging each bit of the row's index with that of the lane's.
template <int kBit = kLanes / 2>
[[gnu::always_inline]] inline void transpose(Vec (&rows)[kLanes]) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (!(i & kBit)) swap_lanes<kBit>(rows[i], rows[i | kBit], EachLane{});
  }
  if constexpr (kBit > 1) transpose<kBit / 2>(rows);
}

// Reads a square matrix as the rows `read(i)`, and gives its columns to `write(i, column)`.
template <class Read, class Write>
[[gnu::always_inline]] inline void copy_transposed(Read read, Write write) {
  Vec square[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) square[i] = read(i);
  transpose(square);
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) write(i, square[i]);
}

inline Vec sqrt(Vec x) {
  Vec root;
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes; ++lane) root[lane] = __builtin_sqrtf(x[lane]);  // becomes one instruction
  return root;
}

// The value e^x in the form power_of_two * (1 + excess), where |excess| is below 0.42.
struct Exponential {
  Vec power_of_two, excess;

  explicit Exponential(Vec x) {
    constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the lowest bits
    x = clamp(x, -88.0f, 89.0f);           // the ends give a power of 0 and of infinity
    const Vec shifted = x * 1.44269504f + kRounder, twos = shifted - kRounder;
    const Vec r = x - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2 in two parts; the first is exact
    power_of_two = (Vec)((((IntVec)shifted + 127) & 255) << 23);
    excess =
        r +
        r * r * (0.5f + r * (0.166665982f + r * (0.0416665033f + r * (8.35988613e-3f + r * 1.39296169e-3f))));
  }
};

inline Vec exp(Vec x) {
  const Exponential e(x);
  return e.power_of_two * (1.0f + e.excess);
}

// Returns e^x - 1 for x <= 0, without losing digits near 0.
inline Vec expm1(Vec x) {
  const Exponential e(x);
  return e.power_of_two * e.excess + (e.power_of_two - 1.0f);
}

// Returns the natural logarithm of a positive, finite x.
inline Vec log(Vec x) {
  constexpr int32_t kRootOfHalf = 0x3f3504f3;  // the bits of 0.7071
  const IntVec twos = ((IntVec)x - kRootOfHalf) >> 23;
  const Vec rest = (Vec)((IntVec)x - twos * (1 << 23));  // from 0.7071 to 1.4142
  const Vec z = (rest - 1.0f) / (rest + 1.0f), s = z * z;
  const Vec series = z * (2.0f + s * (2.0f / 3 + s * (2.0f / 5 + s * (2.0f / 7 + s * (2.0f / 9)))));
  return __builtin_convertvector(twos, Vec) * 0.693147181f + series + x * 0.0f;  // the last term keeps NaN
}

// Replaces each vector with its tanh, from a rational function that was fitted on [-8, 8]. It is
// within 3.1e-7, and never past 1. The steps for one vector wait for each other, so those for several are
// interleaved.
template <int kCount>
[[gnu::always_inline]] inline void apply_tanh(Vec (&x)[kCount]) {
  constexpr float kAbove[] = {2.19391104e-5f, 3.5743125e-3f, 0.134467946f, 1.0f};
  constexpr float kBelow[] = {3.41571724e-4f, 0.0261748007f, 0.467801239f, 1.0f};
  Vec square[kCount], above[kCount], below[kCount];
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i) {
    x[i] = clamp(x[i], -8.0f, 8.0f), square[i] = x[i] * x[i];
    above[i] = broadcast(1.52924409e-8f), below[i] = broadcast(8.54768637e-7f);
  }
#pragma GCC unroll 4
  for (int term = 0; term < 4; ++term) {
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i) {
      above[i] = above[i] * square[i] + kAbove[term], below[i] = below[i] * square[i] + kBelow[term];
    }
  }
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i) x[i] = x[i] * above[i] / below[i];
}

inline Vec tanh(Vec x) {
  Vec one[] = {x};
  apply_tanh(one);
  return one[0];
}

// Its error is that of tanh, and so is large beside a result near 0, which a gate can afford.
inline Vec sigmoid(Vec x) { return 0.5f + 0.5f * tanh(0.5f * x); }
