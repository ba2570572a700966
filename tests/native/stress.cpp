// The core on eight threads with no interpreter, and so no GIL to hide a data race.
#include <cstdio>
#include <cstring>
#include <deque>
#include <random>
#include <thread>

#include "core/resources/adaptor.h"
#include "core/cuda/fence.h"
#include "core/resources/pool.h"
#include "core/block/names.h"
#include "core/copy/transfer.h"
#include "core/release/queue.h"
#include "core/block/view.h"
#include "core/resources/virtual_resource.h"

using namespace interop;

extern "C" const char* sim_take_violations();

// So that transfers have all their threads on any machine.
extern "C" int sched_getaffinity(pid_t, size_t, cpu_set_t* set) noexcept {
    CPU_ZERO(set);
    for (int core = 0; core < 64; ++core) CPU_SET(core, set);
    return 0;
}

namespace {

const DType byte{"uint8", 1, 1, {kDLUInt, 8, 1}, false};
std::atomic<int> failures{0}, owners{0};

void expect(bool holds, const char* what) {
    if (!holds && !failures++) std::fprintf(stderr, "failed: %s\n", what);
}

struct Strict final : Embedder {
    void warn(const std::string& message) noexcept override { expect(false, message.c_str()); }
} strict;

struct Parcel {
    View view;
    char value;
};
std::mutex mailbox_mutex;
std::deque<Parcel> mailbox;

Layout bytes(int64_t size) { return Layout::contiguous(byte, Dims(&size, 1)); }

// The same memory as a foreign array, whose owner holds the original.
View wrapped(const View& view, Stream& stream) {
    view.begin_use(stream, false);
    View outer = View::over(view.data, Layout(view.layout), view.block->place, &stream, true);
    ++owners;
    outer.block->owner = Owner::opaque(
        {new View(view), [](void* held) { delete static_cast<View*>(held), --owners; }});
    return outer;
}

void check(Parcel parcel, Stream& stream) {
    char seen = 0;
    const View first = parcel.view.reinterpret(byte, bytes(1).shape, {}, 0);
    copy(View::over(&seen, bytes(1), {}, nullptr, false), first, &stream, nullptr);
    expect(seen == parcel.value, "a block keeps its bytes");
}

VirtualResource* growable;

// Growth, and names by which other threads find a block while it is being released.
void grow_and_name(const View& view, unsigned choice) {
    if (growable->made(*view.block)) growable->grow(*view.block, choice % (8 << 20));
    static std::atomic<int> latest{0};
    name_block(*view.block, std::to_string(++latest));
    find_named(std::to_string(latest - 1));
}

void work(int seed, const std::vector<Ref<Resource>>& resources,
          const std::vector<Ref<Stream>>& shared) {
    std::mt19937 random(seed);
    Context& context = Context::on(0);
    const auto any_stream = [&]() -> Ref<Stream> {
        const size_t choice = random() % (shared.size() + 2);
        if (choice < shared.size()) return shared[choice];
        return choice == shared.size() ? Stream::create(context)
                                       : Stream::borrow(CU_STREAM_PER_THREAD, context);
    };
    for (int round = 0; round < 1500; ++round) {
        Resource& resource = *resources[random() % resources.size()];
        const size_t size = 1 + random() % 2000;
        const Ref<Stream> stream = any_stream();
        Parcel made{View::of(allocate(resource, size, stream.get()), bytes(size)), char(random())};
        fill(made.view, &made.value, stream.get());
        made.view.readonly = true;
        Parcel taken;
        {
            // Two threads get each block, and either may be the last to drop it.
            Lock lock(mailbox_mutex);
            mailbox.push_back(made);
            taken = mailbox.front();
            if (mailbox.size() > 6) mailbox.pop_front();
        }
        switch (random() % 8) {
            case 0:
                taken.view.lend(*any_stream());
                break;
            case 1:
                taken.view.block->set_stream(*any_stream());
                break;
            case 2:
                taken.view = wrapped(taken.view, *any_stream());
                break;
            case 3:
                if (Allocation* block = made.view.block.detach(); block->give_up())
                    release_queue.release_later(*block);
                break;
            case 4:
                release_queue.drain();
                break;
            case 5:
                resource.trim();
                break;
            case 6:
                release_queue.policy.max_held_bytes = random() % 8000;
                break;
            case 7:
                grow_and_name(taken.view, random());
                for (int i = 0; i < 20; ++i) wrapped(taken.view, *stream);
                break;
        }
        check(std::move(taken), *any_stream());
    }
}

// There are more of these at once than the staging memory has room for.
void go_up_and_down(int seed, Resource& pool) {
    std::mt19937 random(seed);
    const Ref<Stream> stream = Stream::create(Context::on(0));
    for (const size_t least : {8 << 20, 40 << 20}) {
        const size_t size = least + random() % 100000;
        std::string sent(size, char(seed)), back(size, 0);
        for (size_t at = 0; at < size; at += 1 + random() % 5000) sent[at] = char(random());
        const View there = View::of(allocate(pool, size, stream.get()), bytes(size));
        copy(there, View::over(sent.data(), bytes(size), {}, nullptr, true), stream.get(), nullptr);
        copy(View::over(back.data(), bytes(size), {}, nullptr, false), there, stream.get(),
             nullptr);
        expect(sent == back, "a large array comes back the same");
    }
}

// The lengths below a node, one bit for each remainder.
struct Lengths final : IntervalTree::Summary {
    static uint64_t bit(const Interval& one) { return uint64_t(1) << (one.end - one.start) % 64; }
    void add(const Interval& one) { bits |= bit(one); }
    void add(const Lengths& other) { bits |= other.bits; }
    uint64_t bits = 0;
};

// Against a plain set, while it grows and then shrinks to nothing.
void check_interval_tree() {
    std::mt19937 random(1);
    std::map<Interval, std::unique_ptr<Interval>> model;
    static IntervalTree tree;
    for (int step = 0; step < 20000 || !model.empty(); ++step) {
        const uintptr_t start = random() % 5000;
        const Interval range{start, start + 1 + (random() % 50 ? random() % 8 : random() % 3000)};
        const auto near = model.lower_bound(range);
        const bool known = near != model.end() && near->first == range;
        expect(tree.find(range) == (known ? near->second.get() : nullptr), "a range is found");
        if (step % 16 == 0) {
            std::vector<Interval> found, wanted;
            tree.for_each_overlap(range, [&](const Interval& one) { found.push_back(one); });
            for (const auto& [one, object] : model) {
                if (one.overlaps(range)) wanted.push_back(one);
            }
            expect(found == wanted, "the overlapping ranges are found, in order");
            uint64_t seen = 0, all = 0;
            tree.search<Lengths>(
                range, [&](const Lengths& below) { return below.bits & ~seen; },
                [&](const Interval& one) { seen |= Lengths::bit(one); });
            for (const Interval& one : wanted) all |= Lengths::bit(one);
            expect(seen == all, "a search passes over nothing new");
        }
        if (step < 20000 && random() % 3) {
            if (!known) tree.insert(*(model[range] = std::make_unique<Interval>(range)));
        } else if (!model.empty()) {
            const auto victim = near == model.end() ? model.begin() : near;
            tree.erase(victim->first);
            model.erase(victim);
        }
    }
}

}  // namespace

int main() {
    embedder = &strict;
    check_interval_tree();
    Context& context = Context::on(0);
    CUmemPoolProps properties{};
    CUmemoryPool handle;
    expect(!cuMemPoolCreate(&handle, &properties), "the pool is made");
    const auto pool = Ref<Resource>(&Pool::establish(handle, 0));
    const auto tracker = Ref<Adaptor>::adopt(new Adaptor(*pool, 1 << 30, true));
    const auto virtual_memory = Ref<VirtualResource>::adopt(growable = new VirtualResource(0, 1));
    const auto limited = Ref<Adaptor>::adopt(new Adaptor(*growable, size_t(3) << 30, false));
    const std::vector<Ref<Resource>> resources{limited.get(), pool, tracker.get(),
                                               &pinned_resource()};
    const std::vector<Ref<Stream>> streams{Stream::create(context), Stream::create(context),
                                           context.legacy};

    std::vector<std::thread> threads;
    for (int seed = 0; seed < 8; ++seed)
        threads.emplace_back([&, seed] {
            if (seed % 2) go_up_and_down(seed, *pool);
            work(seed, resources, streams);
        });
    for (std::thread& thread : threads) thread.join();
    mailbox.clear();
    release_queue.drain();
    for (const Ref<Resource>& resource : resources) resource->trim();
    cuMemPoolDestroy(handle);

    const char* violations = sim_take_violations();
    expect(!*violations, violations);
    expect(!unreturned() && !tracker->live_bytes() && !limited->live_bytes() && !owners,
           "everything is given back");
    if (!failures) std::puts("ok");
    return failures != 0;
}
