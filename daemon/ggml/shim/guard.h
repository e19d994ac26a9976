// An exception must not unwind into Rust.
#pragma once

#include "shim.h"

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <string_view>

inline void give(berth_text_sink sink, void * user, std::string_view text) {
    if (sink) {
        sink(user, text.data(), text.size());
    }
}

// For an exception that is one request's fault.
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

// Any other, such as for a lost device, leaves the engine in no known state. So it ends the process
// as the engine's own assertions do, and the supervisor reports the line that is written here.
template <auto function, typename Result, typename... Arguments> static Result or_abort(Arguments... arguments) noexcept {
    try {
        return function(arguments...);
    } catch (const std::exception & error) {
        fprintf(stderr, "the engine failed: %s\n", error.what());
        abort();
    }
}

// Defines berth_guarded_NAME with NAME's own signature, which an indirect function need not spell out.
#define GUARD(name)                                                         \
    extern "C" decltype(&name) berth_guard_of_##name() { return or_abort<name>; } \
    extern "C" decltype(name) berth_guarded_##name __attribute__((ifunc("berth_guard_of_" #name)));
