// The cube core's instructions, for 16-bit floats and int8.
#pragma once

enum QuantMode_t {
  NoQuant,
  F322F16,
  F322BF16,
  DEQF16,
  VDEQF16,
  QF322B8_PRE,
  VQF322B8_PRE,
  REQ8,
  VREQ8,
};

namespace AscendC {

// The fields are as wide as the vendor's, so a value that is too large is cut short here too.
struct Nd2NzParams {
  uint16_t ndNum = 0, nValue = 0, dValue = 0, srcNdMatrixStride = 0, srcDValue = 0;
  uint16_t dstNzC0Stride = 0, dstNzNStride = 0, dstNzMatrixStride = 0;
};

// Lengths and gaps count 32-byte blocks.
struct DataCopyParams {
  DataCopyParams(uint16_t count = 0, uint16_t length = 0, uint16_t src_gap = 0,
                 uint16_t dst_gap = 0)
      : blockCount(count), blockLen(length), srcStride(src_gap), dstStride(dst_gap) {}
  uint16_t blockCount, blockLen, srcStride, dstStride;
};

struct LoadData2DParams {
  uint16_t startIndex = 0;
  uint8_t repeatTimes = 0;
  uint16_t srcStride = 0;
  uint8_t sid = 0;
  uint16_t dstGap = 0;
  bool ifTranspose = false;
  uint8_t addrMode = 0;
};
using LoadData2dParams = LoadData2DParams;

struct LoadData2dTransposeParams {
  uint16_t startIndex = 0;
  uint8_t repeatTimes = 0;
  uint16_t srcStride = 0, dstGap = 0, dstFracGap = 0;
  uint8_t addrMode = 0;
};

struct MmadParams {
  uint16_t m = 0, n = 0, k = 0;
  uint8_t unitFlag = 0;
  bool cmatrixSource = false, cmatrixInitVal = true, kDirectionAlign = false;
};

struct FixpipeParamsV220 {
  uint16_t nSize = 0, mSize = 0, srcStride = 0;
  uint32_t dstStride = 0;
  QuantMode_t quantPre = NoQuant;
  uint64_t deqScalar = 0;
  uint8_t unitFlag = 0;
  bool reluEn = false, isChannelSplit = false;
};

struct FixpipeConfig {
  bool row_major;
};
inline constexpr FixpipeConfig CFG_ROW_MAJOR{true}, CFG_NZ{false};

}  // namespace AscendC

namespace twin {

void CopyToFractals(Local dst, Global src, Type type, const AscendC::Nd2NzParams& params);
void CopyBlocks(Local dst, Global src, const AscendC::DataCopyParams& params);
void LoadFractals(Local dst, Local src, const AscendC::LoadData2DParams& params);
void TransposeBytes(Local dst, Local src, const AscendC::LoadData2dTransposeParams& params);
void MultiplyFractals(Local c, Local a, Local b, Type type, const AscendC::MmadParams& params);
void StoreFractals(Global dst, Local src, Type type, const AscendC::FixpipeParamsV220& params);

}  // namespace twin

namespace AscendC {

template <class T>
void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const Nd2NzParams& params) {
  twin::CopyToFractals(dst.at, {src.address}, twin::TypeOf<T>(), params);
}

template <class T>
void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const DataCopyParams& params) {
  twin::CopyBlocks(dst.at, {src.address}, params);
}

template <class T>
void LoadData(const LocalTensor<T>& dst, const LocalTensor<T>& src,
              const LoadData2DParams& params) {
  if (params.ifTranspose && sizeof(T) != 2) twin::OutOfRange("LoadData: ifTranspose for this type");
  twin::LoadFractals(dst.at, src.at, params);
}

inline void LoadDataWithTranspose(const LocalTensor<int8_t>& dst, const LocalTensor<int8_t>& src,
                                  const LoadData2dTransposeParams& params) {
  twin::TransposeBytes(dst.at, src.at, params);
}

template <class Sum, class T>
void Mmad(const LocalTensor<Sum>& c, const LocalTensor<T>& a, const LocalTensor<T>& b,
          const MmadParams& params) {
  static_assert(std::is_same_v<T, int8_t> ? std::is_same_v<Sum, int32_t>
                                          : sizeof(T) == 2 && std::is_same_v<Sum, float>,
                "not modelled");
  twin::MultiplyFractals(c.at, a.at, b.at, twin::TypeOf<T>(), params);
}

template <class To, class From, const FixpipeConfig& kConfig>
void Fixpipe(const GlobalTensor<To>& dst, const LocalTensor<From>& src,
             const FixpipeParamsV220& params) {
  static_assert(kConfig.row_major && sizeof(From) == 4, "not modelled");
  static_assert(std::is_same_v<From, To> || (std::is_same_v<From, float> && sizeof(To) == 2),
                "not modelled");
  twin::StoreFractals({dst.address}, src.at, twin::TypeOf<To>(), params);
}

// The rest is only named by CATLASS templates that we never instantiate.
template <class A, class B>
using IsSameType = std::is_same<A, B>;
template <class T>
struct LoadData3DParamsV2 {
  uint16_t channelSize, kExtension, mExtension;
  bool enTranspose, fMatrixCtrl;
};
struct LoadData3DParamsV2Pro {
  uint64_t channelSize, enTranspose, fMatrixCtrl, extConfig, filterConfig;
};
struct IsResetLoad3dConfig {
  bool isSetFMatrix, isSetPadding;
};
enum class FmatrixMode { FMATRIX_LEFT, FMATRIX_RIGHT };
void SetFmatrix(...);
void Load3DSetFMatrixCal(...);
template <class T, class = std::enable_if_t<sizeof(T) != 1 || !std::is_integral_v<T>>>
void LoadDataWithTranspose(const LocalTensor<T>&, const LocalTensor<T>&,
                           const LoadData2dTransposeParams&);
void LoadDataWithSparse(...);
template <class T, const IsResetLoad3dConfig&>
void LoadData(...);
void DataCopy(...);
template <class T, bool>
void SetFixPipeConfig(...);

}  // namespace AscendC
