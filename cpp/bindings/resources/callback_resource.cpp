// Another library's stream-ordered pool, reached through two plain Python calls. A resource written
// in Python could do the same, at several times the cost.
//
// Such a pool keeps the blocks of each stream handle apart, and may wait on a handle long after its
// last block came back. So each handle that it is given, a *name*, stays alive until a trim. When
// the program has finished with a stream, its name and the cached blocks go to the next new one.
//
// Each call takes about as long as a library's own allocation does, so the last few small blocks
// linger here for a moment.
#include <unordered_map>

#include "bindings/resources/resource.h"
#include "bindings/runtime/interrupts.h"
#include "core/cuda/exclusion.h"
#include "core/release/releases.h"

namespace interop {
namespace {

// Such pools keep blocks up to this size apart from large ones, so one cannot pin much memory.
constexpr size_t largest_lingering = size_t(1) << 20, most_lingering_bytes = size_t(4) << 20;
constexpr size_t most_lingering_blocks = 16;

// Such memory is unmapped only by cuMemFree, which waits for every stream.
bool is_from_plain_malloc(void* pointer) {
    unsigned capable = 0;
    CU(cuPointerGetAttribute, &capable, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
       device_address(pointer));
    return capable;
}

class CallbackResource final : public Resource {
public:
    CallbackResource(int device, nb::handle take, nb::handle give_back, nb::handle trim,
                     nb::handle exhausted)
        : Resource(Code::harmless),
          device_(device),
          take_(own(take)),
          give_back_(own(give_back)),
          trim_(own(trim)),
          exhausted_(own(exhausted)) {}

private:
    struct Lease {
        Ref<Stream> user, name;
    };
    struct Home {
        Ref<Stream> name;
        // The pool really works on the name, which must then follow the user, and the user it.
        bool needs_waits;
        // It has been released a second time, and nothing uses it any more.
        bool is_idle = false;
    };

    struct Lingering {
        void* pointer;
        size_t size;
        const Stream* stream;  // its name, which its home keeps alive
    };

    Ref<Allocation> allocate(size_t size, Stream* stream) override {
        require_same_gpu(*stream, device_);
        void* pointer = take_lingering(size, *stream);
        if (!pointer && size) pointer = take(size, *stream);
        return hand_out(pointer, size, {Kind::device, device_}, stream, true);
    }

    Ref<Allocation> try_allocate(size_t size, Stream& stream) override {
        if (!embedder->entered() || Exclusion::any(Exclusion::capture)) return {};
        try {
            return allocate(size, &stream);
        } catch (const OutOfMemory&) {
            return {};
        }
    }

    void* take(size_t size, Stream& stream) {
        const Ref<Stream> name = name_for(stream);
        const CUstream handle = name->handle == CU_STREAM_LEGACY ? nullptr : name->handle;
        void* pointer;
        try {
            pointer = to_pointer(call(held_by(take_), nb::int_(size), from_pointer(handle)), "ptr");
        } catch (const nb::python_error& error) {
            if (error.matches(held_by(exhausted_))) throw OutOfMemory(str_of(error.value()));
            rethrow_exhaustion(error);
        }
        Home& home = homes_[pointer];
        home = {name, false};
        if (name.get() == &stream) return pointer;
        try {
            home.needs_waits = !stream.tied() || !is_from_plain_malloc(pointer);
            if (home.needs_waits) stream.wait(*name);
        } catch (...) {
            free(pointer);
            throw;
        }
        return pointer;
    }

    Ref<Stream> name_for(Stream& stream) {
        if (auto lease = leases_.find(&stream); lease != leases_.end()) return lease->second.name;
        if (stream.lasting()) return &stream;
        // Its blocks come back idle, after a fence.
        if (!stream.tied()) return &stream.context.quiet();
        Ref<Stream> name = take_abandoned_name(stream.context);
        if (!name) name = is_name(stream) ? Stream::create(stream.context) : Ref<Stream>(&stream);
        return leases_.try_emplace(&stream, Lease{&stream, name}).first->second.name;
    }

    bool is_name(const Stream& stream) const {
        return std::any_of(leases_.begin(), leases_.end(),
                           [&](const auto& lease) { return lease.second.name.get() == &stream; });
    }

    Ref<Stream> take_abandoned_name(const Context& context) {
        const NoNewCapture pass;
        for (auto lease = leases_.begin(); pass && lease != leases_.end(); ++lease) {
            const auto& [user, name] = lease->second;
            if (&user->context != &context || !user->abandoned(user.get() == name.get() ? 2 : 1))
                continue;
            if (!user->capture() && user->is_idle())
                return std::move(leases_.extract(lease).mapped().name);
        }
        return {};
    }

    bool goes_by(const Stream& stream, const Stream& name) const {
        const auto lease = leases_.find(&stream);
        return lease != leases_.end() ? lease->second.name.get() == &name
                                      : stream.lasting() && &stream == &name;
    }

    bool try_deallocate(void* pointer, size_t size, Stream& stream) override {
        if (!size || size > largest_lingering || !stream.lasting() || !may_run_tasks() ||
            Exclusion::any(Exclusion::capture))
            return false;
        const Home& home = homes_.at(pointer);
        if (home.name.get() != &stream || home.needs_waits || !goes_by(stream, stream))
            return false;
        lingering_.push_back({pointer, size, &stream});
        lingering_bytes_ += size;
        used_.store(true, std::memory_order_relaxed);
        if (!std::exchange(is_watched_, true)) releases::let_linger(*this);
        if (lingering_bytes_ > most_lingering_bytes || lingering_.size() > most_lingering_blocks)
            embedder->run(
                [](void* self) {
                    static_cast<CallbackResource*>(self)->free_lingering(most_lingering_blocks);
                },
                this);
        return true;
    }

    void* take_lingering(size_t size, const Stream& stream) {
        const auto found = std::find_if(
            lingering_.rbegin(), lingering_.rend(),
            [&](const Lingering& block) { return block.size == size && block.stream == &stream; });
        if (found == lingering_.rend()) return nullptr;
        void* pointer = found->pointer;
        lingering_bytes_ -= size;
        lingering_.erase(std::next(found).base());
        return pointer;
    }

    // Frees the oldest, until they are within the bounds and at most `kept`.
    void free_lingering(size_t kept) noexcept {
        while (lingering_.size() > kept || lingering_bytes_ > most_lingering_bytes) {
            const Lingering oldest = lingering_.front();
            lingering_.erase(lingering_.begin());
            lingering_bytes_ -= oldest.size;
            try {
                free(oldest.pointer);
            } catch (const std::exception& error) {
                report_failure(error.what());
            }
        }
    }

    bool was_used() override { return used_.exchange(false); }

    void return_lingering() noexcept override {
        is_watched_ = false;
        const NoNewCapture pass;
        if (pass && !Exclusion::any(Exclusion::capture)) {
            embedder->run(
                [](void* self) { static_cast<CallbackResource*>(self)->free_lingering(0); }, this);
        } else {
            is_watched_ = true;
            releases::let_linger(*this);
        }
    }

    void deallocate(void* pointer, size_t size, Stream* stream) override {
        if (!size) return;
        Home& home = homes_.at(pointer);
        if (home.is_idle) return free(pointer);
        if (goes_by(*stream, *home.name)) {
            if (home.needs_waits) home.name->wait(*stream);
            return free(pointer);
        }
        // The pool returns a block to the name that it came from, so this stream must finish first.
        home.is_idle = true;
        Allocation::make(pointer, size, {Kind::device, device_}, stream, Requester::interop,
                         Owner::resource(*this, false));
    }

    void free(void* pointer) {
        const auto home = homes_.extract(pointer);
        try {
            call(held_by(give_back_), from_pointer(pointer));
        } catch (const nb::python_error& error) {
            if (interrupts::keep(error)) return;
            fail<std::runtime_error>("the pool's free raised ", repr_of(error.value()));
        }
    }

    void trim() override {
        free_lingering(0);
        call(held_by(trim_));
        std::unordered_set<const Stream*> in_use;
        for (const auto& [pointer, home] : homes_) in_use.insert(home.name.get());
        for (auto lease = leases_.begin(); lease != leases_.end();)
            lease =
                in_use.count(lease->second.name.get()) ? std::next(lease) : leases_.erase(lease);
    }

    bool is_shared_pool() const override { return true; }

    const int device_;
    const Foreign take_, give_back_, trim_, exhausted_;
    std::atomic<bool> used_{false};
    // The GIL guards the rest.
    std::vector<Lingering> lingering_;  // the oldest first
    size_t lingering_bytes_ = 0;
    bool is_watched_ = false;
    std::unordered_map<void*, Home> homes_;
    std::unordered_map<const Stream*, Lease> leases_;
};

}  // namespace

Ref<Resource> callback_resource(int device, nb::handle take, nb::handle give_back, nb::handle trim,
                                nb::handle exhausted) {
    return Ref<Resource>::adopt(new CallbackResource(device, take, give_back, trim, exhausted));
}

}  // namespace interop
