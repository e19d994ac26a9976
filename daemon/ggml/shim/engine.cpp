// What the engine knows of a model and a context, and its C API does not tell.
#include "guard.h"

#include <ggml-rpc.h>
#include <llama-context.h>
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

// A memory with a stream for each sequence only notes a copy, and would make it in the next step.
void berth_finish_copies(llama_context * context) {
    context->memory_update(false);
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

void berth_set_threads(ggml_backend_t backend, int threads) {
    if (auto set = ggml_backend_reg_get_proc_address(backend->device->reg, "ggml_backend_set_n_threads")) {
        reinterpret_cast<ggml_backend_set_n_threads_t>(set)(backend, threads);
    }
}

bool berth_copy_async(ggml_backend_t from, ggml_backend_t to, const ggml_tensor * source, ggml_tensor * target) {
    return to->iface.cpy_tensor_async && to->iface.cpy_tensor_async(from, to, source, target);
}

void berth_optimize(ggml_backend_t backend, ggml_cgraph * graph, ggml_backend_graph_optimize_params * hooks) {
    if (backend->iface.graph_optimize) {
        backend->iface.graph_optimize(backend, graph, hooks);
    }
}

void berth_keep_until(ggml_backend_graph_optimize_params * hooks, ggml_tensor * tensor, ggml_tensor * until) {
    if (hooks->add_alloc_dep) {
        hooks->add_alloc_dep(hooks->user_data, tensor, until);
    }
}

#define OF_PLUGIN(plugin, name) reinterpret_cast<decltype(&name)>(ggml_backend_reg_get_proc_address(plugin, #name))

ggml_backend_reg_t berth_rpc_connect(ggml_backend_reg_t rpc, const char * endpoint) {
    return OF_PLUGIN(rpc, ggml_backend_rpc_add_server)(endpoint);
}

void berth_rpc_serve(ggml_backend_reg_t rpc, const char * endpoint, size_t threads, ggml_backend_dev_t device) {
    OF_PLUGIN(rpc, ggml_backend_rpc_start_server)(endpoint, nullptr, threads, 1, &device);
}
