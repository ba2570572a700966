#include "core/cuda/capture_notice.h"

#include <map>

#include "core/cuda/fence.h"

namespace interop {
namespace {

auto& fences = *new std::map<cuuint64_t, Mark*>;  // by capture, under ledger_mutex

Ref<Mark> try_to_fence() {
    if (ordering == Ordering::declared || !cuda_is_running()) return {};
    try {
        CUcontext current;
        CU(cuCtxGetCurrent, &current);
        if (!current) return {};
        Context& context = Context::of(current);
        const NoCapture granted(context);
        return granted ? fence_now(context, granted) : Ref<Mark>();
    } catch (const std::exception&) {  // the library's own call reports what is wrong
        embedder->keep_interrupt();
        return {};
    }
}

}  // namespace

CaptureNotice::CaptureNotice(bool may_fence) : fence_(may_fence ? try_to_fence() : Ref<Mark>()) {
    capture_.emplace(Exclusion::capture);
    opening_.emplace(Exclusion::opening);
}

void CaptureNotice::begun(CUstream stream) {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    cuuint64_t id = 0;
    if (fence_) driver.cuStreamGetCaptureInfo_v2(stream, &status, &id, nullptr, nullptr, nullptr);
    if (status == CU_STREAM_CAPTURE_STATUS_ACTIVE) {
        Lock lock(ledger_mutex);
        id_ = id;
        fences[id] = fence_.get();
    }
    opening_.reset();
}

void CaptureNotice::end() noexcept {
    if (id_) {
        Lock lock(ledger_mutex);
        fences.erase(std::exchange(id_, 0));
    }
    fence_ = {};
    opening_.reset();
    capture_.reset();
}

Ref<Mark> CaptureNotice::work_before(const Capture& capture, const Context& context) {
    Lock lock(ledger_mutex);
    const auto found = fences.find(capture.id);
    return found != fences.end() && &found->second->event.context == &context ? found->second
                                                                              : nullptr;
}

}  // namespace interop
