// An exception must not unwind into Rust.
#pragma once

#include "shim.h"

#include <exception>
#include <string_view>

inline void give(berth_text_sink sink, void * user, std::string_view text) {
    if (sink) {
        sink(user, text.data(), text.size());
    }
}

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
