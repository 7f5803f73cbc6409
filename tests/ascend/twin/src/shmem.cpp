// SHMEM's instances. Ranks are processes of one host, and open the heaps' file through /proc.

#include "shmem.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <mutex>

#include "core.h"

using namespace twin;

namespace {

// SHMEM's own allocations come first, and promise only that the next is aligned to 16 bytes.
constexpr uint64_t kReservedBytes = 48;

struct Instance {
  std::unique_ptr<Heaps> heaps;
  uint64_t base = 0, used_bytes = kReservedBytes;
};

std::mutex mutex;
auto& instances = *new std::map<uint64_t, Instance>;
aclshmem_instance_ctx current{0};

Instance* Find(uint64_t id) {
  const std::lock_guard held(mutex);
  const auto entry = instances.find(id);
  return entry == instances.end() ? nullptr : &entry->second;
}

}  // namespace

int aclshmemx_get_uniqueid(aclshmemx_uniqueid_t* id) {
  *id = {getpid(), memfd_create("twin-heaps", MFD_CLOEXEC)};
  return id->file < 0 ? ACLSHMEM_INVALID_PARAM : ACLSHMEM_SUCCESS;
}

int aclshmemx_set_attr_uniqueid_args(int pe, int pes, int64_t heap_bytes, aclshmemx_uniqueid_t* id,
                                     aclshmemx_init_attr_t* attributes) {
  attributes->my_pe = pe;
  attributes->n_pes = pes;
  attributes->local_mem_size = heap_bytes;
  attributes->comm_args = id;
  return heap_bytes <= int64_t{40} << 30 ? ACLSHMEM_SUCCESS : ACLSHMEM_INVALID_PARAM;
}

int32_t aclshmemx_set_conf_store_tls(bool enable, const char*, uint32_t) {
  return enable ? ACLSHMEM_INVALID_PARAM : ACLSHMEM_SUCCESS;
}

int aclshmemx_init_attr(aclshmemx_bootstrap_t, aclshmemx_init_attr_t* attributes) {
  const uint64_t number = attributes->instance_id, heap_bytes = attributes->local_mem_size;
  if (number > 255 || Find(number) || heap_bytes % (2 << 20) != 0) return ACLSHMEM_INVALID_PARAM;
  const int wanted = attributes->option_attr.data_op_engine_type;
  const Engines engines{bool(wanted & ACLSHMEM_DATA_OP_ROCE), bool(wanted & ACLSHMEM_DATA_OP_SDMA)};
  if ((engines.roce || engines.sdma) && number != 0) return ACLSHMEM_INVALID_PARAM;
  const auto& id = *static_cast<aclshmemx_uniqueid_t*>(attributes->comm_args);
  const int file = open(Text("/proc/", id.process, "/fd/", id.file).c_str(), O_RDWR | O_CLOEXEC);
  if (file < 0) return ACLSHMEM_INVALID_PARAM;
  auto heaps = std::make_unique<Heaps>(file, attributes->my_pe, attributes->n_pes,
                                       heap_bytes + kReservedBytes, engines);
  close(file);
  const bool met = heaps->Barrier();
  if (id.process == getpid()) close(id.file);
  if (!met) return ACLSHMEM_TIMEOUT_ERROR;
  const uint64_t base = Allocate(heaps->heap_bytes, heaps.get());
  const std::lock_guard held(mutex);
  instances[number] = {std::move(heaps), base};
  current.id = number;
  return ACLSHMEM_SUCCESS;
}

int aclshmemx_finalize(uint64_t number) {
  Instance* instance = Find(number);
  if (!instance) return ACLSHMEM_INVALID_PARAM;
  const bool met = instance->heaps->Barrier();
  Free(instance->base);
  const std::lock_guard held(mutex);
  instances.erase(number);
  current.id = 0;
  return met ? ACLSHMEM_SUCCESS : ACLSHMEM_TIMEOUT_ERROR;
}

aclshmem_instance_ctx* aclshmemx_instance_ctx_get() { return &current; }

int aclshmemx_instance_ctx_set(uint64_t number) {
  Instance* instance = Find(number);
  if (Core* core = Core::Running()) {
    Require(instance, "there is no SHMEM instance ", number);
    core->run->heaps = instance->heaps.get();
    if (core->run->tracks_races) core->others = instance->heaps->last_kernel_clock;
    core->wake_count = instance->heaps->WakeCount();
    return ACLSHMEM_SUCCESS;
  }
  if (number != 0 && !instance) return ACLSHMEM_INVALID_PARAM;
  current.id = number;
  return ACLSHMEM_SUCCESS;
}

// Nothing is ever freed, so the memory is still zero.
void* aclshmem_calloc(size_t count, size_t size_bytes) {
  Instance* instance = Find(current.id);
  if (!instance) return nullptr;
  const uint64_t start = instance->base + instance->used_bytes;
  instance->used_bytes += count * size_bytes;
  const bool fits = instance->used_bytes <= instance->heaps->heap_bytes;
  return fits && instance->heaps->Barrier() ? reinterpret_cast<void*>(start) : nullptr;
}
