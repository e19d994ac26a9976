// What the relay's kernels take, as in src/relay.rs. A change needs new names for the functions of
// relay.cu, so that an older plug-in is not called.
#pragma once

#include <cstdint>

struct SlotMap {
    static constexpr uint16_t MISS = 0xffff;
    uint16_t of[1024];
};

// In pinned host memory, followed by the layer's ids.
struct Letter {
    uint32_t posted;
    uint32_t answered;
};

struct Layer {
    const int32_t * ids;
    const float * input;
    float * output;
    int32_t * slots;
    int32_t * missed;
    Letter * letter;
    float * host_input;
    const float * host_output;
    int32_t ids_stride, used, tokens, experts, input_values, output_width;
};
