// Elements in memory, to and from fp32.
#pragma once

#include <cmath>
#include <cstring>

#include "twin.h"

namespace twin {

#ifdef __aarch64__
using NativeHalf = __fp16;
#else
using NativeHalf = _Float16;
#endif

// Not for int4.
constexpr uint64_t SizeOf(Type type) {
  return type == Type::kI8 ? 1 : type == Type::kF32 || type == Type::kI32 ? 4 : 2;
}

template <class T>
T Get(const void* bytes, uint64_t index = 0) {
  T value;
  memcpy(&value, static_cast<const char*>(bytes) + index * sizeof(T), sizeof(T));
  return value;
}

template <class T>
void Put(void* bytes, uint64_t index, T value) {
  memcpy(static_cast<char*>(bytes) + index * sizeof(T), &value, sizeof(T));
}

inline float Widen(Type type, const uint8_t* bytes, uint64_t index) {
  if (type == Type::kF32) return Get<float>(bytes, index);
  if (type == Type::kI32) return Get<int32_t>(bytes, index);
  if (type == Type::kI8) return Get<int8_t>(bytes, index);
  // In two's complement, and the low half of a byte first.
  if (type == Type::kI4) return ((bytes[index / 2] >> index % 2 * 4 & 15) ^ 8) - 8;
  if (type == Type::kF16) return Get<NativeHalf>(bytes, index);
  const uint32_t bits = uint32_t{Get<uint16_t>(bytes, index)} << 16;
  return Get<float>(&bits);
}

// Rounds to nearest, with ties to even.
inline void Narrow(Type type, uint8_t* bytes, uint64_t index, float value) {
  if (type == Type::kF32) return Put(bytes, index, value);
  if (type == Type::kF16) return Put(bytes, index, NativeHalf(value));
  const auto bits = Get<uint32_t>(&value);
  const uint16_t rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  Put<uint16_t>(bytes, index, std::isnan(value) ? 0x7FFF : rounded);
}

}  // namespace twin
