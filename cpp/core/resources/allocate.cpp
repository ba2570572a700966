#include "core/resources/allocate.h"

#include "core/release/queue.h"

#include "core/cuda/fence.h"
#include "core/resources/pool.h"
#include "core/resources/report.h"

namespace interop {
namespace {

bool succeeds(const std::function<void()>& attempt) {
    try {
        attempt();
        return true;
    } catch (const OutOfMemory&) {
        return false;
    }
}

// Other threads may take what a drain gives back and release it again, so one drain proves nothing.
bool succeeds_after_draining(const std::function<void()>& attempt) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(5);
    for (int round = 0; round < 64; ++round) {
        const uint64_t before = release_queue.tickets();
        release_queue.drain();
        if (succeeds(attempt)) return true;
        if (!release_queue.catch_up() && release_queue.tickets() == before) break;
        if (round > 1 && std::chrono::steady_clock::now() > deadline) break;
    }
    return false;
}

// Released since the last settled allocation.
std::atomic<size_t> stranded_bytes{0};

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
    if (succeeds_after_draining(attempt)) return;
    const uint64_t before = release_queue.tickets();
    if (embedder->entered()) {
        embedder->collect_garbage();
    } else {
        release_queue.catch_up(true);
    }
    release_queue.drain();
    resource.trim();
    for (Pool* pool : Pool::on(device)) {
        if (!resource.draws_on(*pool)) pool->trim();
    }
    try {
        attempt();
    } catch (const OutOfMemory& error) {
        if (release_queue.tickets() != before && succeeds_after_draining(attempt)) return;
        resource.trim();  // a pool keeps what it gathered for the attempt
        // A resource that builds on another passes that one's message on.
        if (error.has_summary) throw;
        throw OutOfMemory(
            text("could not allocate ", size, " bytes (", format_bytes(size), "): ", error.what(),
                 ". ", summarize(measure_usage()), ". See interop.report() for more"),
            true);
    }
}

Ref<Allocation> allocate_or_wait(Resource& resource, size_t size, Stream* stream) {
    if (!stream || !stream->capture()) return allocate_or_recover(resource, size, stream);
    // Allocating on a capturing stream would make a graph node, whose memory exists only during a
    // replay. Ordinary memory that the graph keeps alive has none of those restrictions.
    Ref<Allocation> block = allocate_settled(resource, size, stream->context);
    block->set_stream(*stream);
    return block;
}

Ref<Allocation> allocate_settled(Resource& resource, size_t size, Context& context) {
    release_queue.poll();
    RelaxedCapture relaxed;
    stranded_bytes.store(0, std::memory_order_relaxed);
    Stream& quiet = context.quiet();
    Ref<Allocation> block = allocate_or_recover(resource, size, &quiet);
    quiet.sync();
    return block;
}

void release_settled(Ref<Allocation> block) {
    if ((stranded_bytes += block->size) <= size_t(256) << 20) return;
    const Resource* resource = block->owner.resource();
    if (!resource || !block->owner.stream_ordered() || !resource->is_shared_pool()) return;
    try {
        if (ordering == Ordering::declared || !block->unique() || !may_fence(*block->context))
            return;
        block->join_users();
        release_queue.skip_users(*block);
    } catch (const BufferError&) {  // it is then released in the usual way
    } catch (const CudaError&) {
    }
}

}  // namespace interop
