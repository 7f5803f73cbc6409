// Ascend C's tensors and buffers. They hold addresses, and only the twin's model follows them.
#pragma once

namespace AscendC {
struct int4b_t {};
}  // namespace AscendC

namespace twin {

template <class T>
constexpr Type TypeOf() {
  if constexpr (std::is_same_v<T, AscendC::int4b_t>) {
    return Type::kI4;
  } else if constexpr (std::is_same_v<T, uint16_t>) {
    return Type::kU16;
  } else if constexpr (std::is_integral_v<T>) {
    static_assert(std::is_same_v<T, int8_t> || std::is_same_v<T, int32_t>, "not modelled");
    return sizeof(T) == 1 ? Type::kI8 : Type::kI32;
  } else if constexpr (sizeof(T) == 2) {
    return std::is_same_v<T, half> ? Type::kF16 : Type::kBf16;
  } else {
    static_assert(std::is_same_v<T, float>, "not modelled");
    return Type::kF32;
  }
}

}  // namespace twin

namespace AscendC {

enum class TPosition { GM, A1, A2, B1, B2, C1, C2, CO1, CO2, VECIN, VECOUT, VECCALC, C2PIPE2GM };

template <class T>
struct GlobalTensor {
  void SetGlobalBuffer(__gm__ T* data) { address = reinterpret_cast<uint64_t>(data); }
  GlobalTensor operator[](uint64_t index) const { return {address + index * sizeof(T)}; }

  T GetValue(uint64_t index) const {
    static_assert(std::is_unsigned_v<T> && sizeof(T) >= 4, "not modelled");
    return twin::ScalarLoad((*this)[index].address, sizeof(T));
  }
  void SetValue(uint64_t index, T value) {
    static_assert(std::is_unsigned_v<T> && sizeof(T) >= 4, "not modelled");
    twin::ScalarStore((*this)[index].address, sizeof(T), value);
  }

  uint64_t address = 0;
};

template <class T>
struct LocalTensor {
  LocalTensor operator[](uint32_t index) const { return {at + uint64_t{index} * sizeof(T)}; }
  template <class U>
  LocalTensor<U> ReinterpretCast() const {
    return {at};
  }
  template <class Address>
  void SetAddr(const Address&);

  twin::Vector Vector() const { return {at, twin::TypeOf<T>()}; }

  twin::Local at;
};

template <TPosition kPosition>
struct TBuf {
  template <class T>
  LocalTensor<T> Get() const {
    using twin::Space;
    return {{kPosition == TPosition::VECCALC ? Space::kUb
             : kPosition == TPosition::A1    ? Space::kL1
             : kPosition == TPosition::A2    ? Space::kL0A
             : kPosition == TPosition::B2    ? Space::kL0B
             : kPosition == TPosition::CO1   ? Space::kL0C
                                             : Space::kUnmodelled}};
  }
};

// CATLASS asks for each buffer whole, so there is nothing to allocate.
struct TPipe {
  template <class Buffer>
  void InitBuffer(Buffer&, uint32_t) {}
  void Destroy() {}
};

}  // namespace AscendC

inline AscendC::TPipe* GetTPipePtr() {
  static AscendC::TPipe pipe;
  return &pipe;
}
