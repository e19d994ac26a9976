// C entry points to the parts of llama.cpp that are C++ or that throw.
#pragma once

#include <ggml-backend-impl.h>
#include <llama.h>

#ifdef __cplusplus
extern "C" {
#endif

// Takes a result, or an exception's message, which is valid only during the call.
typedef void (*berth_text_sink)(void * user, const char * text, size_t length);

void berth_silence_common_log(void);

void berth_each_tensor(const struct llama_model * model, void (*visit)(void * user, struct ggml_tensor * tensor),
                       void * user);

void berth_each_memory_use(const struct llama_context * context,
                           void (*visit)(void * user, ggml_backend_buffer_type_t type, size_t weights, size_t state,
                                         size_t compute),
                           void * user);

// Makes the copies between sequences that the context has only noted.
void berth_finish_copies(struct llama_context * context);

// Whether each token attends only to those before it.
bool berth_is_causal(const struct llama_model * model);

// How the model's file says that its tokens' states become one embedding.
enum llama_pooling_type berth_pooling(const struct llama_model * model);

// Writes what llama_tokenize returns to `count`. False if it threw.
bool berth_tokenize(const struct llama_vocab * vocab, const char * text, int32_t length, llama_token * tokens,
                    int32_t room, bool add_control, bool parse_control, int32_t * count);

// These call a back end's function by its pointer, which Rust could not do under a guard. The first
// four do nothing where it is missing; the RPC plug-in always has the last two.
void berth_set_threads(ggml_backend_t backend, int threads);
bool berth_copy_async(ggml_backend_t from, ggml_backend_t to, const struct ggml_tensor * source, struct ggml_tensor * target);
void berth_optimize(ggml_backend_t backend, struct ggml_cgraph * graph, struct ggml_backend_graph_optimize_params * hooks);
void berth_keep_until(struct ggml_backend_graph_optimize_params * hooks, struct ggml_tensor * tensor, struct ggml_tensor * until);
ggml_backend_reg_t berth_rpc_connect(ggml_backend_reg_t rpc, const char * endpoint);
void berth_rpc_serve(ggml_backend_reg_t rpc, const char * endpoint, size_t threads, ggml_backend_dev_t device);

// The calls below take and give JSON, whose fields are those of the Rust types beside their callers.
// One that fails returns null or false, and gives the cause to the sink.

struct berth_template;

// An empty source means the model's own.
struct berth_template * berth_template_new(const struct llama_model * model, const char * source,
                                           berth_text_sink sink, void * user);
void berth_template_free(struct berth_template * chat);
bool berth_template_has_tools(const struct berth_template * chat);
bool berth_template_render(const struct berth_template * chat, const char * conversation, berth_text_sink sink,
                           void * user);

struct berth_parser;

struct berth_parser * berth_parser_new(const char * format, berth_text_sink sink, void * user);
void berth_parser_free(struct berth_parser * parser);
bool berth_parser_parse(const struct berth_parser * parser, const char * text, size_t length, bool partial,
                        berth_text_sink sink, void * user);

#ifdef __cplusplus
}
#endif
