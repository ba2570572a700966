#include "core/release/unpin.h"

#include <future>

#include "core/cuda/exclusion.h"
#include "core/cuda/side_streams.h"

namespace interop {
namespace {

// Each stream has a share.
struct Pin final : Counted {
    explicit Pin(Foreign tensor) : tensor(std::move(tensor)) {}

    // A host function may not call CUDA, and the deleter might, so another thread runs that. DLPack
    // lets it run on any. The wait is bounded, since that thread's call could wait for this stream.
    void last_share_gone() noexcept override {
        if (exiting) return;
        if (!tensor) return delete this;
        std::packaged_task<void()> finish([this] {
            tensor.drop_now();
            delete this;
        });
        const std::future<void> finished = finish.get_future();
        try {
            std::thread(std::move(finish)).detach();
        } catch (const std::system_error&) {
            return delete this;  // which leaves the tensor to the interpreter
        }
        finished.wait_for(std::chrono::milliseconds(20));
    }

    Foreign tensor;
};

void drop_behind(const Stream& stream, Ref<Pin> pin) {
    const ContextScope scope(stream.context);
    CU(
        cuLaunchHostFunc, stream.handle, [](void* share) { static_cast<Pin*>(share)->drop(); },
        pin.get());
    pin.detach();
}

// The mark's own, if it is a stream's. Otherwise one that has still to wait for it.
Ref<Stream> stream_for(const Allocation& block, const Mark& mark) {
    if (block.stream()->serial == mark.lane) return block.stream();
    for (const User& user : block.released_users()) {
        if (user.stream->tied() && user.stream->serial == mark.lane) return user.stream;
    }
    return side_stream_behind(mark.event.context, mark);
}

}  // namespace

bool is_pinning(const Owner& owner) {
    return owner.is_tensor_of_array() && embedder->references(owner.witness()) > 1;
}

void unpin_behind(Allocation& block, const Marks& marks) {
    if (!are_recorded(marks)) return;
    SmallVector<Ref<Stream>, 2> streams;
    for (const Ref<Mark>& mark : marks) streams.push_back(stream_for(block, *mark));
    const NoNewCapture pass;
    const auto captures = [](const Ref<Stream>& stream) { return bool(stream->capture()); };
    if (!pass || std::any_of(streams.begin(), streams.end(), captures)) return;
    const auto pin = Ref<Pin>::adopt(new Pin(block.owner.take_tensor()));
    try {
        for (size_t i = 0; i < marks.size(); ++i) {
            if (streams[i]->serial != marks[i]->lane) streams[i]->wait(marks[i]->event);
            drop_behind(*streams[i], pin);
        }
    } catch (...) {
        block.owner.keep_alive(std::move(pin->tensor));
        throw;
    }
}

}  // namespace interop
