#include "_core/resources/resource.h"

#include <cstring>

#include "_core/resources/pool.h"
#include "_core/release/queue.h"

namespace interop {
namespace {

bool succeeds(const std::function<void()>& attempt) {
    try {
        return attempt(), true;
    } catch (const OutOfMemory&) {
        return false;
    }
}

Ref<Allocation> allocate_or_recover(Resource& resource, size_t size, Stream* stream) {
    Ref<Allocation> block;
    const auto attempt = [&] { block = resource.allocate(size, stream); };
    recovering(resource, size, stream ? stream->context.device : -1, std::cref(attempt));
    return block;
}

}  // namespace

void require_same_gpu(const Stream& stream, int device) {
    if (stream.context.device != device)
        fail("the stream is on GPU ", stream.context.device, " but the resource on GPU ", device);
}

void recovering(Resource& resource, size_t size, int device, const std::function<void()>& attempt) {
    if (succeeds(attempt)) return;
    // The cheap remedy first: under memory pressure it is needed again and again.
    releases.drain();
    if (succeeds(attempt)) return;
    if (embedder->entered()) embedder->collect_garbage();
    releases.drain();
    resource.trim();
    for (Pool* pool : Pool::on(device)) pool->trim();
    try {
        attempt();
    } catch (const OutOfMemory& error) {
        resource.trim();  // a pool keeps what it gathered for the attempt
        // A resource that builds on another passes on a message that has the summary already.
        if (std::strstr(error.what(), "interop holds")) throw;
        fail<OutOfMemory>("could not allocate ", size, " bytes (", format_bytes(size),
                          "): ", error.what(), ". ", summarize(measure_usage()),
                          ". See interop.report() for more");
    }
}

Ref<Allocation> allocate(Resource& resource, size_t size, Stream* stream) {
    releases.poll();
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
    releases.poll();
    RelaxedCapture relaxed;
    Stream& quiet = context.quiet();
    Ref<Allocation> block = allocate_or_recover(resource, size, &quiet);
    quiet.sync();
    return block;
}

}  // namespace interop
