// A stand-in `npu` device for torch, whose memory and streams are the twin's.
//
// The host cannot read its memory. An operator is first tried on zeros, for the shapes of its
// results. It then waits in a task queue, as in torch_npu, and later runs on its stream as torch's
// CPU kernel. Freed memory is overwritten, in the order of the stream that allocated it.

#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/strides.h>
#include <torch/library.h>

#include <atomic>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "acl/acl.h"
#include "twin.h"

namespace {

using at::Tensor;
using Task = std::function<void()>;
constexpr auto kNpu = c10::DeviceType::PrivateUse1;

// A process has one twin, whatever index it gives it.
c10::DeviceIndex own_index = 0;
thread_local aclrtStream current_stream = nullptr;

#define ACL(call)                                                   \
  TORCH_CHECK(aclrtSetDevice(own_index) == 0 && (call) == 0, #call, \
              " failed: ", aclGetRecentErrMsg())

struct Block {
  uint64_t size_bytes;
  aclrtStream stream;
  // A graph, or another stream, may go on using it.
  bool is_kept;
  // If it is in FRACTAL_NZ: the matrix that it holds.
  int64_t rows = 0, cols = 0;
};

// Never destroyed, as tensors may be freed at exit.
auto& mutex = *new std::recursive_mutex;
// Each entry submits something to a stream.
auto& task_queue = *new std::vector<Task>;
auto& blocks = *new std::map<const void*, Block>;
auto& free_blocks = *new std::map<std::pair<aclrtStream, uint64_t>, std::vector<void*>>;

bool IsCapturing(aclrtStream stream) {
  aclmdlRICaptureStatus status;
  ACL(aclmdlRICaptureGetInfo(stream, &status, nullptr));
  return status != ACL_MODEL_RI_CAPTURE_STATUS_NONE;
}

void Enqueue(Task task, aclrtStream stream = current_stream) {
  const std::lock_guard held(mutex);
  task_queue.push_back([stream, own = new Task(std::move(task))] {
    const aclrtHostFunc once = [](void* task) {
      (*std::unique_ptr<Task>(static_cast<Task*>(task)))();
    };
    const aclrtHostFunc often = [](void* task) { (*static_cast<Task*>(task))(); };
    ACL(aclrtLaunchHostFunc(stream, IsCapturing(stream) ? often : once, own));
  });
}

void EmptyTaskQueue() {
  const std::lock_guard held(mutex);
  for (const Task& submit : std::exchange(task_queue, {})) submit();
}

// How long torch_npu's thread leaves a launch in the queue.
std::atomic<int> queue_delay_ms = 2;
bool is_queue_stopped = false;

void Synchronize() {
  EmptyTaskQueue();
  ACL(aclrtSynchronizeStream(current_stream));
}

void* OnHost(const void* data, uint64_t size_bytes) {
  return twin::HostAddress(reinterpret_cast<uint64_t>(data), size_bytes);
}

struct Allocator : c10::Allocator {
  c10::DataPtr allocate(size_t size_bytes) override {
    const c10::Device device(kNpu, own_index);
    if (size_bytes == 0) return {nullptr, device};
    const std::lock_guard held(mutex);
    auto& spare = free_blocks[{current_stream, size_bytes}];
    const bool is_captured = IsCapturing(current_stream);
    void* data = nullptr;
    if (spare.empty() || is_captured) {
      aclmdlRICaptureMode mode = ACL_MODEL_RI_CAPTURE_MODE_RELAXED;
      ACL(aclmdlRICaptureThreadExchangeMode(&mode));
      // torch_npu rounds up to 512 bytes. A scalar unit needs only the rest of its cache line.
      ACL(aclrtMalloc(&data, (size_bytes + 63) / 64 * 64, ACL_MEM_MALLOC_HUGE_FIRST));
      ACL(aclmdlRICaptureThreadExchangeMode(&mode));
    } else {
      data = spare.back();
      spare.pop_back();
    }
    blocks[data] = {size_bytes, current_stream, is_captured};
    return {data, data, Free, device};
  }

  static void Free(void* data) {
    const std::lock_guard held(mutex);
    const Block block = blocks.extract(data).mapped();
    if (block.is_kept || IsCapturing(block.stream)) return;
    Enqueue([=] { memset(OnHost(data, block.size_bytes), 0xFF, block.size_bytes); }, block.stream);
    free_blocks[{block.stream, block.size_bytes}].push_back(data);
  }

  void copy_data(void*, const void*, size_t) const override { TORCH_CHECK(false, "not modelled"); }
};
auto& allocator = *new Allocator;

// A CPU tensor on the same bytes. For FRACTAL_NZ it is a copy, which a task in `fills` fills.
Tensor Alias(const Tensor& x, std::vector<Task>& fills) {
  const auto options = at::TensorOptions(x.dtype());
  const uint64_t size_bytes = x.storage().nbytes();
  if (size_bytes == 0) return at::zeros(x.sizes(), options);
  Tensor whole = at::from_blob(OnHost(x.storage().data(), size_bytes),
                               {int64_t(size_bytes / x.itemsize())}, options);
  const std::lock_guard held(mutex);
  if (const auto found = blocks.find(x.storage().data());
      found != blocks.end() && found->second.rows > 0) {
    const int64_t rows = found->second.rows, cols = found->second.cols;
    const Tensor fractals = whole.view({-1, (rows + 15) / 16 * 16, int64_t(32 / x.itemsize())});
    whole = at::zeros({rows, cols}, options);
    fills.push_back([=] {
      whole.copy_(fractals.transpose(0, 1).flatten(1).narrow(0, 0, rows).narrow(1, 0, cols));
    });
  }
  return whole.as_strided(x.sizes(), x.strides(), x.storage_offset());
}

// Runs `body` on the stream, once its aliases are filled.
void EnqueueWith(std::vector<Task> fills, Task body) {
  Enqueue([=] {
    const c10::InferenceMode untracked;
    for (const Task& fill : fills) fill();
    body();
  });
}

// A copy to or from the host waits for the stream.
void Copy(const Tensor& dst, const Tensor& src) {
  const c10::InferenceMode untracked;
  std::vector<Task> fills;
  const Tensor to = dst.is_cpu()
                        ? at::from_blob(dst.data_ptr(), dst.sizes(), dst.strides(), dst.options())
                        : Alias(dst, fills);
  TORCH_CHECK(fills.empty(), "writing to FRACTAL_NZ is not modelled");
  const Tensor from = src.is_cpu() ? src.clone() : Alias(src, fills);
  EnqueueWith(fills, [=] { to.copy_(from); });
  if (dst.is_cpu() || src.is_cpu()) Synchronize();
}

// The same value for the CPU, with `convert` applied to its tensors.
c10::IValue ForCpu(const c10::IValue& value, const std::function<Tensor(const Tensor&)>& convert) {
  if (value.isDevice()) return c10::Device(c10::kCPU);
  if (value.isTensor()) return value.toTensor().defined() ? convert(value.toTensor()) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t index = 0; index < list.size(); ++index)
    list.set(index, ForCpu(list.get(index), convert));
  return list;
}

torch::jit::Stack RunOnCpu(const c10::OperatorHandle& op, torch::jit::Stack stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  return stack;
}

Tensor Empty(at::IntArrayRef sizes, at::IntArrayRef strides, c10::ScalarType type) {
  const c10::DispatchKeySet key(c10::DispatchKey::PrivateUse1);
  return at::detail::empty_strided_generic(sizes, strides, &allocator, key, type);
}

void Compute(const c10::OperatorHandle& op, const torch::jit::Stack& given,
             torch::jit::Stack& results) {
  const c10::FunctionSchema& schema = op.schema();
  const auto arguments = [&](const std::function<Tensor(const Tensor&)>& convert) {
    torch::jit::Stack stack;
    for (const c10::IValue& value : given) {
      stack.push_back(ForCpu(value, [&](const Tensor& x) {
        if (!x.is_cpu()) return convert(x);
        TORCH_CHECK(x.dim() == 0 || schema.name().find("index") != std::string::npos, schema.name(),
                    ": expected all tensors to be on the same device");
        return x.unsafeGetTensorImpl()->is_wrapped_number() ? x : x.clone();
      }));
    }
    return stack;
  };
  const auto zeros = [](const Tensor& x) { return at::zeros(x.sizes(), x.dtype()); };
  // The `out` forms of these have no tags.
  const bool selects = schema.name() == "aten::nonzero" || schema.name() == "aten::masked_select";
  const bool waits = selects || op.hasTag(at::Tag::data_dependent_output) ||
                     op.hasTag(at::Tag::dynamic_output_shape) ||
                     op.hasTag(at::Tag::nondeterministic_seeded);
  torch::jit::Stack tried, trial_results;
  {
    const c10::InferenceMode untracked;
    try {
      if (!waits) trial_results = RunOnCpu(op, tried = arguments(zeros));
    } catch (const c10::Error&) {
      // Zeros are no valid input, such as for a divisor.
      tried.clear();
    }
    if (tried.empty()) {
      tried = arguments([&](const Tensor& x) {
        const Tensor copy = zeros(x);
        Copy(copy, x);
        return copy;
      });
      trial_results = RunOnCpu(op, tried);
    }
  }
  for (size_t index = 0; index < given.size(); ++index) {
    if (!given[index].isTensor() || !given[index].toTensor().defined()) continue;
    const Tensor& trial = tried[index].toTensor();
    if (given[index].toTensor().sizes() != trial.sizes())
      given[index].toTensor().resize_(trial.sizes());
  }

  std::vector<Task> fills;
  // Each new result's alias, and in place of the others an undefined tensor.
  std::vector<Tensor> outputs(trial_results.size());
  for (size_t index = 0; index < trial_results.size(); ++index) {
    const c10::IValue& trial = trial_results[index];
    TORCH_CHECK(!trial.isTensorList(), schema.name(), " is not modelled");
    const auto same =
        std::find_if(tried.begin(), tried.end(), [&](const auto& x) { return x.is(trial); });
    if (!trial.isTensor() || !trial.toTensor().defined()) {
      results.push_back(trial);
    } else if (same != tried.end()) {
      results.push_back(given[same - tried.begin()]);
    } else {
      const Tensor& x = trial.toTensor();
      results.push_back(Empty(x.sizes(), x.strides(), x.scalar_type()));
      const c10::InferenceMode untracked;
      outputs[index] = Alias(results.back().toTensor(), fills);
    }
  }
  const c10::InferenceMode untracked;
  const torch::jit::Stack aliases = arguments([&](const Tensor& x) { return Alias(x, fills); });
  EnqueueWith(fills, [=] {
    const torch::jit::Stack made = RunOnCpu(op, aliases);
    for (size_t index = 0; index < made.size(); ++index) {
      if (outputs[index].defined()) outputs[index].copy_(made[index].toTensor());
    }
  });
  if (waits) Synchronize();
}

void AnyOperator(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static const std::set<std::string> kOnlyMetadata = {
      "aten::as_strided", "aten::view",         "aten::_reshape_alias",
      "aten::unfold",     "aten::set_",         "aten::is_set_to",
      "aten::resize_",    "aten::view_as_real", "aten::view_as_complex"};
  const std::string& name = op.schema().name();
  const torch::jit::Stack given = torch::jit::pop(*stack, op.schema().arguments().size());
  const auto type = [&](int index) {
    return given[index].isNone() ? c10::get_default_dtype_as_scalartype()
                                 : given[index].toScalarType();
  };
  if (name == "aten::empty") {
    const auto sizes = given[0].toIntVector();
    stack->push_back(Empty(sizes, c10::contiguous_strides(sizes), type(1)));
  } else if (name == "aten::empty_strided") {
    stack->push_back(Empty(given[0].toIntVector(), given[1].toIntVector(), type(2)));
  } else if (name == "aten::_copy_from") {
    Copy(given[1].toTensor(), given[0].toTensor());
    stack->push_back(given[1]);
  } else if (name == "aten::record_stream") {
    const std::lock_guard held(mutex);
    const auto found = blocks.find(given[0].toTensor().storage().data());
    if (found != blocks.end()) found->second.is_kept = true;
  } else if (kOnlyMetadata.count(name)) {
    // Storage that grows is copied by the host, and so must be empty.
    for (c10::IValue& result : RunOnCpu(op, given)) stack->push_back(std::move(result));
  } else {
    Compute(op, given, *stack);
  }
}

aclrtStream HandleOf(const c10::Stream& stream) {
  return reinterpret_cast<aclrtStream>(stream.id());
}

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kNpu; }
  c10::DeviceIndex deviceCount() const noexcept override { return own_index + 1; }
  c10::Device getDevice() const override { return {kNpu, own_index}; }
  c10::Device exchangeDevice(c10::Device) const override { return getDevice(); }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}

  c10::Stream Wrap(aclrtStream stream) const {
    return c10::Stream(c10::Stream::UNSAFE, getDevice(), reinterpret_cast<c10::StreamId>(stream));
  }
  c10::Stream getStream(c10::Device) const override { return Wrap(current_stream); }
  c10::Stream getDefaultStream(c10::Device) const override { return Wrap(nullptr); }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return Wrap(std::exchange(current_stream, HandleOf(stream)));
  }
  c10::Stream getNewStream(c10::Device, int) const override {
    aclrtStream stream;
    ACL(aclrtCreateStream(&stream));
    return Wrap(stream);
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    EmptyTaskQueue();
    ACL(aclrtSynchronizeStream(HandleOf(stream)));
  }
  void synchronizeDevice(c10::DeviceIndex) const override {
    EmptyTaskQueue();
    ACL(aclrtSynchronizeDevice());
  }
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag) const override {
    if (!*event) ACL(aclrtCreateEventExWithFlag(event, ACL_EVENT_SYNC));
    EmptyTaskQueue();
    ACL(aclrtRecordEvent(*event, HandleOf(stream)));
  }
  void block(void* event, const c10::Stream& stream) const override {
    EmptyTaskQueue();
    ACL(aclrtStreamWaitEvent(HandleOf(stream), event));
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    aclrtDestroyEvent(event);
  }
  void recordDataPtrOnStream(const c10::DataPtr&, const c10::Stream&) const override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};

}  // namespace

namespace at_npu::native {

struct OpCommand {
  static void RunOpApiV2(const std::string& name, const std::function<int()>& launch, bool sync);
};

// The launch runs on another thread, unless something empties the queue first.
void OpCommand::RunOpApiV2(const std::string&, const std::function<int()>& launch, bool sync) {
  TORCH_CHECK(!sync, "not modelled");
  const std::lock_guard held(mutex);
  TORCH_CHECK(!is_queue_stopped, "FORCE STOP");
  task_queue.push_back([launch] { TORCH_CHECK(launch() == 0); });
  std::thread([delay = std::chrono::milliseconds(queue_delay_ms)] {
    std::this_thread::sleep_for(delay);
    EmptyTaskQueue();
  }).detach();
}

}  // namespace at_npu::native

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  c10::SetAllocator(kNpu, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.fallback(torch::CppFunction::makeFromBoxedFunction<AnyOperator>());
}

extern "C" {

void stand_in_set_device(int index) {
  own_index = index;
  ACL(aclrtSetDevice(index));
}

void stand_in_empty_task_queue() { EmptyTaskQueue(); }
void stand_in_delay_task_queue(int delay_ms) { queue_delay_ms = delay_ms; }

// As `stop_device` does. The tasks are neither run nor destroyed.
void stand_in_stop_task_queue() {
  const std::lock_guard held(mutex);
  new std::vector(std::exchange(task_queue, {}));
  is_queue_stopped = true;
}

int stand_in_queued_tasks() {
  const std::lock_guard held(mutex);
  return task_queue.size();
}

// The rows and columns of the FRACTAL_NZ matrix in an allocation, to read or to set. They are 0 for
// any other format.
int64_t* stand_in_fractal_shape(const void* data) {
  static int64_t plain[2];
  const std::lock_guard held(mutex);
  const auto found = blocks.find(data);
  return found == blocks.end() ? plain : &found->second.rows;
}
}
