#include "core/copy/staging.h"

#include "core/copy/driver_copies.h"

namespace interop {
namespace {

// Waking the threads would take most of what a smaller transfer could gain.
constexpr int64_t smallest = 8 << 20;
constexpr size_t fewest_chunks = 4;

constexpr int64_t alignment = 256;

// Where the driver can take the host's side as it is, its one thread beats one of ours, and matches
// two on the way down.
size_t fewest_threads(bool has_gaps, bool is_upload) { return has_gaps ? 1 : is_upload ? 2 : 3; }

// The driver must reach the GPU's side in a few calls, and the host's must be walked in its order.
bool layouts_allow(const Plan& plan, const Layout& gpu, const Layout& host) {
    if (plan.bytes() != host.nbytes()) return false;  // the GPU's side is a broadcast
    if (plan.is_few_rows()) return true;
    if (!plan.fills_target()) return false;
    const auto is_broadcast = [](const Axis& axis) { return !axis.from; };
    if (std::any_of(plan.axes.begin(), plan.axes.end(), is_broadcast)) return false;
    return plan.run >= wide_row || Plan(gpu, without_gaps(host)).axes.empty();
}

// A small transfer has small pieces, so that every thread has some and the link starts early.
int64_t piece_size(int64_t bytes) {
    constexpr int64_t step = 4096, round = step * Chunks::most;
    return std::min<int64_t>((bytes + round - 1) / round * step, Chunk::bytes);
}

}  // namespace

bool Staging::is_worth(int64_t bytes) { return bytes >= smallest; }

bool Staging::suits(const View& host, const Stream& stream) {
    return host.kind() == Kind::host && is_worth(host.layout.nbytes()) && !stream.capture() &&
           locate(host.data).kind == Kind::host;
}

bool Staging::add(const View& to, const View& from) {
    const bool is_upload = from.kind() == Kind::host;
    const View &gpu = is_upload ? to : from, &host = is_upload ? from : to;
    if (gpu.kind() != Kind::device || host.kind() != Kind::host || !host.layout.count ||
        gpu.block->place.device != stream_.context.device ||
        (!arrays_.empty() && is_upload != is_upload_) || locate(host.data).kind != Kind::host)
        return false;
    Plan plan(gpu.layout, host.layout);
    if (!layouts_allow(plan, gpu.layout, host.layout)) return false;
    is_upload_ = is_upload;
    has_gaps_ |= !Plan(without_gaps(host.layout), host.layout).is_few_rows();
    const int64_t begin = arrays_.empty() ? 0 : (arrays_.back().end + alignment - 1) & -alignment;
    const int64_t end = begin + plan.bytes();
    arrays_.push_back({std::move(plan), gpu.data, host.data, begin, end});
    return true;
}

bool Staging::prepare() {
    if (arrays_.empty() || !is_worth(arrays_.back().end) || stream_.capture()) return false;
    cores_.emplace();
    // More would leave the link too few chunks. A download gains by them, for its page faults.
    if (is_upload_) cores_->most = std::min(cores_->most, Chunks::most / 2);
    if (cores_->threads() < fewest_threads(has_gaps_, is_upload_)) return false;
    piece_bytes_ = piece_size(arrays_.back().end);
    const Unlocked unlocked;
    if (chunks_.emplace(stream_).size() < fewest_chunks) chunks_.reset();
    return chunks_.has_value();
}

// Visits each array that a piece has bytes of, with their range in it and their place in the chunk.
template <class Visit>
void Staging::walk(size_t piece, Visit visit) {
    const int64_t first = piece * piece_bytes_, last = first + piece_bytes_;
    auto array = std::partition_point(arrays_.begin(), arrays_.end(),
                                      [&](const Array& each) { return each.end <= first; });
    for (; array != arrays_.end() && array->begin < last; ++array) {
        const int64_t begin = std::max(first, array->begin), end = std::min(last, array->end);
        visit(*array, begin - array->begin, end - array->begin,
              chunks_->for_piece(piece).data + (begin - first));
    }
}

void Staging::copy_on_host(size_t piece) {
    walk(piece, [this](const Array& array, int64_t begin, int64_t end, char* packed) {
        array.plan.for_each_stretch(begin, end, [&](const Stretch& part) {
            char* const host = array.host + part.from_offset;
            const int64_t length = part.rows.length;
            if (is_upload_) {
                copy_rows_on_host(packed, host, part.run, {length, part.run, part.rows.from});
            } else {
                copy_rows_on_host(host, packed, part.run, {length, part.rows.from, part.run});
            }
            packed += length * part.run;
        });
    });
}

void Staging::queue(size_t piece) {
    walk(piece, [this](const Array& array, int64_t begin, int64_t end, char* packed) {
        const auto move = [&](const Stretch& part) {
            char* const gpu = array.gpu + part.to_offset;
            const int64_t length = part.rows.length;
            if (is_upload_) {
                queue_rows(gpu, packed, part.run, {length, part.rows.to, part.run}, stream_.handle);
            } else {
                queue_rows(packed, gpu, part.run, {length, part.run, part.rows.to}, stream_.handle);
            }
            packed += length * part.run;
        };
        if (!array.plan.fills_target()) return array.plan.for_each_stretch(begin, end, move);
        const int64_t size = end - begin;
        move({array.plan.to_offset + begin, 0, size, {1, size, size}});
    });
    chunks_->for_piece(piece).last_use = Mark::behind(stream_);
}

// A piece goes through the host's threads and then the stream, or the other way round. The first
// of those may be ahead of the second by as many pieces as there are chunks.
void Staging::keep_both_sides_busy() {
    const size_t count = piece_count();
    Pieces on_host(*cores_, count, [this](size_t piece) { copy_on_host(piece); });
    const auto ahead_of = [&](size_t second) { return std::min(second + chunks_->size(), count); };
    for (size_t queued = 0, handed_out = 0;;) {
        const size_t done = on_host.done();
        while (queued < (is_upload_ ? done : ahead_of(done))) queue(queued++);
        if (done == count) return;
        const size_t limit = is_upload_ ? ahead_of(queued) : queued;
        while (handed_out < limit && chunks_->for_piece(handed_out).is_quiet()) ++handed_out;
        on_host.hand_out_until(handed_out);
        if (on_host.help()) continue;
        if (handed_out < limit) {
            chunks_->for_piece(handed_out).last_use->event.wait_on_host();
        } else {
            on_host.wait_beyond(done);
        }
    }
}

void Staging::run() {
    const Unlocked unlocked;
    const RelaxedCapture relaxed;
    try {
        keep_both_sides_busy();
    } catch (...) {
        driver.cuStreamSynchronize(stream_.handle);  // a chunk may have a copy and no mark for it
        throw;
    }
}

}  // namespace interop
