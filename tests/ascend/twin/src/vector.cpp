// The vector core's instructions.

#include "core.h"
#include "numbers.h"

namespace twin {
namespace {

constexpr uint64_t kRepeatBlocks = 8, kBlockFloats = kBlockBytes / sizeof(float);

Local BlockOf(Strided operand, uint64_t repeat, uint64_t block) {
  return operand.at +
         (repeat * operand.repeat_stride_blocks + block * operand.block_stride_blocks) *
             kBlockBytes;
}

// As the vendor's table of special values has it: a NaN wins, and -0 is less than 0.
float Extreme(Math math, float a, float b) {
  if (std::isnan(a) || std::isnan(b)) return NAN;
  const bool a_is_less = a < b || (a == b && std::signbit(a));
  return a_is_less == (math == Math::kMin) ? a : b;
}

uint16_t Bits(Math math, uint16_t a, uint16_t b, uint16_t filler) {
  return math == Math::kAnd ? a & b : math == Math::kOr ? a | b : math == Math::kNot ? ~a : filler;
}

}  // namespace

void CopyRows(Local ub, Global gm, Rows rows, bool to_gm) {
  Instruction copy(to_gm ? PIPE_MTE3 : PIPE_MTE2, "DataCopyPad");
  copy.Limit("blockCount", rows.count, 1, 4095);
  copy.Limit("blockLen", rows.row_bytes, 1, 2097151);
  const uint64_t padded_bytes = (rows.row_bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
  const uint64_t pitch_bytes = padded_bytes + rows.ub_gap_blocks * kBlockBytes;
  const uint64_t stride_bytes = uint64_t{rows.row_bytes} + rows.gm_gap_bytes;
  uint8_t* ub_bytes = nullptr;
  for (uint64_t row = rows.count; row-- > 0;) {
    const Local at = ub + row * pitch_bytes;
    ub_bytes =
        to_gm ? copy.Read(at, Space::kUb, padded_bytes) : copy.Write(at, Space::kUb, padded_bytes);
  }
  uint8_t* gm_bytes = copy.Touch(gm, {0, rows.row_bytes, stride_bytes, rows.count}, to_gm);
  copy.Queue(
      [=] {
        for (uint64_t row = 0; row < rows.count; ++row) {
          uint8_t *in_ub = ub_bytes + row * pitch_bytes, *in_gm = gm_bytes + row * stride_bytes;
          // The hardware fills the rest of the last block with values of its own choosing.
          if (!to_gm) memset(in_ub + rows.row_bytes, 0xFF, padded_bytes - rows.row_bytes);
          memcpy(to_gm ? in_gm : in_ub, to_gm ? in_ub : in_gm, rows.row_bytes);
        }
      },
      timing::CopyCycles(rows.row_bytes, stride_bytes, rows.count));
}

void Compute(const char* name, Math math, Vector dst, Vector left, Vector right, double scalar,
             int64_t count) {
  Instruction op(PIPE_V, name);
  op.Limit("count", count, 1, INT32_MAX);
  const auto size_bytes = [&](Vector vector) {
    return vector.type == Type::kI4 ? count / 2 : count * SizeOf(vector.type);
  };
  uint8_t* result = op.Write(dst.at, Space::kUb, size_bytes(dst));
  const auto source = [&](Vector src) -> const uint8_t* {
    const uint64_t start = src.at.offset_bytes, dst_start = dst.at.offset_bytes;
    // In place, the write has made all the checks that a read would.
    if (start == dst_start && src.type == dst.type) return result;
    Require(start + size_bytes(src) <= dst_start || dst_start + size_bytes(dst) <= start, name,
            ": its source and its result partly overlap in UB");
    return op.Read(src.at, Space::kUb, size_bytes(src));
  };
  const uint8_t *a = source(left), *b = source(right);
  op.Queue(
      [=] {
        for (int64_t index = 0; index < count; ++index) {
          if (dst.type == Type::kI32) {
            Put<int32_t>(result, index, scalar);
            continue;
          }
          if (dst.type == Type::kU16) {
            Put(result, index,
                Bits(math, Get<uint16_t>(a, index), Get<uint16_t>(b, index), scalar));
            continue;
          }
          float value = math == Math::kFill ? scalar : Widen(left.type, a, index);
          if (math == Math::kAdd) value += Widen(right.type, b, index);
          if (math == Math::kMax || math == Math::kMin)
            value = Extreme(math, value, Widen(right.type, b, index));
          if (math == Math::kDivide) value /= Widen(right.type, b, index);
          if (math == Math::kMultiply) value *= Widen(right.type, b, index);
          if (math == Math::kSqrt) value = std::sqrt(value);
          if (math == Math::kScale) value *= float(scalar);
          if (math == Math::kShift) value += float(scalar);
          if (math == Math::kExp) value = std::exp(value);
          Narrow(dst.type, result, index, value);
        }
      },
      std::max(size_bytes(dst), size_bytes(left)) / timing::kVectorBytesPerCycle);
}

void ComputeRepeats(Math math, Strided dst, Strided left, Strided right, uint64_t elems,
                    uint8_t repeats) {
  Instruction op(PIPE_V, math == Math::kAdd ? "Add" : "Mul");
  op.Limit("mask", elems, 1, kRepeatBlocks * kBlockFloats);
  op.Limit("repeatTime", repeats, 1, 255);
  struct Blocks {
    uint8_t* result;
    const uint8_t *a, *b;
    uint64_t elems;
  };
  std::vector<Blocks> all;
  for (uint64_t repeat = 0; repeat < repeats; ++repeat) {
    for (uint64_t block = 0; block * kBlockFloats < elems; ++block) {
      const Local to = BlockOf(dst, repeat, block);
      uint8_t* result = op.Write(to, Space::kUb, kBlockBytes);
      const auto source = [&](Strided src) {
        const Local from = BlockOf(src, repeat, block);
        return from.offset_bytes == to.offset_bytes ? result
                                                    : op.Read(from, Space::kUb, kBlockBytes);
      };
      all.push_back({result, source(left), source(right),
                     std::min(kBlockFloats, elems - block * kBlockFloats)});
    }
  }
  op.Queue(
      [math, all = std::move(all)] {
        for (const auto& [result, a, b, count] : all) {
          for (uint64_t at = 0; at < count; ++at) {
            const float x = Get<float>(a, at), y = Get<float>(b, at);
            Put(result, at, math == Math::kAdd ? x + y : x * y);
          }
        }
      },
      repeats);
}

void KeepAlternate(Local dst, Strided src, uint8_t pattern, uint16_t repeats) {
  constexpr uint64_t kKept = kBlockFloats / 2;
  Instruction op(PIPE_V, "GatherMask");
  op.Limit("src1Pattern", pattern, 1, 2);
  op.Limit("repeatTimes", repeats, 1, 255);
  std::vector<const uint8_t*> blocks;
  for (uint64_t index = 0; index < repeats * kRepeatBlocks; ++index) {
    const Local at = BlockOf(src, index / kRepeatBlocks, index % kRepeatBlocks);
    blocks.push_back(op.Read(at, Space::kUb, kBlockBytes));
  }
  uint8_t* result = op.Write(dst, Space::kUb, blocks.size() * kKept * sizeof(float));
  op.Queue(
      [=] {
        for (uint64_t at = 0; at < blocks.size() * kKept; ++at) {
          Put(result, at, Get<float>(blocks[at / kKept], at % kKept * 2 + pattern - 1));
        }
      },
      repeats);
}

void SpreadToBlocks(Strided dst, Local src, uint8_t repeats) {
  Instruction op(PIPE_V, "Brcb");
  op.Limit("repeatTime", repeats, 1, 255);
  const uint8_t* values = op.Read(src, Space::kUb, repeats * kRepeatBlocks * sizeof(float));
  std::vector<uint8_t*> blocks;
  for (uint64_t index = 0; index < repeats * kRepeatBlocks; ++index) {
    const Local at = BlockOf(dst, index / kRepeatBlocks, index % kRepeatBlocks);
    blocks.push_back(op.Write(at, Space::kUb, kBlockBytes));
  }
  op.Queue(
      [=] {
        for (uint64_t at = 0; at < blocks.size() * kBlockFloats; ++at) {
          Put(blocks[at / kBlockFloats], at % kBlockFloats, Get<float>(values, at / kBlockFloats));
        }
      },
      repeats);
}

}  // namespace twin
