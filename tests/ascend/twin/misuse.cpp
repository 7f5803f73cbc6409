// Kernels that each break one of the hardware's rules. `twin-misuse NAME` runs one on a single
// block, and prints what the twin made of it. Rank 1 is on another server, and runs nothing.

#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <iostream>
#include <map>

#include "acl/acl.h"
#include "shmem.h"
#include "src/device.h"

using namespace AscendC;

namespace {

constexpr auto kLoaded = HardEvent::MTE2_MTE3;
const LocalTensor<uint8_t> ub = TBuf<TPosition::VECCALC>().Get<uint8_t>();
const LocalTensor<float> floats = ub.ReinterpretCast<float>();
const LocalTensor<half> l1 = TBuf<TPosition::A1>().Get<half>();
const LocalTensor<half> l0a = TBuf<TPosition::A2>().Get<half>();
const LocalTensor<half> l0b = TBuf<TPosition::B2>().Get<half>();
const LocalTensor<float> l0c = TBuf<TPosition::CO1>().Get<float>();
GlobalTensor<uint8_t> heap, outside;
GlobalTensor<uint32_t> words;

void Load(uint32_t ub_bytes, uint32_t gm_bytes = 4096, uint16_t rows = 1) {
  DataCopyPad(ub[ub_bytes], heap[gm_bytes], {rows, 64, 0, 0, 0}, {});
}

void Put(GlobalTensor<uint8_t> dst) { aclshmemx_mte_put_nbi(dst, ub, {1, 64, 64, 64}, 0, 0); }

void Signal(int pe = 0) {
  aclshmemx_signal_op(reinterpret_cast<int32_t*>(heap.address), 1, ACLSHMEM_SIGNAL_SET, pe);
}

uint8_t* const scratch = reinterpret_cast<uint8_t*>(190 << 10);
uint8_t* Pointer(GlobalTensor<uint8_t> at) { return reinterpret_cast<uint8_t*>(at.address); }

void RocePut(GlobalTensor<uint8_t> dst = heap[4096], GlobalTensor<uint8_t> src = heap[4096]) {
  aclshmemx_roce_put_nbi(Pointer(dst), Pointer(src), scratch, 64, 1, 0);
}

void Quiet() { aclshmemx_roce_quiet(1, scratch, 0); }

void SdmaPut(int pe = 0, uint32_t event = 2) {
  aclshmemx_sdma_put_nbi(Pointer(heap[4096]), Pointer(outside), scratch, 64, 64, pe, event);
}

void SdmaQuiet() { aclshmemx_sdma_quiet(scratch, 64, 2); }

void Multiply(uint8_t unit_flag, uint16_t cols = 16) {
  Mmad(l0c, l0a, l0b, {16, cols, 16, unit_flag});
  PipeBarrier<PIPE_M>();
}

void StoreProduct(uint8_t unit_flag) {
  Fixpipe<float, float, CFG_ROW_MAJOR>(GlobalTensor<float>{outside.address}, l0c,
                                       {16, 1, 16, 16, NoQuant, 0, unit_flag});
}

void Flush() {
  DataCacheCleanAndInvalid<uint32_t, CacheLine::SINGLE_CACHE_LINE, DcciDst::CACHELINE_OUT>(words);
}

void Poll() {
  for (Flush(); words.GetValue(0) == 0; Flush()) GetSystemCycle();
}

void PollAndLoad() {
  Poll();
  Load(0);
}

void LoadFractals(LocalTensor<half> dst, uint16_t first) {
  LoadData2DParams params;
  params.startIndex = first;
  params.repeatTimes = 2;
  params.srcStride = 1;
  LoadData(dst, l1, params);
}

// What the AIC and the two AIVs do.
struct Kernel {
  std::function<void()> cube, first, second;
};

Kernel OnCube(std::function<void()> body) { return {body, {}, {}}; }
Kernel OnVectors(std::function<void()> first, std::function<void()> second = {}) {
  return {{}, first, second};
}

// clang-format off
const std::map<std::string, Kernel> kKernels = {
  {"nothing wrong", OnVectors([] {
     Load(0, 8192); SetFlag<kLoaded>(0); WaitFlag<kLoaded>(0); Put(heap[4096]);
     SetFlag<HardEvent::MTE3_S>(0); WaitFlag<HardEvent::MTE3_S>(0); Signal();
     RocePut(); Quiet(); Put(heap[8192]);
   }, PollAndLoad)},
  {"nothing wrong with SDMA", OnVectors([] { SdmaPut(); SdmaQuiet(); Signal(); }, PollAndLoad)},
  {"nothing wrong with unit flags", OnCube([] {
     for (int tile = 0; tile < 2; ++tile) { Multiply(2); Multiply(3); StoreProduct(3); }
   })},
  {"unit flag never set", OnCube([] { Multiply(2); StoreProduct(3); })},
  {"unit flag never cleared", OnCube([] { Multiply(3); Multiply(3); })},
  {"unit flag left set", OnCube([] { Multiply(3); })},
  {"unit flags partly cleared", OnCube([] { Multiply(3, 32); StoreProduct(3); })},
  {"unit flag only in Mmad", OnCube([] { Multiply(3); StoreProduct(0); })},
  {"unit flag dropped", OnCube([] { Multiply(3); StoreProduct(3); Multiply(0); })},
  {"SDMA not enabled", OnVectors([] { SdmaPut(); })},
  {"SDMA on a cube", OnCube([] { SdmaPut(); })},
  {"SDMA to another server", OnVectors([] { SdmaPut(1); })},
  {"SDMA never quiet", OnVectors([] { SdmaPut(); })},
  {"SDMA signalled early", OnVectors([] { SdmaPut(); Signal(); SdmaQuiet(); }, PollAndLoad)},
  {"SDMA event in use", OnVectors([] { SetFlag<HardEvent::MTE3_MTE2>(0); SdmaPut(0, 0); })},
  {"too long", OnVectors(Poll)},
  {"host memory", OnVectors([] { uint8_t host[64]; DataCopyPad(ub, {uint64_t(host)}, {1, 64, 0, 0, 0}, {}); })},
  {"no event", OnVectors([] { Load(0, 8192); Put(heap[4096]); })},
  {"no barrier", OnVectors([] { Duplicate(floats, 1, 8); Add(floats[8], floats, floats, 8); })},
  {"early signal", OnVectors([] { Put(heap[4096]); Signal(); }, PollAndLoad)},
  {"stale line", OnVectors([] { while (words.GetValue(0) == 0) GetSystemCycle(); },
                           [] { GetSystemCycle(); GetSystemCycle(); Signal(); })},
  {"two writers", OnVectors([] { words.SetValue(0, 1); Flush(); },
                            [] { words.SetValue(15, 1); Flush(); })},
  {"no flush", OnVectors([] { words.SetValue(0, 1); })},
  {"UB overflow", OnVectors([] { Load(192 * 1024 - 32); })},
  {"L1 overflow", OnCube([] { LoadFractals(l0a, 1023); })},
  {"L0 overflow", OnCube([] { LoadFractals(l0a[127 * 256], 0); })},
  {"UB overlap", OnVectors([] { Muls(floats[8], floats, 2, 16); })},
  {"L0 overlap", OnCube([] { LoadFractals(l0b, 0); LoadFractals(l0b[256], 2); })},
  {"UB misaligned", OnVectors([] { Load(16); })},
  {"L0 misaligned", OnCube([] { LoadFractals(l0a[16], 0); })},
  {"too many rows", OnVectors([] { Load(0, 0, 4096); })},
  {"half a byte of int4", OnVectors([] {
     Cast(ub[64].ReinterpretCast<half>(), ub.ReinterpretCast<int4b_t>(), RoundMode::CAST_NONE, 3);
   })},
  {"gathered too early", OnVectors([] {
     uint64_t kept; Duplicate(floats, 1, 64); GatherMask(floats[64], floats, 1, false, 0, {1, 1, 8, 0}, kept);
   })},
  {"one-row Mmad", OnCube([] { Mmad(l0c, l0a, l0b, {1, 16, 16}); })},
  {"put on a cube", OnCube([] { Put(heap); })},
  {"event set twice", OnVectors([] { SetFlag<kLoaded>(0); SetFlag<kLoaded>(0); })},
  {"event may be set twice", OnVectors([] {
     SetFlag<kLoaded>(0); WaitFlag<kLoaded>(0); SetFlag<kLoaded>(0);
   })},
  {"event left set", OnVectors([] { SetFlag<kLoaded>(0); })},
  {"reserved event", OnVectors([] { SetFlag<kLoaded>(6); })},
  {"flag past its count", OnCube([] {
     for (int set = 0; set < 16; ++set) CrossCoreSetFlag<2, PIPE_FIX>(0);
   })},
  {"reserved flag", OnCube([] { CrossCoreSetFlag<2, PIPE_FIX>(8); })},
  {"remote address not in the heap", OnVectors([] { Put(outside); })},
  {"remote address past the heap", OnVectors([] { Put(heap[(2 << 20) - 32]); })},
  {"only one AIV sets", {[] { CrossCoreWaitFlag(0); }, [] { CrossCoreSetFlag<2, PIPE_MTE3>(0); }, {}}},
  {"event never set", OnVectors([] { WaitFlag<kLoaded>(0); })},
  {"MTE put to another server", OnVectors([] { aclshmemx_mte_put_nbi(heap, ub, {1, 64, 64, 64}, 1, 0); })},
  {"MTE get from another server", OnVectors([] { aclshmemx_mte_get_nbi(ub, heap, {1, 64, 64, 64}, 1, 0); })},
  {"signal to another server", OnVectors([] { Signal(1); })},
  {"RoCE put from outside the heap", OnVectors([] { RocePut(heap, outside); })},
  {"RoCE put to outside the heap", OnVectors([] { RocePut(outside, heap); })},
  {"RoCE put from past the heap", OnVectors([] { RocePut(heap, heap[(2 << 20) - 32]); })},
  {"RoCE get to outside the heap", OnVectors([] {
     aclshmemx_roce_get_nbi(Pointer(outside), Pointer(heap), scratch, 64, 1, 0);
   })},
  {"RoCE on a cube", OnCube([] { RocePut(); })},
  {"RoCE not enabled", OnVectors([] { RocePut(); })},
  {"RoCE from two cores", OnVectors([] { RocePut(); Quiet(); }, [] { RocePut(heap, heap); Quiet(); })},
  {"RoCE source reused early", OnVectors([] { RocePut(); Put(heap[4096]); Quiet(); })},
  {"RoCE never quiet", OnVectors([] { RocePut(); })},
};
// clang-format on

}  // namespace

int main(int, char** arguments) {
  const Kernel& kernel = kKernels.at(arguments[1]);
  aclshmemx_uniqueid_t id;
  aclshmemx_init_attr_t attributes;
  if (!strstr(arguments[1], "not enabled")) {
    attributes.option_attr.data_op_engine_type =
        data_op_engine_type_t(ACLSHMEM_DATA_OP_ROCE | ACLSHMEM_DATA_OP_SDMA);
  }
  if (aclshmemx_get_uniqueid(&id)) return 1;
  const int rank = fork() == 0;
  setenv("TWIN_NO_HOST", "1", true);
  if (arguments[1] == std::string("too long")) setenv("TWIN_CLOCK_SPEED", "10000", true);
  setenv("TWIN_SERVER", rank ? "far" : "near", true);
  void* memory = nullptr;
  if (aclrtSetDevice(0) || aclrtMalloc(&memory, 64, ACL_MEM_MALLOC_HUGE_FIRST) ||
      aclshmemx_set_attr_uniqueid_args(rank, 2, 2 << 20, &id, &attributes) ||
      aclshmemx_init_attr(ACLSHMEMX_INIT_WITH_UNIQUEID, &attributes)) {
    return 1;
  }
  outside.SetGlobalBuffer(static_cast<uint8_t*>(memory));
  heap.SetGlobalBuffer(static_cast<uint8_t*>(aclshmem_calloc(1, 2 << 20)));
  if (rank == 1) return 0;
  heap.address = (heap.address + 63) / 64 * 64;
  wait(nullptr);
  words.address = heap.address;
  twin::Launch(1, nullptr, [&] {
    SetSyncBaseAddr(twin::kFlagBase);
    aclshmemx_instance_ctx_set(0);
    PrintTimeStamp(0x10000 + 7);
    const auto& body = twin::OnCube()     ? kernel.cube
                       : GetSubBlockIdx() ? kernel.second
                                          : kernel.first;
    if (body) body();
  });
  std::cout << (aclrtSynchronizeDevice() == ACL_SUCCESS ? "no fault" : aclGetRecentErrMsg());
}
