// An array library's word that it is about to capture a graph.
#pragma once

#include <optional>

#include "_core/cuda/exclusion.h"

namespace interop {

class CaptureNotice {
public:
    // Just before the capture begins.
    CaptureNotice() {
        capture_.emplace(Exclusion::capture);
        opening_.emplace(Exclusion::opening);
    }
    // Just after.
    void begun() { opening_.reset(); }
    // When it has ended, or has failed to begin.
    void end() {
        opening_.reset();
        capture_.reset();
    }

private:
    std::optional<Exclusion> capture_, opening_;
};

}  // namespace interop
