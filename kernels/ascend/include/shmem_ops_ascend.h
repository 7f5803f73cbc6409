// The device library's C interface, and the layout of a plan. Rust reads this through bindgen,
// and the kernel includes it, so the two cannot differ.
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
  ASCEND_MAX_RANKS = 64,
  ASCEND_MAX_OPERANDS = 16,
  ASCEND_MAX_PHASES = 16,
  ASCEND_SIGNALS_PER_PEER = 8,
  // The most regions that a step reads: a part from each rank, two scales and an addend.
  ASCEND_MAX_SOURCES = ASCEND_MAX_RANKS + 3,
  // The largest result of a matmul step.
  ASCEND_TILE_ROWS = 128,
  ASCEND_TILE_COLS = 256,
  // A signal is an epoch tag above this many bits, and a count or a fingerprint in them.
  ASCEND_COUNT_BITS = 24,
  // The fingerprint of a call that its own rank refused.
  ASCEND_REFUSAL = 0,
  // In place of an operand's index: the region is in the call's bank.
  ASCEND_IN_HEAP = ASCEND_MAX_OPERANDS,
};

#define ASCEND_NO_POD 0xFFFFFFFFU

enum {
  ASCEND_ELEM_OPAQUE,
  ASCEND_ELEM_F16,
  ASCEND_ELEM_BF16,
  ASCEND_ELEM_F32,
  ASCEND_ELEM_I8,
  ASCEND_ELEM_I32,
};

enum {
  ASCEND_STEP_WAIT_PEER,
  ASCEND_STEP_WAIT_LANE,
  ASCEND_STEP_WAIT_PARTNERS,
  ASCEND_STEP_SIGNAL_PEER,
  ASCEND_STEP_SIGNAL_LANE,
  ASCEND_STEP_SIGNAL_PARTNERS,
  ASCEND_STEP_MATMUL,
  ASCEND_STEP_COPY,
  ASCEND_STEP_REDUCE,
  // Divides each row of its first source by its root mean square, and multiplies it by the second.
  ASCEND_STEP_NORM,
  // Turns up to a tile's columns of a quantised weight, its first source, into floats. Unless that
  // is int8, a byte holds two rows, of one group. The second source has `scales_cols` values for
  // each group and column. A group has `depth` rows, and the block starts `index` into its first.
  // Any third source is an expert's first row and its end. Without rows, the step does nothing.
  ASCEND_STEP_UNPACK,
  // The rest are for a peer on another server. This is a copy from our heap to its heap.
  ASCEND_STEP_ROCE_PUT,
  // A signal that stays in its writer's heap, and the wait that fetches it from there.
  ASCEND_STEP_LEAVE_SIGNAL,
  ASCEND_STEP_FETCH_SIGNAL,
};

// The steps that involve tables. The entry after their regions is an AscendTableSizes.
enum {
  ASCEND_STEP_LOAD_IDS = 32,
  ASCEND_STEP_SORT,
  ASCEND_STEP_MOVE_ROWS,
  ASCEND_STEP_GROUPED_MATMUL,
  ASCEND_STEP_GATE,
  ASCEND_STEP_WEIGHTED_SUM,
};

// The options of a gate, and of a move.
enum { ASCEND_ACTIVATION_SILU, ASCEND_ACTIVATION_GELU, ASCEND_ACTIVATION_RELU };
enum { ASCEND_HAS_FROM = 1, ASCEND_HAS_TO = 2 };

// Named as in ops/src/ir/top_k.rs and table_step.rs. Each kind of step uses some of them.
typedef struct {
  uint32_t experts, tokens, k, pair_slots, phases, list_slots, least_share;
  uint32_t src_rows, dst_rows, skipped, options, unused;
} AscendTableSizes;

// How a reduce step combines its parts. A NaN in any part makes the result NaN.
enum {
  ASCEND_REDUCTION_SUM = 0,
  ASCEND_REDUCTION_MAX,
  ASCEND_REDUCTION_MIN,
};

// Why a lane gave up. Of two causes in one call, the later in this list explains more.
enum {
  ASCEND_CAUSE_NONE,
  // After these three the call runs to its end. The report's index is the token, and its count the
  // id.
  ASCEND_CAUSE_NO_SUCH_EXPERT,
  ASCEND_CAUSE_EXPERT_TWICE,
  // The index is how many rows the rank has, and the count how many it needs.
  ASCEND_CAUSE_TOO_FEW_ROWS,
  ASCEND_CAUSE_PEER_GAVE_UP,
  ASCEND_CAUSE_LANE_LATE,
  ASCEND_CAUSE_SIGNAL_LATE,
  ASCEND_CAUSE_SDMA_LATE,
  ASCEND_CAUSE_PEER_DISAGREES,
  ASCEND_CAUSE_PEER_REFUSED,
  ASCEND_CAUSE_PEER_ABSENT,
};

// The first element of a block of a matrix. Its step gives the size.
typedef struct {
  uint64_t row, col;
  // For a stage: where it starts in the bank, and the distance between its rows.
  uint64_t offset_bytes, stride_elems;
  uint32_t operand;
  uint32_t rank;
  uint16_t elem, elem_bytes;
  // If not 0, it is a stage of this height, which is column-major if `operand` is.
  uint32_t unpacked_rows;
} AscendRegion;

typedef struct {
  uint32_t kind;
  // For a wait or a signal: the peer, the number of the signal or lane, and the count.
  uint32_t rank, index, count;
  // For work: the size of the result, and K.
  uint32_t rows, cols, depth;
  // The result is region `dst`, and the `sources` regions after it are read.
  uint32_t dst, sources;
  // A reduce step combines its first `parts` sources. If it is no larger than a tile, the next ones
  // may be contiguous scales for its rows, then for its columns. It divides, and adds any last
  // source. Its result may be the very region of a part, but must not otherwise overlap one.
  uint32_t parts, scales_rows, scales_cols, divisor;
  uint32_t reduction;
  // What a norm adds to the mean square.
  float eps;
  // A step is read eight bytes at a time.
  uint32_t padding;
} AscendStep;

// With B blocks, lane b is block b's AIC, and lanes B + b and 2B + b are its AIVs.
typedef struct {
  // 3B + 1 indices into `steps`.
  const uint32_t* lane_starts;
  // For each rank, the AIV's lane that sends it the call header. If the rank is on another server,
  // that lane owns the queue pair: no other puts to it, signals it or fetches from it.
  const uint32_t* owner_lanes;
  const AscendStep* steps;
  const AscendRegion* regions;
  uint64_t region_count;
} AscendPlan;

typedef struct {
  uint64_t address;
  // The distance between its rows, or between its columns if it is column-major.
  uint64_t stride_elems;
  // Only a matmul's right factor may be column-major, or fractal.
  uint32_t column_major;
  // FRACTAL_NZ, or if it is column-major, the transpose of that. Its lines (rows, or columns) are
  // cut into 32-byte blocks, which are stored first block of every line, then second, and so on.
  // `stride_elems` is then the number of lines, padded to a multiple of 16.
  uint32_t is_fractal;
} AscendOperand;

typedef struct {
  AscendOperand operands[ASCEND_MAX_OPERANDS];
  uint64_t fingerprint;
  // The longest that a lane waits.
  uint64_t timeout_us;
} AscendCall;

typedef struct {
  uint32_t cause;
  // The call, counted from 1, and this rank's fingerprint of it.
  uint32_t call, fingerprint;
  uint32_t lane, step;
  // What the lane waited for.
  uint32_t rank, index, count;
  // If the runtime's limit on a kernel's duration ended the wait: how long the kernel had run.
  uint32_t cut_short_after_ms;
} AscendReport;

// A one-sided wait that has timed out.
typedef struct {
  // Counts them from 1.
  uint64_t number;
  int64_t seen, value;
  uint64_t waited_us;
} AscendWaitReport;

// Each part is zero but for `call.call` if nothing of its kind has failed.
typedef struct {
  AscendReport call;
  AscendWaitReport wait;
} AscendStatus;

enum {
  ASCEND_ONE_SIDED_PUT,
  ASCEND_ONE_SIDED_GET,
  // The rest are on one word, of `row_bytes`. Only one of 4 bytes can be added to.
  ASCEND_ONE_SIDED_SET,
  ASCEND_ONE_SIDED_ADD,
  ASCEND_ONE_SIDED_WAIT,
};

typedef struct {
  // Rows in this rank's part of a segment, which name the same rows on rank `pe`.
  uint64_t instance, address, stride_bytes;
  uint32_t kind, pe, rows, row_bytes;
  // A copy's other end, which is contiguous.
  uint64_t local_address;
  int64_t value;
  // For a wait: bits 0, 1 and 2 say whether a word below, at or above the value ends it.
  uint64_t accepts, timeout_us;
} AscendOneSided;

typedef struct {
  uint32_t blocks;
  // The super pod whose switch it is on, or ASCEND_NO_POD.
  uint32_t pod;
  // Its number in its host, whichever devices the process can see.
  int32_t card;
  char soc[60];
} AscendDevice;

typedef struct {
  uint8_t bytes[256];
} AscendUniqueId;

typedef struct {
  AscendUniqueId id;
  int32_t device;
  uint32_t rank, ranks, blocks;
  // The SHMEM instance, which nothing else in this process may be using.
  uint64_t instance;
  // A bit for each rank on another server. If there is any, the instance must be 0.
  uint64_t distant_ranks;
  // The heap has two banks, and control words.
  uint64_t bank_bytes;
  // Whether the SDMA engine carries large puts. If so, the instance must be 0.
  uint32_t uses_sdma;
} AscendConfig;

// Where a launch goes.
typedef struct {
  // An `aclrtStream`.
  void* handle;
  // torch_npu's OpCommand::RunOpApiV2, if the stream is its current one. If this is null, the
  // launch is made at once, and all the work that it depends on must be in the stream already.
  void* enqueue;
} AscendStream;

typedef struct AscendContext AscendContext;
typedef struct AscendProgram AscendProgram;
// A user's symmetric allocation, which is a SHMEM instance of its own.
typedef struct AscendSegment AscendSegment;

typedef struct {
  AscendSegment* segment;
  uint64_t address;
  // Where the host can reach it, which is never so on an NPU, or else 0.
  uint64_t host_address;
} AscendAllocation;

// A function that can fail returns null, or an error that lasts until the thread's next call.
#pragma GCC visibility push(default)

const char* shmem_ops_describe(int32_t device, AscendDevice* description);

// Asks the runtime to let kernels wait that long, and says how long they may.
const char* shmem_ops_allow_waits(int32_t device, uint64_t wanted_us, uint64_t* allowed_us);

// One rank makes the id, and all connect with it. SHMEM waits 120 s for the others, and has no
// setting for that.
const char* shmem_ops_unique_id(AscendUniqueId* id);
const char* shmem_ops_connect(const AscendConfig* config, AscendContext** context);

const char* shmem_ops_upload(AscendContext* context, const AscendPlan* plan,
                             AscendProgram** program);
// A program that a graph may replay is kept until the context is released.
const char* shmem_ops_discard(AscendContext* context, AscendProgram* program);

// Whether a launch returns only once its call has ended. That is never so on an NPU.
int32_t shmem_ops_is_synchronous(void);

// Queues a call, after all of the device's earlier launches.
const char* shmem_ops_launch(AscendContext* context, AscendProgram* program, const AscendCall* call,
                             AscendStream stream);

// How many of the device's launches have been captured in graphs.
const char* shmem_ops_captures(int32_t device, uint64_t* count);
// Gives a graph with such launches, which is about to be replayed, its place in their order.
const char* shmem_ops_before_replay(int32_t device, void* stream);

// Reports the latest failures, once. Unless `wait` is set or there is one, it does not wait for
// the device, and may miss those of the last few milliseconds.
const char* shmem_ops_status(AscendContext* context, int32_t wait, AscendStatus* status);

// Waits up to 120 s for the peers, unless `abandon` says that they may never come. That leaks the
// heap.
const char* shmem_ops_release(AscendContext* context, int32_t abandon);

// All ranks of a server allocate `bank_bytes` together, and free them together.
const char* shmem_ops_allocate(const AscendConfig* config, AscendAllocation* allocation);
const char* shmem_ops_free(int32_t device, AscendSegment* segment);
// Queues it as a call is. The segment must be of the context's ranks.
const char* shmem_ops_one_sided(AscendContext* context, const AscendOneSided* op,
                                AscendStream stream);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif
