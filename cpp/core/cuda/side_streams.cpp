#include "core/cuda/side_streams.h"

#include <algorithm>
#include <list>

#include "core/cuda/exclusion.h"

namespace interop {
namespace {

constexpr size_t most_in_a_context = 16;

struct Side {
    Ref<Stream> stream;
    const void* client;
};

std::mutex mutex;
auto& sides = *new std::list<Side>;  // the least recent first

size_t count_in(const Context& context) {
    return std::count_if(sides.begin(), sides.end(),
                         [&](const Side& side) { return &side.stream->context == &context; });
}

}  // namespace

Ref<Stream> side_stream(Context& context, const void* client) {
    {
        const NoNewCapture pass(NoNewCapture::or_wait);
        Lock lock(mutex);
        const auto first = [&](auto wanted) {
            return std::find_if(sides.begin(), sides.end(), [&](const Side& side) {
                return &side.stream->context == &context && wanted(side) && !side.stream->capture();
            });
        };
        auto chosen = first([&](const Side& side) { return side.client == client; });
        if (chosen == sides.end())
            chosen = first(
                [](const Side& side) { return !side.stream->capture() && side.stream->is_idle(); });
        if (chosen == sides.end() && count_in(context) >= most_in_a_context)
            chosen = first([](const Side&) { return true; });
        if (chosen != sides.end()) {
            chosen->client = client;
            sides.splice(sides.end(), sides, chosen);
            return chosen->stream;
        }
    }
    Ref<Stream> made = Stream::create(context);
    Lock lock(mutex);
    sides.push_back({made, client});
    return made;
}

void trim_side_streams() {
    if (forked) return;
    Lock lock(mutex);
    sides.remove_if([](const Side& side) { return side.stream->unique(); });
}

}  // namespace interop
