// The arrays that the kernels allocate.
#pragma once

#include <sys/mman.h>

#include <new>

#include "simd.h"

// An array that starts on a cache line. Its contents are undefined until they are written.
template <class Element>
class Buffer {
 public:
  explicit Buffer(Index size = 0) { reserve(size); }
  Buffer(Buffer&& other) : data_(std::exchange(other.data_, nullptr)), size_(std::exchange(other.size_, 0)) {}
  ~Buffer() { ::operator delete(data_, kAlignment); }

  Element* data() const { return data_; }
  Element& operator[](Index i) const { return data_[i]; }

  // Makes room for `size` elements, and returns the first. It keeps none of the contents.
  Element* reserve(Index size) {
    if (size > size_) grow(size);
    return data_;
  }

 private:
  static constexpr std::align_val_t kAlignment{64};
  Element* data_ = nullptr;
  Index size_ = 0;

  [[gnu::noinline]] void grow(Index size) {
    void* fresh = ::operator new(size * sizeof(Element), kAlignment);
    ::operator delete(data_, kAlignment);
    data_ = static_cast<Element*>(fresh), size_ = size;
#ifdef MADV_HUGEPAGE
    // Large arrays live for one call, and would otherwise spend much of it in page faults.
    constexpr Index kHugePage = 2 << 20;
    const Index begin = reinterpret_cast<Index>(fresh), first = round_up(begin, kHugePage);
    const Index pages = (begin + size * static_cast<Index>(sizeof(Element)) - first) / kHugePage;
    if (pages > 0) madvise(reinterpret_cast<void*>(first), pages * kHugePage, MADV_HUGEPAGE);
#endif
  }
};

inline void clear(float* first, Index count) { std::memset(first, 0, count * sizeof(float)); }
inline void copy(const float* source, Index count, float* target) {
  std::memcpy(target, source, count * sizeof(float));
}
