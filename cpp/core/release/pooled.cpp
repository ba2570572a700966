#include "core/release/pooled.h"

#include "core/release/queue.h"

namespace interop {
namespace {

struct Watched final : Watcher {
    void object_ended() noexcept override;

    Pooled array = {};
    Foreign watch;
};

auto& watched = *new std::unordered_map<const void*, Watched>;  // the interpreter's lock

void Watched::object_ended() noexcept {
    watch.drop_now();
    const auto self = watched.extract(array.identity);
    release_queue.policy.note_pooled(array);
}

}  // namespace

void watch_pooled(const Owner& owner, Pooled array) {
    Watched& entry = watched[array.identity];
    for (const Ref<Stream>& earlier : entry.array.streams) {
        const auto is_same = [&](const Ref<Stream>& one) { return one.get() == earlier.get(); };
        if (std::none_of(array.streams.begin(), array.streams.end(), is_same))
            array.streams.push_back(earlier);
    }
    entry.array = std::move(array);
    if (!entry.watch) entry.watch = owner.pool()->watch(owner, entry);
}

}  // namespace interop
