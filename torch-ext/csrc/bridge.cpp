#include "shmem-torch/csrc/bridge.h"

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <array>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "shmem-torch/src/torch/ffi.rs.h"

// torch's headers use members of these that the libstdc++ of a manylinux system does not export.
template class std::basic_stringbuf<char>;
template class std::basic_stringstream<char>;
template class std::basic_ostringstream<char>;

namespace shmem {
namespace {

using torch::stable::detail::from;
using torch::stable::detail::StableLibrary;
using torch::stable::detail::to;

constexpr size_t kMaxOperators = 64;

std::optional<Dispatch> dispatch;

// The dispatcher gives a kernel no context, so each operator needs a function of its own.
template <size_t Index>
void kernel(StableIValue* slots, uint64_t /*arguments*/, uint64_t /*results*/) {
  Stack stack(slots);
  const rust::String error = (*dispatch)(Index, stack);
  if (!error.empty()) throw std::runtime_error(std::string(error));
}

template <size_t... Indices>
constexpr auto kernels(std::index_sequence<Indices...> /*unused*/) {
  return std::array{&kernel<Indices>...};
}

rust::Slice<const int64_t> slice(torch::headeronly::IntHeaderOnlyArrayRef values) {
  return {values.data(), values.size()};
}

Tensor wrap(const Blob& blob, int32_t dtype) {
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_create_tensor_from_blob(
      reinterpret_cast<void*>(blob.address), 2, blob.shape.data(), blob.strides_elems.data(), 0,
      dtype, aoti_torch_device_type_cpu(), 0, &handle));
  return Tensor(handle);
}

}  // namespace

std::unique_ptr<Tensor> Stack::take_tensor(size_t index) {
  return std::make_unique<Tensor>(to<Tensor>(slots_[index]));
}

std::unique_ptr<Tensor> Stack::take_optional_tensor(size_t index) {
  auto tensor = to<std::optional<Tensor>>(slots_[index]);
  return tensor && tensor->defined() ? std::make_unique<Tensor>(std::move(*tensor)) : nullptr;
}

rust::String Stack::take_string(size_t index) {
  // Not `to<std::string>`, which leaks a copy of the string.
  const std::unique_ptr<StringOpaque, decltype(&torch_delete_string)> handle(
      to<StringHandle>(slots_[index]), &torch_delete_string);
  const char* data = nullptr;
  size_t len_bytes = 0;
  TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle.get(), &data));
  TORCH_ERROR_CODE_CHECK(torch_string_length(handle.get(), &len_bytes));
  return rust::String::lossy(data, len_bytes);
}

int64_t Stack::take_int(size_t index) { return to<int64_t>(slots_[index]); }

rust::Vec<int64_t> Stack::take_ints(size_t index) {
  rust::Vec<int64_t> values;
  for (int64_t value : to<std::vector<int64_t>>(slots_[index])) values.push_back(value);
  return values;
}

double Stack::take_float(size_t index) { return to<double>(slots_[index]); }

bool Stack::take_bool(size_t index) { return to<bool>(slots_[index]); }

int32_t Stack::take_optional_dtype(size_t index) {
  return to<std::optional<int32_t>>(slots_[index]).value_or(-1);
}

void Stack::put_result(size_t index, const Tensor& tensor) { slots_[index] = from(tensor); }

void define(size_t index, rust::Str name, rust::Str arguments, Dispatch handler) {
  dispatch = handler;
  // Never destroyed: at exit, the dispatcher may be gone first.
  static auto* schemas =
      new StableLibrary(StableLibrary::Kind::FRAGMENT, "shmem", nullptr, __FILE__, __LINE__);
  // For every device, so that a tensor on the wrong one gets our error, on every rank.
  static auto* implementations = new StableLibrary(StableLibrary::Kind::IMPL, "shmem",
                                                   "CompositeExplicitAutograd", __FILE__, __LINE__);
  schemas->def((std::string(name) + std::string(arguments)).c_str());
  implementations->impl(std::string(name).c_str(),
                        kernels(std::make_index_sequence<kMaxOperators>()).at(index));
}

std::unique_ptr<Tensor> from_implementation(size_t address) {
  // A handle points to an `at::Tensor`, which is nothing but the address of its implementation.
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(
      aoti_torch_new_tensor_handle(reinterpret_cast<AtenTensorHandle>(&address), &handle));
  return std::make_unique<Tensor>(handle);
}

Description describe(const Tensor& tensor, bool is_written) {
  Description description{};
  int32_t layout = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_layout(tensor.get(), &layout));
  description.strided = layout == aoti_torch_layout_strided();
  if (description.strided) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &description.dtype));
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &description.device_type));
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &description.storage_bytes));
    description.device_index = tensor.get_device_index();
    description.offset_elems = tensor.storage_offset();
    description.shape = slice(tensor.sizes());
    description.strides_elems = slice(tensor.strides());
    if (description.storage_bytes > 0) {
      // Asking to write gives a copy-on-write tensor a storage of its own.
      description.address =
          reinterpret_cast<size_t>(is_written ? tensor.data_ptr() : tensor.const_data_ptr());
    }
  }
  return description;
}

std::unique_ptr<Tensor> empty(rust::Slice<const int64_t> shape,
                              rust::Slice<const int64_t> strides_elems, int32_t dtype,
                              const Tensor& neighbour) {
  int32_t device_type = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(neighbour.get(), &device_type));
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(static_cast<int64_t>(shape.size()), shape.data(),
                                                  strides_elems.data(), dtype, device_type,
                                                  neighbour.get_device_index(), &handle));
  return std::make_unique<Tensor>(handle);
}

void lend_to_python(const Tensor& tensor) {
  StableIValue slot = from(tensor);
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("shmem::_lend", "", &slot, TORCH_ABI_VERSION));
}

size_t thread_count() { return torch::stable::get_num_threads(); }

void parallel_for(size_t workers, const PoolJob& job) {
  torch::stable::parallel_for(0, static_cast<int64_t>(workers), 1, [&](int64_t begin, int64_t end) {
    for (int64_t worker = begin; worker < end; ++worker) job.run(worker);
  });
}

void matmul(const Blob& a, const Blob& b, const Blob& addend, const Blob& c, int32_t dtype) {
  const Tensor left = wrap(a, dtype), right = wrap(b, dtype), out = wrap(c, dtype);
  if (addend.address == 0) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_cpu_mm_out(out.get(), left.get(), right.get()));
  } else {
    TORCH_ERROR_CODE_CHECK(aoti_torch_cpu_addmm_out(out.get(), wrap(addend, dtype).get(),
                                                    left.get(), right.get(), 1.0, 1.0));
  }
}

}  // namespace shmem
