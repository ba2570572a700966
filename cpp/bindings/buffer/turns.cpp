// XLA counts an array's DLPack tensors in a list that has no lock, and makes them without the GIL.
// We delete ours on other threads too, so making one and deleting one take turns, array by array.
#include <unordered_map>

#include "bindings/buffer/buffer.h"

namespace interop {
namespace {

SpinLock mutex;
auto& turns = *new std::unordered_map<const void*, std::thread::id>;

class Turn {
public:
    explicit Turn(const void* array) : array_(array) {
        if (forked) return;
        const auto is_mine = [&] {
            Spin lock(mutex);
            const auto [turn, is_new] = turns.try_emplace(array, std::this_thread::get_id());
            is_outermost_ = is_new;
            return turn->second == std::this_thread::get_id();
        };
        while (!wait_until(is_mine, std::chrono::seconds(1))) {
        }
    }
    ~Turn() {
        if (!is_outermost_) return;
        Spin lock(mutex);
        turns.erase(array_);
    }
    Turn(const Turn&) = delete;

private:
    const void* const array_;
    bool is_outermost_ = false;
};

struct Tensor {
    Foreign tensor;
    const void* array;
    // XLA's deleter lets another thread destroy the buffer before it has ended its own hold, and
    // then aborts. This keeps the buffer until the deleter has returned.
    Foreign shard;
};

void delete_in_turn(void* held) {
    const std::unique_ptr<Tensor> ended(static_cast<Tensor*>(held));
    const Turn turn(ended->array);
    ended->tensor.drop_now();
    ended->shard.drop_if_shared();
}

nb::object capsule_of(nb::handle array, nb::handle stream) {
    static PyObject* const keywords = PyTuple_Pack(1, NAME("stream"));
    const Turn turn(array.ptr());
    return call_method(NAME("__dlpack__"), {array.ptr(), stream.ptr()}, keywords);
}

}  // namespace

void bind_turns(nb::module_& module) {
    module.def(
        "import_in_turn",
        [](nb::handle array, int device, nb::handle stream) {
            const Ref<Stream> ours = stream_for_device(stream, device);
            View view = import_capsule(capsule_of(array, from_pointer(ours->handle)),
                                       stream_object(ours.get()), nb::none());
            view.readonly = true;
            view.block->rejoins = false;
            Owner& owner = view.block->owner;
            Foreign shard =
                own(call_method(NAME("addressable_data"), {array.ptr(), nb::int_(0).ptr()}));
            owner.keep_alive(
                {new Tensor{owner.take_tensor(), array.ptr(), std::move(shard)}, delete_in_turn});
            owner.set_witness(own(array));
            return make_buffer(std::move(view));
        },
        "array"_a, "device"_a, "stream"_a.none(),
        "Wraps an array that never changes, on that GPU, through its capsule.");
    module.def(
        "order_after",
        [](nb::handle array, nb::handle stream) {
            const Turn turn(array.ptr());
            capsule_of(array, stream);
        },
        "Makes the stream with that handle wait for such an array's values.");
}

}  // namespace interop
