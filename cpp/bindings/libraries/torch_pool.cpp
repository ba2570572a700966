// What torch's allocator can do for a wrapped tensor. The owner's memory is the tensor's storage,
// and so is its array if the tensor has ended.
#include "bindings/libraries/libraries.h"

namespace interop {
namespace {

// The class's own method, which a subclass cannot replace.
nb::handle untyped_storage;

enum class Allocator { unknown, caching, ours, other };

// What adapters/torch/pool.py says, which stays true once torch has a tensor on the GPU.
struct {
    Allocator allocator = Allocator::unknown;
    nb::handle owns_storage;
    // That of a storage which it has said that it owns.
    void* own_deleter = nullptr;
} facts;

Allocator allocator() {
    if (facts.allocator != Allocator::unknown) return facts.allocator;
    const nb::object answer = hook(NAME("torch_allocator_facts"));
    facts.owns_storage = nb::object(answer[1]).release();
    const nb::object name = answer[0];
    facts.allocator = name.equal(nb::str("caching")) ? Allocator::caching
                      : name.equal(nb::str("ours"))  ? Allocator::ours
                                                     : Allocator::other;
    return facts.allocator;
}

class TorchPool final : public ArrayPool {
public:
    Ref<Allocation> block_under(const Owner& owner) const override {
        if (allocator() != Allocator::ours || !is_allocated(owner)) return {};
        return torch_blocks.block_at(start_of(owner));
    }

    bool records_streams(const Owner& owner) const override {
        return is_cached(owner) && reaches_torch_allocator();
    }

    void record_stream(const Owner& owner, Stream& stream) const override {
        interop::record_stream(impl_of(storage(owner)).memory, stream);
    }

    size_t bytes_waiting(int device) const override {
        return to_size(hook(NAME("torch_bytes_waiting"), nb::int_(device)), "the bytes that wait");
    }

    bool is_in_use(const Owner& owner) const override {
        const bool has_tensor = owner.object() != owner.memory();
        if (has_tensor && Py_REFCNT(held_by(owner).ptr()) > 1) return true;
        // Its Python object has a use, and so has our tensor, or the one that is just ending.
        return impl_of(storage(owner)).uses() > 2;
    }

    Foreign watch(const Owner& owner, Watcher& watcher) const override {
        return watch_object(storage(owner), watcher);
    }

    size_t extent(const Owner& owner) const override {
        // The end of a tensor on someone else's memory may mean something to them.
        if (owner.object() != owner.memory() && is_watched(held_by(owner)) && !is_allocated(owner))
            return 0;
        return impl_of(storage(owner)).bytes;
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
    static void* start_of(const Owner& owner) { return impl_of(storage(owner)).memory.data; }

    // As opposed to imported.
    static bool is_allocated(const Owner& owner) { return is_resizable(impl_of(storage(owner))); }

    // For any other storage, record_stream() does nothing, and does not say so.
    static bool is_cached(const Owner& owner) {
        StorageImpl& impl = impl_of(storage(owner));
        if (allocator() != Allocator::caching || impl.memory.is_imported()) return false;
        if (impl.memory.deleter() == facts.own_deleter) return true;
        if (!truth(call(facts.owns_storage, from_pointer(&impl)))) return false;
        facts.own_deleter = impl.memory.deleter();
        return true;
    }
} const pool;

}  // namespace

void register_torch_pool(nb::handle package) {
    untyped_storage = nb::object(package.attr("Tensor").attr("untyped_storage")).release();
}

const ArrayPool& torch_pool() { return pool; }

nb::object storage_of(nb::handle tensor) { return call(untyped_storage, tensor); }

}  // namespace interop
