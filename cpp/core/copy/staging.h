// Large transfers between a GPU and ordinary host memory.
//
// The driver passes such memory through a pinned buffer on one thread, which is several times
// slower than the link. Here several threads fill or empty pinned chunks, while the caller queues
// each chunk's copy on the stream. So the order is the stream's, as for any other copy. Several
// arrays go through the chunks one after another, as if they were one.
#pragma once

#include <memory>

#include "core/block/view.h"
#include "core/copy/chunks.h"
#include "core/copy/thread_pool.h"
#include "core/copy/plan.h"

namespace interop {

class Staging {
public:
    // Whether host memory is ordinary, and enough to be worth it.
    static bool suits(const View& host, const Stream& stream);
    static bool is_worth(int64_t bytes);

    explicit Staging(Stream& stream) : stream_(stream) {}
    // False unless this is such a transfer, in the direction of any before it.
    bool add(const View& to, const View& from);
    // False unless they gain by staging, and there is pinned memory for it.
    bool prepare();
    // With the stream's context current. When it returns, the host's side is free for any use.
    void run();

private:
    struct Array {
        Plan plan;  // its target is the GPU's side, either way
        char *gpu, *host;
        // Its place among the bytes of them all.
        int64_t begin, end;
    };

    size_t piece_count() const { return (arrays_.back().end + piece_bytes_ - 1) / piece_bytes_; }
    template <class Visit>
    void walk(size_t piece, Visit visit);
    void copy_on_host(size_t piece);
    void queue(size_t piece);
    void keep_both_sides_busy();

    Stream& stream_;
    std::vector<Array> arrays_;
    bool is_upload_ = false, has_gaps_ = false;
    int64_t piece_bytes_ = 0;
    std::optional<Cores> cores_;
    std::optional<Chunks> chunks_;
};

}  // namespace interop
