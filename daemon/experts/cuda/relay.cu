// The device's half of the relay, which src/relay.rs describes. scripts/build-plugin compiles it
// into ggml's CUDA back end, whose stream no API gives away.
#include "ggml-cuda/common.cuh"
#include "ggml-backend-impl.h"
#include "relay.h"

static constexpr int THREADS = 512;

static __device__ bool holds(const int32_t * slots, int used, int32_t slot) {
    for (int column = 0; column < used; ++column) {
        if (slots[column] == slot) {
            return true;
        }
    }
    return false;
}

// Gives the experts' products their slots, and tells the host what it has to compute.
static __global__ void berth_post(const Layer layer, const SlotMap map) {
    extern __shared__ int32_t slots[];
    const int entries = layer.used * layer.tokens;
    bool misses = false;
    for (int entry = threadIdx.x; entry < entries; entry += THREADS) {
        const int32_t id = layer.ids[entry / layer.used * layer.ids_stride + entry % layer.used];
        // The host reports an id that is out of range.
        const bool hit = id >= 0 && id < layer.experts && map.of[id] != SlotMap::MISS;
        slots[entry] = hit ? map.of[id] : -1;
        layer.missed[entry] = !hit;
        reinterpret_cast<int32_t *>(layer.letter + 1)[entry] = id;
        misses |= !hit;
    }
    misses = __syncthreads_or(misses);
    for (int value = threadIdx.x; misses && value < layer.input_values; value += THREADS) {
        layer.host_input[value] = layer.input[value];
    }
    __threadfence_system();
    __syncthreads();
    if (threadIdx.x == 0) {
        volatile Letter * letter = layer.letter;
        if (!misses) {
            letter->answered = 1;
        }
        letter->posted = 1;
        __threadfence_system();
    }

    // A token's slots must differ. The lowest ones pad every layer, so they may stay in the L2 cache.
    for (int token = threadIdx.x; token < layer.tokens; token += THREADS) {
        int32_t * own = slots + token * layer.used;
        for (int column = 0, padding = 0; column < layer.used; ++column) {
            while (own[column] < 0) {
                own[column] = holds(own, layer.used, padding) ? -1 : padding;
                ++padding;
            }
            layer.slots[token * layer.used + column] = own[column];
        }
    }
}

// Overwrites the rows of the padding with the host's. One block for each entry.
static __global__ void berth_merge(const Layer layer) {
    if (layer.missed[blockIdx.x]) {
        const size_t row = size_t(blockIdx.x) * layer.output_width;
#pragma unroll 8
        for (int value = threadIdx.x; value < layer.output_width; value += THREADS) {
            layer.output[row + value] = __ldcv(layer.host_output + row + value);
        }
    }
}

static cudaStream_t stream_of(ggml_backend_t backend) {
    auto * context = static_cast<ggml_backend_cuda_context *>(backend->context);
    ggml_cuda_set_device(context->device);
    return context->stream();
}

#pragma GCC diagnostic ignored "-Wmissing-declarations"
#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT void berth_relay_post(ggml_backend_t backend, const Layer * layer, const SlotMap * map) {
    const size_t shared = sizeof(int32_t) * layer->used * layer->tokens;
    berth_post<<<1, THREADS, shared, stream_of(backend)>>>(*layer, *map);
    CUDA_CHECK(cudaGetLastError());
}

// The stream waits, and no kernel: a slow disk could outlast the time that a desktop allows one.
EXPORT void berth_relay_merge(ggml_backend_t backend, const Layer * layer) {
    cudaStream_t stream = stream_of(backend);
    CU_CHECK(cuStreamWaitValue32(stream, CUdeviceptr(&layer->letter->answered), 1, CU_STREAM_WAIT_VALUE_EQ));
    berth_merge<<<layer->used * layer->tokens, THREADS, 0, stream>>>(*layer);
    CUDA_CHECK(cudaGetLastError());
}

// Aborts with the driver's words if the device has failed, and never waits.
EXPORT void berth_relay_check(ggml_backend_t backend) {
    const cudaError_t status = cudaStreamQuery(stream_of(backend));
    if (status != cudaErrorNotReady) {
        CUDA_CHECK(status);
    }
}

// Before CUDA 12 a stream could wait for memory only with an option of the kernel module.
EXPORT bool berth_relay_works(void) {
    int version = 0;
    return cudaDriverGetVersion(&version) == cudaSuccess && version >= 12000 && CUDART_VERSION >= 12000;
}
