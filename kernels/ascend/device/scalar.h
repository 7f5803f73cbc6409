// Global memory as the scalar unit sees it: through a private cache that nothing keeps coherent.
#pragma once

#include "kernel_operator.h"

namespace shmem_ops {

__aicore__ inline AscendC::GlobalTensor<uint32_t> Words(uint64_t address) {
  AscendC::GlobalTensor<uint32_t> words;
  words.SetGlobalBuffer(reinterpret_cast<__gm__ uint32_t*>(address));
  return words;
}

// Keeps the compiler from moving or merging accesses across a cache operation.
__aicore__ inline void CompilerFence() { __asm__ __volatile__("" ::: "memory"); }

constexpr auto kOneLine = AscendC::CacheLine::SINGLE_CACHE_LINE;
constexpr auto kToGm = AscendC::DcciDst::CACHELINE_OUT;

// Element `index` of an array that does not change during the kernel.
template <class T>
__aicore__ inline T ReadConstant(uint64_t array, uint64_t index) {
  T value;
  auto words = Words(array + index * sizeof(T));
  for (uint32_t word = 0; word < sizeof(T) / sizeof(uint32_t); ++word) {
    reinterpret_cast<uint32_t*>(&value)[word] = words.GetValue(word);
  }
  return value;
}

// The current value of a word that another core writes.
__aicore__ inline uint32_t ReadFresh(uint64_t address) {
  auto words = Words(address);
  CompilerFence();
  AscendC::DataCacheCleanAndInvalid<uint32_t, kOneLine, kToGm>(words);
  CompilerFence();
  return words.GetValue(0);
}

// Writes a line that only this core writes, and lets everybody see it.
template <class T>
__aicore__ inline void Publish(uint64_t line, const T& value) {
  auto words = Words(line);
  for (uint32_t word = 0; word < sizeof(T) / sizeof(uint32_t); ++word) {
    words.SetValue(word, reinterpret_cast<const uint32_t*>(&value)[word]);
  }
  CompilerFence();
  AscendC::DataCacheCleanAndInvalid<uint32_t, kOneLine, kToGm>(words);
  CompilerFence();
}

}  // namespace shmem_ops
