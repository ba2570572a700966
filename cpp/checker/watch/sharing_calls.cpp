// The driver's handles, by which processes share memory and events.
#include <fcntl.h>

#include <cstdio>
#include <random>

#include "checker/engine/erase_if.h"
#include "checker/engine/mappings.h"
#include "checker/watch/calls.h"

namespace check {
namespace {

// Physical memory from cuMemCreate, which can be exported before or after it is mapped.
struct Chunk {
    Key token = 0;
    std::vector<Range> mappings;
};

auto& chunks = *new std::unordered_map<CUmemGenericAllocationHandle, Chunk>;  // under Watched

template <class Handle>
Key token_of(const Handle& handle) {
    return digest(&handle, sizeof handle);
}

void exported(Key token, uintptr_t address) {
    discover(address);
    const Range range = driver_range_at(address);
    Watched()->others.export_memory(token, range);
}

void imported(Key token, uintptr_t start, bool is_pooled) {
    // A block that is open already comes back at the same address, and keeps its uses.
    if (Watched()->others.has(start)) return;
    const Range range = add_imported(start, is_pooled);
    Watched()->others.import_memory(token, range);
}

// Every descriptor that the driver exports is of the same device file. To tell them apart, we take
// a read lock on one of its bytes, which hinders nobody and goes wherever the descriptor does.
void mark(int descriptor, Key token) {
    flock lock{F_RDLCK, SEEK_SET, off_t(token), 1, 0};
    fcntl(descriptor, F_OFD_SETLK, &lock);
}

Key mark_on(int descriptor) {
    const std::string path = "/proc/self/fdinfo/" + std::to_string(descriptor);
    const std::unique_ptr<FILE, int (*)(FILE*)> info(std::fopen(path.c_str(), "re"), std::fclose);
    unsigned long long token = 0;
    for (char line[256]; info && !token && std::fgets(line, sizeof line, info.get());)
        std::sscanf(line, "lock: %*s OFDLCK %*s READ %*s %*s %llu", &token);
    return token;
}

void chunk_exported(const Call&, void* out, CUmemGenericAllocationHandle handle,
                    CUmemAllocationHandleType type, unsigned long long) {
    const Watched engine;
    Chunk& chunk = chunks[handle];
    if (!chunk.token) chunk.token = Key(std::random_device()()) << 30 ^ std::random_device()();
    if (type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
        mark(*static_cast<int*>(out), chunk.token);
    engine->others.export_memory(chunk.token, {});
    for (const Range range : chunk.mappings) engine->others.export_memory(chunk.token, range);
}

void chunk_imported(const Call&, CUmemGenericAllocationHandle* handle, void* theirs,
                    CUmemAllocationHandleType type) {
    const bool is_descriptor = type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    const Key token = is_descriptor ? mark_on(key_of(theirs)) : 0;
    const Watched engine;
    chunks[*handle].token = token;
    engine->others.import_memory(token, {});
}

}  // namespace

void note_mapping(CUmemGenericAllocationHandle handle, Range range) {
    const Watched engine;
    Chunk& chunk = chunks[handle];
    chunk.mappings.push_back(range);
    if (chunk.token) engine->others.import_memory(chunk.token, range);
}

void note_unmapping(Range range) {
    const Watched engine;
    engine->others.unmap(range);
    for (auto& [_, chunk] : chunks)
        erase_if(chunk.mappings, [&](Range each) { return each.overlaps(range); });
}

void forget_chunks() {
    const Watched lock;
    chunks.clear();
}

void add_sharing_handlers(Handlers& handlers) {
    ON(cuIpcGetMemHandle, after_success, [](const Call&, CUipcMemHandle* handle, CUdeviceptr at) {
        exported(token_of(*handle), at);
    });
    const auto opened = [](const Call&, CUdeviceptr* start, CUipcMemHandle handle, unsigned) {
        imported(token_of(handle), *start, false);
    };
    ON(cuIpcOpenMemHandle, after_success, opened);
    ON_SYMBOL("cuIpcOpenMemHandle", (CUdeviceptr*, CUipcMemHandle, unsigned), after_success,
              opened);
    ON(cuIpcCloseMemHandle, both, freed);

    ON(cuMemPoolExportPointer, after_success,
       [](const Call&, CUmemPoolPtrExportData* data, CUdeviceptr at) {
           exported(token_of(*data), at);
       });
    ON(cuMemPoolImportPointer, after_success,
       [](const Call&, CUdeviceptr* start, CUmemoryPool, CUmemPoolPtrExportData* data) {
           imported(token_of(*data), *start, true);
       });

    ON(cuMemExportToShareableHandle, after_success, chunk_exported);
    ON(cuMemImportFromShareableHandle, after_success, chunk_imported);
    ON(cuMemRelease, before, [](const Call&, CUmemGenericAllocationHandle handle) {
        const Watched lock;
        chunks.erase(handle);
    });

    ON(cuIpcGetEventHandle, after_success,
       [](const Call&, CUipcEventHandle* handle, CUevent event) {
           Watched()->others.export_event(token_of(*handle), key_of(event));
       });
    ON(cuIpcOpenEventHandle, after_success,
       [](const Call&, CUevent* event, CUipcEventHandle handle) {
           Watched()->others.import_event(token_of(handle), key_of(*event));
       });
}

}  // namespace check
