// What torch's allocator can do for a wrapped tensor. The owner's memory is the tensor's storage,
// and so is its array if the tensor has ended.
#include <map>

#include "_bindings/libraries/libraries.h"

namespace interop {
namespace {

// The class's own methods, which a subclass cannot replace.
nb::handle untyped_storage, record_stream_method;

enum class Allocator { unknown, caching, ours, other };

// What adapters/torch/pool.py says, which stays true once torch has a tensor on the GPU.
struct {
    Allocator allocator = Allocator::unknown;
    nb::handle owns_storage, storage_address, dispatch_modes;
} facts;

Allocator allocator() {
    if (facts.allocator != Allocator::unknown) return facts.allocator;
    const nb::object answer = hook(NAME("torch_allocator_facts"));
    facts.owns_storage = nb::object(answer[1]).release();
    facts.storage_address = nb::object(answer[2]).release();
    facts.dispatch_modes = nb::object(answer[3]).release();
    const nb::object name = answer[0];
    facts.allocator = name.equal(nb::str("caching")) ? Allocator::caching
                      : name.equal(nb::str("ours"))  ? Allocator::ours
                                                     : Allocator::other;
    return facts.allocator;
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

class TorchPool final : public ArrayPool {
public:
    Ref<Allocation> block_under(const Owner& owner) const override {
        if (allocator() != Allocator::ours || !is_allocated(owner)) return {};
        return torch_blocks.block_at(start_of(owner));
    }

    bool records_streams(const Owner& owner) const override {
        // A dispatch mode, as when tracing, would take the call for one of the program's.
        if (!is_cached(owner) || truth(call(facts.dispatch_modes))) return false;
        const nb::object tensor = tensor_of(owner);
        return !tensor.is_none() && storage_of(tensor).ptr() == owner.memory();
    }

    void record_stream(const Owner& owner, Stream& stream) const override {
        call(record_stream_method, tensor_of(owner), torch_stream(stream));
    }

    size_t bytes_waiting(int device) const override {
        return to_size(hook(NAME("torch_bytes_waiting"), nb::int_(device)), "the bytes that wait");
    }

    const void* identity(const Owner& owner) const override { return owner.memory(); }
    bool frees_at_its_end() const override { return true; }

    Foreign watch(const Owner& owner, Watcher& watcher) const override {
        return watch_object(storage(owner), watcher);
    }

    size_t extent(const Owner& owner) const override {
        // The end of a tensor on someone else's memory may mean something to them.
        if (owner.object() != owner.memory() && is_watched(held_by(owner)) && !is_allocated(owner))
            return 0;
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

    static nb::object tensor_of(const Owner& owner) {
        return owner.object() == owner.memory() ? hook(NAME("torch_tensor_on"), storage(owner))
                                                : nb::borrow(held_by(owner));
    }

    // As opposed to imported.
    static bool is_allocated(const Owner& owner) {
        return truth(call_method(NAME("resizable"), {storage(owner).ptr()}));
    }

    // For any other storage, record_stream() does nothing, and does not say so.
    static bool is_cached(const Owner& owner) {
        return allocator() == Allocator::caching &&
               truth(call(facts.owns_storage,
                          attribute(storage(owner), facts.storage_address.ptr())));
    }
} const pool;

}  // namespace

void meet_torch_pool(nb::handle package, nb::handle record_stream) {
    untyped_storage = nb::object(package.attr("Tensor").attr("untyped_storage")).release();
    record_stream_method = record_stream.inc_ref();
}

const ArrayPool& torch_pool() { return pool; }

nb::object storage_of(nb::handle tensor) { return call(untyped_storage, tensor); }

}  // namespace interop
