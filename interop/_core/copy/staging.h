// Large transfers between a GPU and ordinary host memory.
//
// The driver passes such memory through a pinned buffer on one thread, which is several times
// slower than the link. Here several threads fill or empty pinned chunks, while the caller queues
// each chunk's copy on the stream. So the order is the stream's, as for any other copy.
#pragma once

#include <memory>

#include "_core/block/view.h"
#include "_core/copy/chunks.h"
#include "_core/copy/crew.h"
#include "_core/copy/plan.h"

namespace interop {

class Staging {
public:
    // Null unless this is such a transfer, it gains by staging, and there is pinned memory for it.
    static std::unique_ptr<Staging> prepare(const View& to, const View& from, Stream& stream);
    // Whether host memory is ordinary, and enough to be worth it.
    static bool suits(const View& host, const Stream& stream);

    // With the stream's context current. When it returns, the host's side is free for any use.
    void run();

private:
    Staging(const View& gpu, const View& host, Plan plan, bool is_upload, const Cores& cores,
            Stream& stream);

    size_t piece_count() const { return (bytes_ + piece_bytes_ - 1) / piece_bytes_; }
    template <class Visit>
    void walk(size_t piece, Visit visit);
    void copy_on_host(size_t piece);
    void queue(size_t piece);
    void keep_both_sides_busy();

    const Plan plan_;  // its target is the GPU's side, either way
    char *const gpu_, *const host_;
    const bool is_upload_;
    const Cores cores_;
    Stream& stream_;
    const int64_t bytes_, piece_bytes_;
    Chunks chunks_;
};

}  // namespace interop
