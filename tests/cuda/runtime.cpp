// A stand-in for CUDA's runtime, cuBLAS, the driver and NVML at once, on which ggml's real CUDA back
// end runs without a card. It counts calls, and refuses launches that a card would.
//
// It runs no kernel, so device memory holds only what small copies put there. But a router's kernel
// leaves made-up ids. Everything happens at once and in order.
//
// Its settings are in the environment:
//   CUDA_CALLS  the file of counts, which every process adds to
//   CAPABILITY  such as 86, the default, which is an RTX 3090's
//   TAKEN_MIB   what other programs have of each card's 24 GiB (0)

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <random>
#include <string>
#include <vector>

// tests/bench/src/cuda_calls/counts.rs reads them in this order.
enum Count {
    LAUNCHES, BLOCKS, EXPERT_BLOCKS, GRAPH_LAUNCHES, HOST_WAITS, PINNED_COPIES, PAGEABLE_COPIES,
    UPLOADED_BYTES, COUNTS
};

constexpr int CARDS = 2;
constexpr size_t MIB = 1 << 20, MEMORY = 24576 * MIB, CONTEXT = 300 * MIB, SHARED_MEMORY = 99 << 10;
// Larger copies to a card are weights, for which this machine may have no room.
constexpr size_t LARGEST_KEPT = 64 << 10;

using Work = std::vector<std::function<void()>>;
struct CUgraph_st { Work work; };
struct CUgraphExec_st { Work work; };
struct CUstream_st {
    // Kernels that have been queued, and those that the host has waited for.
    uint64_t queued = 0, awaited = 0;
    CUgraph_st * capture = nullptr;
};
struct CUevent_st { CUstream_st * stream = nullptr; uint64_t queued = 0; };

namespace {

struct Launch { dim3 grid, block; size_t shared; cudaStream_t stream; };
using Ranges = std::map<uintptr_t, size_t>;
struct State {
    std::recursive_mutex mutex;
    std::map<const void *, std::string> kernels;
    Ranges pinned, allocations[CARDS];
    size_t pooled[CARDS] = {};
    std::mt19937 random;
};
// Never destroyed, since the back end still calls while the process ends.
State & state = *new State;
thread_local int device;
thread_local Launch pushed;
#define LOCK std::lock_guard<std::recursive_mutex> guard(state.mutex)

long setting(const char * name, long otherwise) {
    const char * value = getenv(name);
    return value ? atol(value) : otherwise;
}

void require(bool condition, const char * what) {
    if (!condition) {
        fprintf(stderr, "a card would refuse %s\n", what);
        abort();
    }
}

void count(Count which, uint64_t amount = 1) {
    static auto * counts = static_cast<std::atomic<uint64_t> *>(
        mmap(nullptr, 8 * COUNTS, PROT_READ | PROT_WRITE, MAP_SHARED, open(getenv("CUDA_CALLS"), O_RDWR | O_CLOEXEC), 0));
    counts[which] += amount;
}

void * map(size_t bytes) {
    return mmap(nullptr, std::max<size_t>(bytes, 1), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

cudaError_t unmap(Ranges & ranges, void * start) {
    LOCK;
    if (auto range = ranges.extract(uintptr_t(start))) {
        munmap(start, range.mapped());
    }
    return cudaSuccess;
}

size_t unused(int card) {
    LOCK;
    size_t used = setting("TAKEN_MIB", 0) * MIB + state.pooled[card];
    for (auto [start, bytes] : state.allocations[card]) used += bytes;
    return MEMORY - std::min(used, MEMORY);
}

bool is_pinned(const void * start, size_t bytes) {
    auto next = state.pinned.upper_bound(uintptr_t(start));
    auto end = next == state.pinned.begin() ? 0 : std::prev(next)->first + std::prev(next)->second;
    bool is_inside = uintptr_t(start) < end;
    require(!is_inside || uintptr_t(start) + bytes <= end, "a copy that is only partly pinned");
    return is_inside;
}

CUstream_st & of(cudaStream_t stream) {
    thread_local CUstream_st own;
    return stream && stream != cudaStreamPerThread ? *stream : own;
}

cudaError_t queue(cudaStream_t stream, std::function<void()> work) {
    LOCK;
    of(stream).capture ? of(stream).capture->work.push_back(work) : work();
    return cudaSuccess;
}

// Only a wait for a kernel counts. One for a copy alone is that copy's own time.
cudaError_t await(CUstream_st & stream, uint64_t queued) {
    LOCK;
    count(HOST_WAITS, queued > stream.awaited);
    stream.awaited = std::max(stream.awaited, queued);
    return cudaSuccess;
}

// A quarter of the experts get about half of the uses.
void route(int32_t * ids, int experts, int used, int tokens) {
    for (int32_t * token = ids; token < ids + size_t(tokens) * experts; token += experts) {
        for (int column = 0; column < used;) {
            token[column] = experts * std::pow(std::uniform_real_distribution<>()(state.random), 2.5);
            column += std::find(token, token + column, token[column]) == token + column;
        }
    }
}

template <typename T> T & argument(void ** arguments, int index) { return *static_cast<T *>(arguments[index]); }

std::function<void()> effect(const std::string & name, void ** arguments, dim3 grid) {
    const auto has = [&](const char * part) { return name.find(part) != std::string::npos; };
    if (has("topk_moe_cuda")) {
        int experts = atoi(name.c_str() + name.find("ILi") + 3);
        return std::bind(route, argument<int32_t *>(arguments, 2), experts, argument<int>(arguments, 5), argument<int>(arguments, 4));
    } else if (has("k_argsort_f32_i32")) {
        int columns = argument<int>(arguments, 2);
        return std::bind(route, argument<int32_t *>(arguments, 1), columns, std::min(columns, 16), grid.x);
    } else if (has("k_get_rows_floatIii")) {
        // Some models look their ids up by token.
        size_t bytes = 4 * argument<int64_t>(arguments, 3) * grid.x * grid.z;
        return std::bind(memset, argument<void *>(arguments, 2), 0, bytes <= LARGEST_KEPT ? bytes : 0);
    }
    return [] {};
}

cudaError_t launch(const void * kernel, void ** arguments, Launch shape) {
    LOCK;
    const dim3 grid = shape.grid;
    const uint64_t blocks = uint64_t(grid.x) * grid.y * grid.z;
    require(blocks > 0 && grid.y < 65536 && grid.z < 65536, "this grid");
    require(shape.block.x * shape.block.y * shape.block.z <= 1024 && shape.shared <= SHARED_MEMORY, "this block");
    const std::string name = kernel ? state.kernels.at(kernel) : "cuBLAS";
    const bool is_for_experts = name.find("9mul_mat_qI") != std::string::npos && argument<void *>(arguments, 2);
    return queue(shape.stream, [=, act = effect(name, arguments, grid)] {
        count(LAUNCHES);
        count(BLOCKS, blocks);
        count(EXPERT_BLOCKS, blocks * is_for_experts);
        ++of(shape.stream).queued;
        act();
    });
}

void fill(void * start, int value, size_t bytes) {
    // Whole pages of zeros take no memory.
    size_t paged = value == 0 && uintptr_t(start) % 4096 == 0 ? bytes / 4096 * 4096 : 0;
    madvise(start, paged, MADV_DONTNEED);
    memset(static_cast<char *>(start) + paged, value, bytes - paged);
}

}  // namespace

#define OK(...) { __VA_ARGS__; return {}; }
#define NOTHING(name) int stand_in_##name() __asm__(#name); int stand_in_##name() { return 0; }
#define NEVER(name) int stand_in_##name() __asm__(#name); int stand_in_##name() { require(false, #name); return 1; }
#define PRODUCT(name) int name(cudaStream_t * handle) { return launch(nullptr, nullptr, {1, 1, 0, *handle}); }

extern "C" {

// What nvcc's own code calls.
void ** __cudaRegisterFatBinary(void * binary) { return static_cast<void **>(binary); }
void __cudaRegisterFunction(void **, const char * host, char *, const char * name) { LOCK; state.kernels[host] = name; }
NOTHING(__cudaRegisterFatBinaryEnd) NOTHING(__cudaUnregisterFatBinary) NOTHING(__cudaRegisterVar)
int __cudaGetKernel(const void ** kernel, const void * host) OK(*kernel = host)
int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) OK(pushed = {grid, block, shared, stream})
int __cudaPopCallConfiguration(dim3 * grid, dim3 * block, size_t * shared, cudaStream_t * stream)
    OK(*grid = pushed.grid, *block = pushed.block, *shared = pushed.shared, *stream = pushed.stream)
cudaError_t cudaLaunchCooperativeKernel(const void * kernel, dim3 grid, dim3 block, void ** arguments, size_t shared, cudaStream_t stream) {
    return launch(kernel, arguments, {grid, block, shared, stream});
}
int __cudaLaunchKernel(const void * kernel, dim3 grid, dim3 block, void ** arguments, size_t shared, cudaStream_t stream) {
    return launch(kernel, arguments, {grid, block, shared, stream});
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t * it, const void * kernel, void ** arguments) {
    return launch(kernel, arguments, {it->gridDim, it->blockDim, it->dynamicSmemBytes, it->stream});
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes * to, const void *) OK(*to = {}, to->ptxVersion = setting("CAPABILITY", 86))
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int * blocks, const void *, int, size_t, unsigned) OK(*blocks = 2)
NOTHING(cudaFuncSetAttribute) NOTHING(cudaGetLastError) NOTHING(cudaPeekAtLastError)
const char * cudaGetErrorString(cudaError_t) { return "out of memory"; }

// Devices.
cudaError_t cudaDriverGetVersion(int * version) OK(*version = CUDART_VERSION)
cudaError_t cudaGetDeviceCount(int * cards) OK(*cards = CARDS)
cudaError_t cudaGetDevice(int * card) OK(*card = device)
cudaError_t cudaSetDevice(int card) OK(device = card)
cudaError_t cudaDeviceGetPCIBusId(char * text, int room, int card) OK(snprintf(text, room, "0000:%02X:00.0", 0xc1 + card))
cudaError_t cudaGetDeviceProperties(cudaDeviceProp * to, int) {
    *to = {.name = "Stand-in for a card", .totalGlobalMem = MEMORY, .sharedMemPerBlock = 48 << 10, .warpSize = 32};
    to->major = setting("CAPABILITY", 86) / 10, to->minor = setting("CAPABILITY", 86) % 10;
    to->multiProcessorCount = 82, to->sharedMemPerBlockOptin = SHARED_MEMORY;
    return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int * value, cudaDeviceAttr which, int) {
    *value = which == cudaDevAttrMultiProcessorCount ? 82 : which == cudaDevAttrMaxGridDimX ? INT32_MAX
        : which == cudaDevAttrMaxSharedMemoryPerBlock ? 48 << 10 : which != cudaDevAttrIntegrated;
    return cudaSuccess;
}
NOTHING(cudaSetDeviceFlags) NOTHING(cudaDeviceSynchronize) NEVER(cudaDeviceCanAccessPeer) NEVER(cudaDeviceEnablePeerAccess)

// Memory. To ask how much is free takes a context.
cudaError_t cudaMemGetInfo(size_t * free, size_t * total) {
    if (unused(device) < CONTEXT) return cudaErrorMemoryAllocation;
    OK(*free = unused(device) - CONTEXT, *total = MEMORY)
}
cudaError_t cudaMalloc(void ** start, size_t bytes) {
    LOCK;
    if (unused(device) < CONTEXT + bytes) return cudaErrorMemoryAllocation;
    OK(*start = map(bytes), state.allocations[device][uintptr_t(*start)] = bytes)
}
cudaError_t cudaFree(void * start) OK(for (auto & card : state.allocations) unmap(card, start))
cudaError_t cudaMallocHost(void ** start, size_t bytes) OK(LOCK; *start = map(bytes), state.pinned[uintptr_t(*start)] = bytes)
cudaError_t cudaFreeHost(void * start) { return unmap(state.pinned, start); }
NEVER(cudaHostAlloc) NEVER(cudaHostGetDevicePointer) NEVER(cudaHostRegister) NEVER(cudaHostUnregister) NEVER(cudaMallocManaged)
cudaError_t cudaMemset(void * start, int value, size_t bytes) OK(fill(start, value, bytes))
cudaError_t cudaMemsetAsync(void * start, int value, size_t bytes, cudaStream_t stream) {
    return queue(stream, std::bind(fill, start, value, bytes));
}
cudaError_t cudaMemcpyAsync(void * to, const void * from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
    return queue(stream, [=] {
        const bool is_upload = kind == cudaMemcpyHostToDevice, is_download = kind == cudaMemcpyDeviceToHost;
        if (is_upload || is_download) count(is_pinned(is_upload ? from : to, bytes) ? PINNED_COPIES : PAGEABLE_COPIES);
        count(UPLOADED_BYTES, bytes * is_upload);
        if (is_download || bytes <= LARGEST_KEPT) memmove(to, from, bytes);
    });
}
NOTHING(cudaMemcpy2DAsync) NOTHING(cudaMemcpyPeerAsync)

// Streams, events and graphs.
cudaError_t cudaStreamCreateWithFlags(cudaStream_t * stream, unsigned) OK(*stream = new CUstream_st)
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    require(!of(stream).capture, "a wait during a capture");
    return await(of(stream), of(stream).queued);
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t * event, unsigned) OK(*event = new CUevent_st)
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) OK(LOCK; *event = {&of(stream), of(stream).queued})
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return event->stream ? await(*event->stream, event->queued) : cudaSuccess; }
NOTHING(cudaStreamDestroy) NOTHING(cudaStreamQuery) NOTHING(cudaStreamWaitEvent) NOTHING(cudaEventDestroy)
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) OK(stream->capture = new CUgraph_st)
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t * graph) OK(*graph = stream->capture, stream->capture = nullptr)
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus * status) OK(*status = cudaStreamCaptureStatus(!!of(stream).capture))
cudaError_t cudaGraphInstantiate(cudaGraphExec_t * to, cudaGraph_t graph, unsigned long long) OK(*to = new CUgraphExec_st{graph->work})
cudaError_t cudaGraphExecUpdate(cudaGraphExec_t to, cudaGraph_t graph, cudaGraphExecUpdateResultInfo *) OK(to->work = graph->work)
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t) OK(LOCK; count(GRAPH_LAUNCHES); for (auto & work : graph->work) work())
cudaError_t cudaGraphDestroy(cudaGraph_t graph) OK(delete graph)
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) OK(delete graph)

// cuBLAS, whose handle is its stream.
int cublasCreate_v2(cudaStream_t ** handle) OK(*handle = new cudaStream_t{})
int cublasSetStream_v2(cudaStream_t * handle, cudaStream_t stream) OK(*handle = stream)
NOTHING(cublasDestroy_v2) NOTHING(cublasSetMathMode) NOTHING(cublasSetWorkspace_v2) NEVER(cublasGetStatusString)
PRODUCT(cublasGemmEx) PRODUCT(cublasGemmBatchedEx) PRODUCT(cublasGemmStridedBatchedEx) PRODUCT(cublasStrsmBatched)
PRODUCT(cublasSgemm_v2) PRODUCT(cublasSgemmBatched) PRODUCT(cublasSgemmStridedBatched)

// The driver.
NOTHING(cuInit) NOTHING(cuDevicePrimaryCtxRetain) NOTHING(cuDevicePrimaryCtxRelease_v2) NOTHING(cuCtxSetCurrent) NEVER(cuGetErrorString)
CUresult cuDeviceGetCount(int * cards) OK(cudaGetDeviceCount(cards))
CUresult cuDeviceGet(CUdevice * to, int card) OK(*to = card)
CUresult cuDeviceGetUuid(CUuuid * to, CUdevice card) OK(memset(to, 0x11 * (card + 1), sizeof(*to)))
int stand_in_uuid(CUuuid * to, CUdevice card) __asm__("cuDeviceGetUuid");
int stand_in_uuid(CUuuid * to, CUdevice card) { return cuDeviceGetUuid(to, card); }
CUresult cuDeviceGetPCIBusId(char * text, int room, CUdevice card) OK(cudaDeviceGetPCIBusId(text, room, card))
CUresult cuDeviceTotalMem(size_t * bytes, CUdevice) OK(*bytes = MEMORY)
CUresult cuDeviceGetAttribute(int * value, CUdevice_attribute which, CUdevice) OK(*value = which != CU_DEVICE_ATTRIBUTE_INTEGRATED)
CUresult cuMemHostRegister(void * start, size_t bytes, unsigned) OK(LOCK; state.pinned[uintptr_t(start)] = bytes)
CUresult cuMemHostUnregister(void * start) OK(LOCK; state.pinned.erase(uintptr_t(start)))
CUresult cuMemGetAllocationGranularity(size_t * bytes, const CUmemAllocationProp *, CUmemAllocationGranularity_flags) OK(*bytes = 2 * MIB)
CUresult cuMemAddressReserve(CUdeviceptr * start, size_t bytes, size_t, CUdeviceptr, unsigned long long) OK(*start = CUdeviceptr(map(bytes)))
CUresult cuMemCreate(CUmemGenericAllocationHandle *, size_t bytes, const CUmemAllocationProp *, unsigned long long) {
    require(unused(device) >= CONTEXT + bytes, "to let the pool grow");
    OK(state.pooled[device] += bytes)
}
CUresult cuMemUnmap(CUdeviceptr, size_t bytes) OK(state.pooled[device] -= std::min(bytes, state.pooled[device]))
NOTHING(cuMemMap) NOTHING(cuMemRelease) NOTHING(cuMemSetAccess) NOTHING(cuMemAddressFree)

// NVML.
struct NvmlMemory { unsigned version; unsigned long long total, reserved, free, used; };
NOTHING(nvmlInit_v2) NOTHING(nvmlShutdown)
int nvmlDeviceGetHandleByUUID(const char * uuid, intptr_t * card) OK(*card = uuid[4] - '1')
int nvmlDeviceGetMemoryInfo_v2(intptr_t card, NvmlMemory * to) OK(to->total = MEMORY, to->free = unused(card))

}
