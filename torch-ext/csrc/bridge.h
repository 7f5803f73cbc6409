// What Rust needs from libtorch, through the stable ABI alone. It knows no operator.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <memory>

#include "rust/cxx.h"

namespace shmem {

struct Blob;
struct Description;
struct PoolJob;

using Tensor = torch::stable::Tensor;

// The dispatcher's stack during one call. Each argument must be taken exactly once.
class Stack {
 public:
  explicit Stack(StableIValue* slots) : slots_(slots) {}

  std::unique_ptr<Tensor> take_tensor(size_t index);
  std::unique_ptr<Tensor> take_optional_tensor(size_t index);
  rust::String take_string(size_t index);
  int64_t take_int(size_t index);
  rust::Vec<int64_t> take_ints(size_t index);
  double take_float(size_t index);
  bool take_bool(size_t index);
  int32_t take_optional_dtype(size_t index);
  void put_result(size_t index, const Tensor& tensor);

 private:
  StableIValue* slots_;
};

using Dispatch = rust::Fn<rust::String(size_t, Stack&)>;

void define(size_t index, rust::Str name, rust::Str arguments, Dispatch handler);
std::unique_ptr<Tensor> from_implementation(size_t address);
Description describe(const Tensor& tensor, bool is_written);
std::unique_ptr<Tensor> empty(rust::Slice<const int64_t> shape,
                              rust::Slice<const int64_t> strides_elems, int32_t dtype,
                              const Tensor& neighbour);
void lend_to_python(const Tensor& tensor);
size_t thread_count();
void parallel_for(size_t workers, const PoolJob& job);
void matmul(const Blob& a, const Blob& b, const Blob& addend, const Blob& c, int32_t dtype);

}  // namespace shmem
