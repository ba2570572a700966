#include "core/cuda/waits.h"

#include "core/cuda/capture_notice.h"
#include "core/cuda/fence.h"

namespace interop {
namespace {

bool is_legacy(const Stream& stream) { return stream.handle == CU_STREAM_LEGACY; }

// Its capture has been invalidated, so nothing queued on it will run.
bool is_void(const Stream& stream, const Capture& capture) {
    return capture.state == Capture::blocked && !is_legacy(stream);
}

// `mark` is real work, recorded outside any capture.
void wait(Stream& consumer, const Capture& capture, const Ref<Mark>& mark) {
    if (!mark) {
        fail<BufferError>(
            "cannot wait for work that was queued before a graph capture that is still open, since "
            "no fence could be taken as it began. Hand the memory over before that capture or "
            "after it");
    }
    if (!capture) return consumer.wait(mark->event);
    if (is_legacy(consumer)) return consumer.context.bridge().wait(mark->event);
    // The graph gets a node that waits, unless there is nothing left to wait for.
    if (mark->passes_soon()) return;
    consumer.give_to_graph(capture, Ref<Mark>(mark).detach(),
                           [](void* share) { static_cast<Mark*>(share)->drop(); });
    ContextScope scope(consumer.context);
    CU(cuStreamWaitEvent, consumer.handle, mark->event.handle, CU_EVENT_WAIT_EXTERNAL);
}

}  // namespace

void follow(Stream& consumer, Stream& source) {
    if (consumer.same_as(source)) return;
    const NoNewCapture pass(NoNewCapture::or_wait);
    const Capture theirs = source.capture(), own = consumer.capture();
    if (own == theirs && own.state != Capture::blocked) return consumer.wait(source);
    if (is_void(consumer, own)) return;
    wait(consumer, own,
         !theirs             ? Mark::behind(source)
         : is_legacy(source) ? Mark::behind(source.context.bridge())
                             : CaptureNotice::work_before(theirs, source.context));
}

void follow(Stream& consumer, Context& source) {
    if (const Capture own = consumer.capture(); own && !is_legacy(consumer)) {
        if (!is_void(consumer, own)) wait(consumer, own, CaptureNotice::work_before(own, source));
        return;
    }
    const auto fence = Ref<Mark>::adopt(new Mark(*source.anyone));
    record_fence_when_possible(fence->event);
    fence->state = Mark::recorded;
    const NoNewCapture pass(NoNewCapture::or_wait);
    wait(consumer, consumer.capture(), fence);
}

void follow(Stream& consumer, const Ref<Mark>& mark) {
    if (mark->lane == consumer.serial || mark->state == Mark::complete ||
        !mark->event.context.alive())
        return;
    const NoNewCapture pass(NoNewCapture::or_wait);
    if (const Capture own = consumer.capture(); !is_void(consumer, own)) wait(consumer, own, mark);
}

Outcome wait_for_marks(const Marks& marks, std::chrono::seconds patience) {
    using namespace std::chrono;
    const auto start = steady_clock::now();
    while (!have_passed(marks)) {
        if (embedder->is_interrupted()) return Outcome::interrupted;
        const auto turn = steady_clock::now();
        if (turn - start >= patience) return Outcome::timed_out;
        const Unlocked unlocked;
        for (auto now = turn; now - turn < milliseconds(50) && !have_passed(marks);
             now = steady_clock::now()) {
            // Even the shortest sleep would be a large part of a short wait.
            if (now - start < milliseconds(1)) {
                std::this_thread::yield();
            } else {
                std::this_thread::sleep_for(microseconds(50));
            }
        }
    }
    return Outcome::passed;
}

}  // namespace interop
