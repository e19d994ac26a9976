// C entry points to the parts of llama.cpp that are C++ or that throw.
#pragma once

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

// Writes what llama_tokenize returns to `count`. False if it threw.
bool berth_tokenize(const struct llama_vocab * vocab, const char * text, int32_t length, llama_token * tokens,
                    int32_t room, bool parse_control, int32_t * count);

struct berth_template;

// Null, with the cause in the sink, if the model's template does not parse.
struct berth_template * berth_template_new(const struct llama_model * model, berth_text_sink sink, void * user);
void berth_template_free(struct berth_template * chat);

// Takes OpenAI's list of messages. The sink gets the prompt if this returns true, else the cause.
bool berth_template_render(const struct berth_template * chat, const char * messages_json, berth_text_sink sink,
                           void * user);

#ifdef __cplusplus
}
#endif
