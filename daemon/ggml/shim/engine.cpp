// What the engine knows of a model and a context, and its C API does not tell.
#include "guard.h"

#include <llama-ext.h>
#include <llama-model.h>
#include <log.h>

void berth_silence_common_log(void) {
    common_log_set_verbosity_thold(-1);
}

void berth_each_tensor(const llama_model * model, void (*visit)(void *, ggml_tensor *), void * user) {
    for (const auto & named : llama_internal_get_tensor_map(model)) {
        visit(user, named.second);
    }
}

void berth_each_memory_use(const llama_context * context,
                           void (*visit)(void *, ggml_backend_buffer_type_t, size_t, size_t, size_t), void * user) {
    for (const auto & [type, use] : llama_get_memory_breakdown(context)) {
        visit(user, type, use.model, use.context, use.compute);
    }
}

bool berth_is_causal(const llama_model * model) {
    return model->hparams.causal_attn && !llama_model_has_encoder(model);
}

enum llama_pooling_type berth_pooling(const llama_model * model) {
    return model->hparams.pooling_type;
}

bool berth_tokenize(const llama_vocab * vocab, const char * text, int32_t length, llama_token * tokens, int32_t room,
                    bool add_control, bool parse_control, int32_t * count) {
    return guarded(nullptr, nullptr,
                   [&] { *count = llama_tokenize(vocab, text, length, tokens, room, add_control, parse_control); });
}
