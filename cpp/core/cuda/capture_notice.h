// Word that a graph capture is about to begin, from an array library or from the driver.
#pragma once

#include <optional>

#include "core/cuda/exclusion.h"
#include "core/cuda/mark.h"

namespace interop {

class CaptureNotice {
public:
    // Just before the capture begins.
    explicit CaptureNotice(bool may_fence = true);
    ~CaptureNotice() { end(); }
    // Just after it has begun on this stream.
    void begun(CUstream stream);
    // When it has ended, or has failed to begin.
    void end() noexcept;

    // A fence behind the work that the context had when this capture began, which is out of reach
    // from then on. Null if there was no notice, or no fence was allowed.
    static Ref<Mark> work_before(const Capture& capture, const Context& context);

private:
    Ref<Mark> fence_;
    cuuint64_t id_ = 0;
    std::optional<Exclusion> capture_, opening_;
};

}  // namespace interop
