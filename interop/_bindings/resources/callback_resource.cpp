// Another library's stream-ordered pool, reached through two plain Python calls. A resource written
// in Python could do the same, at several times the cost.
#include <unordered_map>

#include "_bindings/resources/resource.h"

namespace interop {
namespace {

class CallbackResource final : public Resource {
public:
    CallbackResource(int device, nb::handle take, nb::handle give_back, nb::handle trim)
        : Resource(Code::harmless),
          device_(device),
          take_(own(take)),
          give_back_(own(give_back)),
          trim_(own(trim)) {}

private:
    Ref<Allocation> allocate(size_t size, Stream* stream) override {
        require_same_gpu(*stream, device_);
        void* pointer = nullptr;
        if (size) {
            if (stream->tied()) named_.try_emplace(stream, stream);
            const CUstream handle = stream->handle == CU_STREAM_LEGACY ? nullptr : stream->handle;
            try {
                pointer =
                    to_pointer(call(held_by(take_), nb::int_(size), from_pointer(handle)), "ptr");
            } catch (const nb::python_error& error) {
                rethrow_exhaustion(error);
            }
            homes_[pointer] = stream;
        }
        return hand_out(pointer, size, {Kind::device, device_}, stream, true);
    }

    void deallocate(void* pointer, size_t size, Stream* stream) override {
        if (!size) return;
        if (homes_.at(pointer).get() == stream || late_.erase(pointer)) return free(pointer);
        // The pool returns a block to the stream that it came from, so this one must finish first.
        late_.insert(pointer);
        Allocation::make(pointer, size, {Kind::device, device_}, stream, Library::interop,
                         Owner::resource(*this, false));
    }

    void free(void* pointer) {
        const auto home = homes_.extract(pointer);
        try {
            call(held_by(give_back_), from_pointer(pointer));
        } catch (const nb::python_error& error) {
            fail<std::runtime_error>("the pool's free raised ", nb::repr(error.value()).c_str());
        }
    }

    void trim() override {
        call(held_by(trim_));
        decltype(named_) still_named;
        for (const auto& [pointer, home] : homes_) {
            if (home->tied()) still_named.try_emplace(home.get(), home);
        }
        named_.swap(still_named);
    }

    const int device_;
    const Foreign take_, give_back_, trim_;
    // The GIL guards both. The pool keeps the handles of its cached blocks, and may wait on them.
    std::unordered_map<void*, Ref<Stream>> homes_;
    std::unordered_map<const Stream*, Ref<Stream>> named_;
    std::unordered_set<void*> late_;
};

}  // namespace

Ref<Resource> callback_resource(int device, nb::handle take, nb::handle give_back,
                                nb::handle trim) {
    return Ref<Resource>::adopt(new CallbackResource(device, take, give_back, trim));
}

}  // namespace interop
