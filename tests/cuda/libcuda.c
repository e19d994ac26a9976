// A mock of NVIDIA's driver, with the calls that berth makes. Device memory is host memory.
// It refuses what a driver may refuse, and what would go wrong unseen on a real one.
//
// Its settings are numbers in the environment:
//   CARDS             how many devices there are (1)
//   START_ERROR       what cuInit returns (0)
//   CLAIM_READ_ONLY   one bit for each device that has attribute 113 (0)
//   REFUSE_READ_ONLY  read-only registration fails, whatever is claimed (0)
//   ROOM              the bytes that can be registered at once (no limit)

#include <limits.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    ALREADY_REGISTERED = 712,
    NOT_REGISTERED = 713,
    NOT_SUPPORTED = 801,
};
enum { PORTABLE = 1, READ_ONLY = 8 };
enum { ATTRIBUTE_INTEGRATED = 18, ATTRIBUTE_READ_ONLY = 113 };
enum { MOST_CARDS = 8, MOST_REGISTRATIONS = 65000 };

// What a test can see.
struct counts {
    uint64_t registered, registered_read_only, copied_registered, copied_pageable, retained, refusals;
};

struct mapping {
    bool whole, writable;
    unsigned long inode;
};

struct registration {
    uintptr_t start, end;
    bool read_only;
    unsigned long inode;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct counts counts;
static struct registration registrations[MOST_REGISTRATIONS];
static size_t registration_count;
static bool started;
// A device's primary context is the address of its count of references.
static int contexts[MOST_CARDS];
static _Thread_local int *current;

static long setting(const char *name, long otherwise) {
    const char *value = getenv(name);
    return value ? atol(value) : otherwise;
}

// Every call that has taken the lock ends here.
static int leave(int result) {
    counts.refusals += result != 0;
    pthread_mutex_unlock(&lock);
    return result;
}

#define ENTER() pthread_mutex_lock(&lock); REQUIRE(started, NOT_INITIALIZED)
#define REQUIRE(condition, error) if (!(condition)) return leave(error)
#define REQUIRE_DEVICE(device) REQUIRE(device >= 0 && device < setting("CARDS", 1), INVALID_DEVICE)
#define REQUIRE_CONTEXT() REQUIRE(current && *current > 0, INVALID_CONTEXT)

static struct mapping mapping_of(uintptr_t start, uintptr_t end) {
    struct mapping found = {.writable = true};
    unsigned long from, to, inode;
    char access[5];
    FILE *maps = fopen("/proc/self/maps", "r");
    while (start < end && fscanf(maps, "%lx-%lx %4s %*x %*s %lu%*[^\n]", &from, &to, access, &inode) == 4) {
        if (from <= start && start < to) {
            found.writable &= access[1] == 'w';
            found.inode = inode;
            start = to;
        }
    }
    fclose(maps);
    found.whole = start >= end;
    return found;
}

// A card goes on reading the pages that it was given, whatever is mapped there later.
static bool is_still_mapped(const struct registration *known) {
    struct mapping now = mapping_of(known->start, known->end);
    return now.whole && now.inode == known->inode;
}

static struct registration *overlapping(uintptr_t start, uintptr_t end) {
    for (size_t index = 0; index < registration_count; index++) {
        if (registrations[index].start < end && start < registrations[index].end) return &registrations[index];
    }
    return NULL;
}

static bool claims_read_only(int device) { return setting("CLAIM_READ_ONLY", 0) >> device & 1; }

void mock_counts(struct counts *to) {
    pthread_mutex_lock(&lock);
    *to = counts;
    leave(0);
}

int cuInit(unsigned flags) {
    pthread_mutex_lock(&lock);
    REQUIRE(flags == 0, INVALID_VALUE);
    REQUIRE(setting("CARDS", 1) > 0, NO_DEVICE);
    int result = setting("START_ERROR", 0);
    started = result == 0;
    return leave(result);
}

int cuDeviceGetCount(int *count) {
    ENTER();
    *count = setting("CARDS", 1);
    return leave(0);
}

int cuDeviceGet(int *device, int ordinal) {
    ENTER();
    REQUIRE_DEVICE(ordinal);
    *device = ordinal;
    return leave(0);
}

int cuDeviceTotalMem_v2(size_t *bytes, int device) {
    ENTER();
    REQUIRE_DEVICE(device);
    *bytes = 24ull << 30;
    return leave(0);
}

int cuDeviceGetUuid(unsigned char *uuid, int device) {
    ENTER();
    REQUIRE_DEVICE(device);
    for (int index = 0; index < 16; index++) uuid[index] = 0xff - 0x11 * index;
    uuid[15] = device;
    return leave(0);
}

int cuDeviceGetPCIBusId(char *address, int length, int device) {
    ENTER();
    REQUIRE_DEVICE(device);
    snprintf(address, length, "0000:%02X:00.0", 0xc1 + device);
    return leave(0);
}

// The second device is an integrated one.
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    ENTER();
    REQUIRE_DEVICE(device);
    REQUIRE(attribute == ATTRIBUTE_INTEGRATED || attribute == ATTRIBUTE_READ_ONLY, INVALID_VALUE);
    *value = attribute == ATTRIBUTE_INTEGRATED ? device == 1 : claims_read_only(device);
    return leave(0);
}

int cuDevicePrimaryCtxRetain(int **context, int device) {
    ENTER();
    REQUIRE_DEVICE(device);
    *context = &contexts[device];
    contexts[device]++;
    counts.retained++;
    return leave(0);
}

int cuDevicePrimaryCtxRelease_v2(int device) {
    ENTER();
    REQUIRE_DEVICE(device);
    REQUIRE(contexts[device] > 0, INVALID_CONTEXT);
    contexts[device]--;
    counts.retained--;
    return leave(0);
}

int cuCtxSetCurrent(int *context) {
    ENTER();
    REQUIRE(!context || (context >= contexts && context < contexts + MOST_CARDS && *context > 0), INVALID_CONTEXT);
    current = context;
    return leave(0);
}

int cuMemHostRegister_v2(void *pointer, size_t bytes, unsigned flags) {
    ENTER();
    REQUIRE_CONTEXT();
    uintptr_t start = (uintptr_t)pointer, end = start + bytes, page = sysconf(_SC_PAGESIZE);
    bool read_only = flags & READ_ONLY;
    REQUIRE(bytes > 0 && start % page == 0 && end % page == 0, INVALID_VALUE);
    REQUIRE((flags & ~READ_ONLY) == PORTABLE, INVALID_VALUE);
    REQUIRE(!overlapping(start, end), ALREADY_REGISTERED);
    REQUIRE(!read_only || claims_read_only(current - contexts), NOT_SUPPORTED);
    REQUIRE(!read_only || !setting("REFUSE_READ_ONLY", 0), INVALID_VALUE);
    struct mapping mapping = mapping_of(start, end);
    REQUIRE(mapping.whole && (mapping.writable || read_only), INVALID_VALUE);
    REQUIRE(counts.registered + bytes <= (uint64_t)setting("ROOM", LONG_MAX), OUT_OF_MEMORY);
    REQUIRE(registration_count < MOST_REGISTRATIONS, OUT_OF_MEMORY);
    registrations[registration_count++] = (struct registration){start, end, read_only, mapping.inode};
    counts.registered += bytes;
    counts.registered_read_only += read_only ? bytes : 0;
    return leave(0);
}

int cuMemHostUnregister(void *pointer) {
    ENTER();
    REQUIRE_CONTEXT();
    uintptr_t start = (uintptr_t)pointer;
    struct registration *known = overlapping(start, start + 1);
    REQUIRE(known && known->start == start, NOT_REGISTERED);
    REQUIRE(is_still_mapped(known), INVALID_VALUE);
    counts.registered -= known->end - start;
    counts.registered_read_only -= known->read_only ? known->end - start : 0;
    *known = registrations[--registration_count];
    return leave(0);
}

int cuMemcpyHtoD_v2(uint64_t target, const void *source, size_t bytes) {
    ENTER();
    REQUIRE_CONTEXT();
    uintptr_t start = (uintptr_t)source, end = start + bytes;
    const struct registration *known = overlapping(start, end);
    REQUIRE(!known || (known->start <= start && end <= known->end && is_still_mapped(known)), INVALID_VALUE);
    memcpy((void *)(uintptr_t)target, source, bytes);
    *(known ? &counts.copied_registered : &counts.copied_pageable) += bytes;
    return leave(0);
}
