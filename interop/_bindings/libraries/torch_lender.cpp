// What torch's allocator can do for a wrapped tensor. The owner's memory is the tensor's storage.
#include <map>

#include "_bindings/libraries/libraries.h"

namespace interop {
namespace {

// The class's own methods, which a subclass cannot replace.
nb::handle untyped_storage, record_stream;

enum class Allocator { unknown, caching, ours, other };

// What interop/adapters/torch.py says, which stays true once torch has a tensor on the GPU.
struct {
    Allocator allocator = Allocator::unknown;
    nb::handle owns_storage, dispatch_modes;
} facts;

Allocator allocator() {
    if (facts.allocator != Allocator::unknown) return facts.allocator;
    const nb::object answer = hook(NAME("torch_allocator_facts"));
    facts.owns_storage = nb::object(answer[1]).release();
    facts.dispatch_modes = nb::object(answer[2]).release();
    const nb::object name = answer[0];
    return facts.allocator = name.equal(nb::str("caching")) ? Allocator::caching
                             : name.equal(nb::str("ours"))  ? Allocator::ours
                                                            : Allocator::other;
}

// For a lasting stream, so that its handle can be remembered.
nb::handle torch_stream(const Stream& stream) {
    static auto& known = *new std::map<std::pair<CUstream, int>, nb::object>;
    const std::pair key(stream.handle, stream.context.device);
    if (const auto found = known.find(key); found != known.end()) return found->second;
    return known
        .try_emplace(key, hook(NAME("torch_stream"), from_pointer(key.first), nb::int_(key.second)))
        .first->second;
}

class TorchLender final : public Lender {
public:
    bool hand_back(const Owner& owner, Stream& stream) const override {
        if (allocator() == Allocator::ours) {
            const Ref<Allocation> ours =
                is_allocated(owner) ? torch_blocks.block_at(start_of(owner)) : nullptr;
            if (ours) ours->take_over_user(stream);
            return bool(ours);
        }
        // torch records on the bare handle when the storage ends, which may be much later.
        if (!stream.lasting() || !is_cached(owner)) return false;
        // A dispatch mode, as when tracing, would take the call for one of the program's.
        if (truth(call(facts.dispatch_modes)) || storage_of(held_by(owner)).ptr() != owner.memory())
            return false;
        call(record_stream, held_by(owner), torch_stream(stream));
        return true;
    }

    const void* identity(const Owner& owner) const override { return owner.memory(); }

    Foreign watch(const Owner& owner, Allocation& block, bool handed_back) const override {
        return handed_back ? watch_object(storage(owner), block, true) : Foreign();
    }

    size_t extent(const Owner& owner) const override {
        // The end of a tensor on someone else's memory may mean something to them.
        if (!is_allocated(owner) && is_watched(held_by(owner))) return 0;
        return to_size(call_method(NAME("nbytes"), {storage(owner).ptr()}), "nbytes");
    }

    bool graph_keeps(const Owner& owner, Stream& stream, const Capture& capture) const override {
        if (allocator() == Allocator::ours)
            return is_allocated(owner) &&
                   torch_blocks.is_temporary(start_of(owner), stream, capture);
        return is_cached(owner) && truth(hook(NAME("torch_graph_keeps"), storage(owner),
                                              from_pointer(stream.handle), nb::int_(capture.id)));
    }

    void note_write(const Owner& owner) const override { hook(NAME("note_write"), held_by(owner)); }

private:
    static nb::handle storage(const Owner& owner) { return static_cast<PyObject*>(owner.memory()); }
    static void* start_of(const Owner& owner) {
        return to_pointer(call_method(NAME("data_ptr"), {storage(owner).ptr()}), "data_ptr");
    }

    // As opposed to imported.
    static bool is_allocated(const Owner& owner) {
        return truth(call_method(NAME("resizable"), {storage(owner).ptr()}));
    }

    // For any other storage, record_stream() does nothing, and does not say so.
    static bool is_cached(const Owner& owner) {
        return allocator() == Allocator::caching &&
               truth(call(facts.owns_storage, attribute(storage(owner), NAME("_cdata"))));
    }
} const lender;

}  // namespace

void meet_torch_lender(nb::handle package) {
    untyped_storage = nb::object(package.attr("Tensor").attr("untyped_storage")).release();
    record_stream =
        nb::object(package.attr("_C").attr("TensorBase").attr("record_stream")).release();
}

const Lender& torch_lender() { return lender; }

nb::object storage_of(nb::handle tensor) { return call(untyped_storage, tensor); }

}  // namespace interop
