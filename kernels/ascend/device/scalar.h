// Global memory as the scalar unit sees it: through a private cache that nothing keeps coherent.
#pragma once

#include <type_traits>

#include "kernel_operator.h"

namespace shmem_ops {

// The widest word that a T is a whole number of. A T in memory must be aligned to it.
template <class T>
using WordOf = std::conditional_t<sizeof(T) % sizeof(uint64_t) == 0, uint64_t, uint32_t>;

template <class Word>
__forceinline__ __aicore__ AscendC::GlobalTensor<Word> Words(uint64_t address) {
  AscendC::GlobalTensor<Word> words;
  words.SetGlobalBuffer(reinterpret_cast<__gm__ Word*>(address));
  return words;
}

// Keeps the compiler from moving or merging accesses across a cache operation.
__forceinline__ __aicore__ void CompilerFence() { __asm__ __volatile__("" ::: "memory"); }

constexpr auto kOneLine = AscendC::CacheLine::SINGLE_CACHE_LINE;
constexpr auto kToGm = AscendC::DcciDst::CACHELINE_OUT;

// Element `index` of an array that does not change during the kernel.
template <class T>
__forceinline__ __aicore__ T ReadConstant(uint64_t array, uint64_t index) {
  using Word = WordOf<T>;
  alignas(Word) T value;
  auto words = Words<Word>(array + index * sizeof(T));
  for (uint32_t word = 0; word < sizeof(T) / sizeof(Word); ++word) {
    reinterpret_cast<Word*>(&value)[word] = words.GetValue(word);
  }
  return value;
}

// The current value of a word that another core writes.
template <class Word = uint32_t>
__forceinline__ __aicore__ Word ReadFresh(uint64_t address) {
  auto words = Words<Word>(address);
  CompilerFence();
  AscendC::DataCacheCleanAndInvalid<Word, kOneLine, kToGm>(words);
  CompilerFence();
  return words.GetValue(0);
}

// Writes back and forgets all that the cache holds. `any` is some address in global memory.
__forceinline__ __aicore__ void FlushAllLines(uint64_t any) {
  constexpr auto kAllLines = AscendC::CacheLine::ENTIRE_DATA_CACHE;
  CompilerFence();
  AscendC::DataCacheCleanAndInvalid<uint32_t, kAllLines, kToGm>(Words<uint32_t>(any));
  CompilerFence();
}

// Writes a line that only this core writes, and lets everybody see it.
template <class T>
__aicore__ inline void Publish(uint64_t line, const T& value) {
  auto words = Words<uint32_t>(line);
  for (uint32_t word = 0; word < sizeof(T) / sizeof(uint32_t); ++word) {
    words.SetValue(word, reinterpret_cast<const uint32_t*>(&value)[word]);
  }
  CompilerFence();
  AscendC::DataCacheCleanAndInvalid<uint32_t, kOneLine, kToGm>(words);
  CompilerFence();
}

}  // namespace shmem_ops
