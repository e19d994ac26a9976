#include "shim.h"

#include <chat.h>
#include <llama-ext.h>
#include <llama-model.h>
#include <log.h>

#include <exception>
#include <string_view>

struct berth_template {
    common_chat_templates_ptr templates;
};

namespace {

void give(berth_text_sink sink, void * user, std::string_view text) {
    sink(user, text.data(), text.size());
}

// An exception must not unwind into Rust.
template <typename Work> bool guarded(berth_text_sink sink, void * user, Work work) {
    try {
        work();
        return true;
    } catch (const std::exception & error) {
        give(sink, user, error.what());
    } catch (...) {
        give(sink, user, "unknown error");
    }
    return false;
}

}  // namespace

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

bool berth_tokenize(const llama_vocab * vocab, const char * text, int32_t length, llama_token * tokens, int32_t room,
                    bool parse_control, int32_t * count) {
    return guarded([](void *, const char *, size_t) {}, nullptr,
                   [&] { *count = llama_tokenize(vocab, text, length, tokens, room, false, parse_control); });
}

berth_template * berth_template_new(const llama_model * model, berth_text_sink sink, void * user) {
    berth_template * chat = nullptr;
    guarded(sink, user, [&] { chat = new berth_template{ common_chat_templates_init(model, "") }; });
    return chat;
}

void berth_template_free(berth_template * chat) {
    delete chat;
}

bool berth_template_render(const berth_template * chat, const char * messages_json, berth_text_sink sink,
                           void * user) {
    return guarded(sink, user, [&] {
        common_chat_templates_inputs inputs;
        inputs.messages           = common_chat_msgs_parse_oaicompat(common_json::parse(messages_json));
        inputs.force_pure_content = true;
        give(sink, user, common_chat_templates_apply(chat->templates.get(), inputs).prompt);
    });
}
