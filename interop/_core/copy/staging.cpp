#include "_core/copy/staging.h"

#include "_core/copy/driver_copies.h"

namespace interop {
namespace {

// Waking the threads would take most of what a smaller transfer could gain.
constexpr int64_t smallest = 8 << 20;
constexpr size_t fewest_chunks = 4;

// Where the driver can take the host's side as it is, its one thread beats one of ours, and matches
// two on the way down.
size_t fewest_threads(const Layout& host, bool is_upload) {
    return !Plan(without_gaps(host), host).is_few_rows() ? 1 : is_upload ? 2 : 3;
}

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

bool Staging::suits(const View& host, const Stream& stream) {
    return host.kind() == Kind::host && host.layout.nbytes() >= smallest && !stream.capture() &&
           locate(host.data).kind == Kind::host;
}

std::unique_ptr<Staging> Staging::prepare(const View& to, const View& from, Stream& stream) {
    const bool is_upload = from.kind() == Kind::host;
    const View &gpu = is_upload ? to : from, &host = is_upload ? from : to;
    if (gpu.kind() != Kind::device || !suits(host, stream)) return nullptr;
    Plan plan(gpu.layout, host.layout);
    Cores cores;
    // More would leave the link too few chunks. A download gains by them, for its page faults.
    if (is_upload) cores.most = std::min(cores.most, Chunks::most / 2);
    if (!layouts_allow(plan, gpu.layout, host.layout) ||
        cores.threads() < fewest_threads(host.layout, is_upload))
        return nullptr;
    const Unlocked unlocked;
    std::unique_ptr<Staging> staging(
        new Staging(gpu, host, std::move(plan), is_upload, cores, stream));
    return staging->chunks_.size() >= fewest_chunks ? std::move(staging) : nullptr;
}

Staging::Staging(const View& gpu, const View& host, Plan plan, bool is_upload, const Cores& cores,
                 Stream& stream)
    : plan_(std::move(plan)),
      gpu_(gpu.data),
      host_(host.data),
      is_upload_(is_upload),
      cores_(cores),
      stream_(stream),
      bytes_(plan_.bytes()),
      piece_bytes_(piece_size(bytes_)),
      chunks_(stream) {}

// Visits each stretch of a piece, with its place in the chunk.
template <class Visit>
void Staging::walk(size_t piece, Visit visit) {
    char* packed = chunks_.for_piece(piece).data;
    const int64_t begin = piece * piece_bytes_;
    plan_.for_each_stretch(begin, std::min(begin + piece_bytes_, bytes_), [&](const Stretch& part) {
        visit(part, packed);
        packed += part.rows.length * part.run;
    });
}

void Staging::copy_on_host(size_t piece) {
    walk(piece, [this](const Stretch& part, char* packed) {
        char* const host = host_ + part.from_offset;
        if (is_upload_) {
            copy_rows_on_host(packed, host, part.run, {part.rows.length, part.run, part.rows.from});
        } else {
            copy_rows_on_host(host, packed, part.run, {part.rows.length, part.rows.from, part.run});
        }
    });
}

void Staging::queue(size_t piece) {
    const auto move = [this](const Stretch& part, char* packed) {
        char* const gpu = gpu_ + part.to_offset;
        const int64_t length = part.rows.length;
        if (is_upload_) {
            queue_rows(gpu, packed, part.run, {length, part.rows.to, part.run}, stream_.handle);
        } else {
            queue_rows(packed, gpu, part.run, {length, part.run, part.rows.to}, stream_.handle);
        }
    };
    Chunk& chunk = chunks_.for_piece(piece);
    if (plan_.fills_target()) {
        const int64_t begin = piece * piece_bytes_, size = std::min(piece_bytes_, bytes_ - begin);
        move({plan_.to_offset + begin, 0, size, {1, size, size}}, chunk.data);
    } else {
        walk(piece, move);
    }
    chunk.last_use = Mark::behind(stream_);
}

// A piece goes through the host's threads and then the stream, or the other way round. The first
// of those may be ahead of the second by as many pieces as there are chunks.
void Staging::keep_both_sides_busy() {
    const size_t count = piece_count();
    Pieces on_host(cores_, count, [this](size_t piece) { copy_on_host(piece); });
    const auto ahead_of = [&](size_t second) { return std::min(second + chunks_.size(), count); };
    for (size_t queued = 0, handed_out = 0;;) {
        const size_t done = on_host.done();
        while (queued < (is_upload_ ? done : ahead_of(done))) queue(queued++);
        if (done == count) return;
        const size_t limit = is_upload_ ? ahead_of(queued) : queued;
        while (handed_out < limit && chunks_.for_piece(handed_out).is_quiet()) ++handed_out;
        on_host.hand_out_until(handed_out);
        if (on_host.help()) continue;
        if (handed_out < limit) {
            chunks_.for_piece(handed_out).last_use->event.wait_on_host();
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
