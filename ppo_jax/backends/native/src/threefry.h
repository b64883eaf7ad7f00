// Threefry-2x32 with 20 rounds (Salmon et al., 2011), the hash behind jax's random numbers.
#pragma once

#include "simd.h"

using Words = uint32_t __attribute__((vector_size(kLanes * sizeof(uint32_t))));

// Replaces the counter `x` with its hash under `key`, in each lane.
inline void threefry(const Words (&key)[2], Words (&x)[2]) {
  constexpr int kRotations[8] = {13, 15, 26, 6, 17, 29, 16, 24};
  const Words schedule[3] = {key[0], key[1], key[0] ^ key[1] ^ 0x1bd11bda};
  x[0] += key[0], x[1] += key[1];
#pragma GCC unroll 20
  for (uint32_t round = 0; round < 20; ++round) {
    const int bits = kRotations[round % 8];
    x[0] += x[1];
    x[1] = (x[1] << bits | x[1] >> (32 - bits)) ^ x[0];
    if (round % 4 == 3) {
      const uint32_t injection = round / 4 + 1;
      x[0] += schedule[injection % 3];
      x[1] += schedule[(injection + 1) % 3] + injection;
    }
  }
}

// Hashes `count` elements from `first` on, up to kLanes. `inputs` are the key's words and then the counter's.
[[gnu::always_inline]] inline void threefry_at(const uint32_t* const (&inputs)[4],
                                               uint32_t* const (&outputs)[2], Index first, Index count) {
  Words key[2] = {}, x[2] = {};
  for (int word = 0; word < 2; ++word) {
    std::memcpy(&key[word], inputs[word] + first, count * sizeof(uint32_t));
    std::memcpy(&x[word], inputs[2 + word] + first, count * sizeof(uint32_t));
  }
  threefry(key, x);
  for (int word = 0; word < 2; ++word) std::memcpy(outputs[word] + first, &x[word], count * sizeof(uint32_t));
}
