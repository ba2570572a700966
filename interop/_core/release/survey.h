#pragma once

#include <algorithm>

#include "_core/release/held.h"

namespace interop {

// What the streams are doing. One look at a stream serves every block released before the look.
class Survey {
public:
    struct Finding {
        Ref<Stream> stream;
        bool capturing;
        Ref<Mark> mark;  // behind its work, unless it is idle or capturing
    };

    bool has_found_idle(const Stream& stream) const {
        return std::any_of(findings_.begin(), findings_.end(), [&](const Finding& known) {
            return known.stream.get() == &stream && !known.capturing && !known.mark;
        });
    }

    // For a tied stream. Valid until the next call.
    const Finding& of(Stream& stream) {
        for (const Finding& known : findings_) {
            if (known.stream.get() == &stream) return known;
        }
        Finding found{&stream, bool(stream.capture()), {}};
        if (!found.capturing && !stream.is_idle()) {
            found.mark = Ref<Mark>::adopt(new Mark(stream));
            stream.record(found.mark->event);
            found.mark->state = Mark::recorded;
        }
        findings_.push_back(std::move(found));
        return findings_.back();
    }

private:
    SmallVector<Finding, 2> findings_;
};

}  // namespace interop
