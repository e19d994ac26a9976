// The engine's chat templates, with the parsers that it derives from them.
#include "guard.h"

#include <chat.h>

#include <memory>
#include <stdexcept>

struct berth_template {
    common_chat_templates_ptr templates;
};

struct berth_parser {
    common_chat_parser_params params;
};

namespace {

common_chat_templates_inputs read_conversation(const berth_template & chat, const common_json & given) {
    common_chat_templates_inputs inputs;
    inputs.messages            = common_chat_msgs_parse_oaicompat(given.at("messages"));
    inputs.tools               = common_chat_tools_parse_oaicompat(given.at("tools"));
    inputs.tool_choice         = common_chat_tool_choice_parse_oaicompat(given.at("calls"));
    inputs.enable_thinking     = given.at("reasons").get<bool>();
    inputs.reasoning_format    = COMMON_REASONING_FORMAT_DEEPSEEK;
    inputs.parallel_tool_calls = given.at("several_calls").get<bool>() &&
                                 common_chat_templates_get_caps(chat.templates.get()).at("supports_parallel_tool_calls");
    if (given.at("continues").get<bool>()) {
        inputs.continue_final_message = COMMON_CHAT_CONTINUATION_AUTO;
    }
    if (!given.at("schema").is_null()) {
        inputs.json_schema = given.at("schema").dump();
    }
    for (const auto & [name, value] : given.at("variables").items()) {
        inputs.chat_template_kwargs[name] = value.dump();
    }
    return inputs;
}

common_json describe_format(const common_chat_params & params) {
    auto triggers = common_json::array();
    for (const auto & trigger : params.grammar_triggers) {
        const bool is_word = trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_WORD;
        if (!is_word && trigger.type != COMMON_GRAMMAR_TRIGGER_TYPE_PATTERN) {
            throw std::runtime_error("its tool calls begin in a way that berth does not know");
        }
        triggers.push_back(common_json::object({ { is_word ? "word" : "pattern", trigger.value } }));
    }
    return common_json::object({
        { "opening",         params.generation_prompt  },
        { "mapper",          params.format             },
        { "parser",          params.parser             },
        { "has_grammar",     !params.grammar.empty()   },
        { "tags_members",    params.format == COMMON_CHAT_FORMAT_PEG_MINIMAX_M3 },
        { "lazy",            params.grammar_lazy       },
        { "triggers",        triggers                  },
        { "reasoning_start", params.thinking_start_tag },
        { "reasoning_ends",  params.thinking_end_tags  },
        { "preserved_tokens", params.preserved_tokens  },
        { "stops",           params.additional_stops   },
    });
}

}  // namespace

berth_template * berth_template_new(const llama_model * model, const char * source, berth_text_sink sink, void * user) {
    berth_template * chat = nullptr;
    guarded(sink, user, [&] { chat = new berth_template{ common_chat_templates_init(model, source) }; });
    return chat;
}

void berth_template_free(berth_template * chat) {
    delete chat;
}

bool berth_template_has_tools(const berth_template * chat) {
    auto abilities = common_chat_templates_get_caps(chat->templates.get());
    return abilities["supports_tools"] && abilities["supports_tool_calls"];
}

bool berth_template_render(const berth_template * chat, const char * conversation, berth_text_sink sink, void * user) {
    return guarded(sink, user, [&] {
        const auto inputs = read_conversation(*chat, common_json::parse(conversation));
        const auto params = common_chat_templates_apply(chat->templates.get(), inputs);
        give(sink, user, common_json::object({ { "prompt", params.prompt }, { "format", describe_format(params) } }).dump());
    });
}

berth_parser * berth_parser_new(const char * format, berth_text_sink sink, void * user) {
    auto parser = std::make_unique<berth_parser>();
    const bool made = guarded(sink, user, [&] {
        const auto given                 = common_json::parse(format);
        parser->params.format            = static_cast<common_chat_format>(given.at("mapper").get<int>());
        parser->params.reasoning_format  = COMMON_REASONING_FORMAT_DEEPSEEK;
        parser->params.generation_prompt = given.at("opening").get<std::string>();
        parser->params.parser.load(given.at("parser"));
    });
    return made ? parser.release() : nullptr;
}

void berth_parser_free(berth_parser * parser) {
    delete parser;
}

bool berth_parser_parse(const berth_parser * parser, const char * text, size_t length, bool partial,
                        berth_text_sink sink, void * user) {
    return guarded(sink, user, [&] {
        const auto message = common_chat_parse(std::string(text, length), partial, parser->params);
        auto       calls   = common_json::array();
        for (const auto & call : message.tool_calls) {
            calls.push_back(common_json::object({ { "id", call.id }, { "name", call.name }, { "arguments", call.arguments } }));
        }
        const auto parsed = common_json::object({
            { "reasoning", message.reasoning_content },
            { "text",      message.content           },
            { "calls",     calls                     },
        });
        give(sink, user, parsed.dump());
    });
}
