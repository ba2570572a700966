#include "resource.h"

#include <cstring>

#include "release.h"

namespace interop {
namespace {

Ref<Allocation> allocate_or_recover(Resource& resource, size_t size, Stream* stream) {
    try {
        return resource.allocate(size, stream);
    } catch (const OutOfMemory&) {
    }
    // The cheap remedy first: under memory pressure it is needed again and again.
    drain();
    try {
        return resource.allocate(size, stream);
    } catch (const OutOfMemory&) {
    }
    if (embedder->entered()) embedder->collect_garbage();
    drain();
    resource.trim();
    try {
        return resource.allocate(size, stream);
    } catch (const OutOfMemory& error) {
        resource.trim();  // a pool keeps what it gathered for the attempt
        // A resource that builds on another passes on a message that has the summary already.
        if (std::strstr(error.what(), "interop holds")) throw;
        fail<OutOfMemory>("could not allocate ", size, " bytes (", format_bytes(size),
                          "): ", error.what(), ". ", summarize(measure_usage()),
                          ". See interop.report() for more");
    }
}

}  // namespace

Ref<Allocation> Resource::hand_out(void* pointer, size_t size, Place place, Stream* stream) {
    Ref<Allocation> block = Allocation::make(pointer, size, place, stream, Serving::now);
    block->resource = this;
    block->harmless_owner = true;
    return block;
}

Ref<Allocation> allocate(Resource& resource, size_t size, Stream* stream) {
    poll();
    // The legacy stream cannot be captured.
    if (stream && stream->handle == CU_STREAM_LEGACY) {
        if (Ref<Allocation> cached = resource.try_allocate(size, *stream)) return cached;
    }
    if (!stream || !stream->capture()) return allocate_or_recover(resource, size, stream);
    // Allocating on a capturing stream would make a graph node, whose memory exists only during a
    // replay. Ordinary memory that the graph keeps alive has none of those restrictions.
    Ref<Allocation> block = allocate_settled(resource, size, stream->context);
    block->set_stream(*stream);
    return block;
}

Ref<Allocation> allocate_settled(Resource& resource, size_t size, Context& context) {
    poll();
    RelaxedCapture relaxed;
    Stream& quiet = context.quiet();
    Ref<Allocation> block = allocate_or_recover(resource, size, &quiet);
    quiet.sync();
    return block;
}

}  // namespace interop
