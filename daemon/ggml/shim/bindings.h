#include <ggml-alloc.h>
#include <ggml-backend-impl.h>
#include <ggml-impl.h>
#include <ggml-rpc.h>
#include <llama.h>

#include "shim.h"
