// Export through DLPack. A tensor counts on the allocation, never on a Python object, so its
// deleter needs no interpreter.
#include <cstdlib>
#include <type_traits>

#include "core/release/releases.h"
#include "bindings/buffer/buffer.h"
#include "bindings/libraries/consumer.h"
#include "bindings/protocols/live_tensors.h"

namespace interop {
namespace {

template <class Managed>
constexpr bool is_versioned = std::is_same_v<Managed, DLManagedTensorVersioned>;
template <class Managed>
constexpr const char* capsule_name = is_versioned<Managed> ? "dltensor_versioned" : "dltensor";

template <class Managed, bool is_in_table>
void delete_tensor(Managed* self) {
    auto* block = static_cast<Allocation*>(self->manager_ctx);
    if constexpr (is_in_table) live_tensors::remove(self->dl_tensor.data, *block);
    std::free(self);
    if (block->give_up()) releases::release_in_deleter(*block);
}

template <class Managed>
Managed* make_tensor(const View& view, DLDevice device, bool copied) {
    require_expressible(view, is_versioned<Managed>);
    view.block->expose();
    view.block->end_privacy();
    if (device.device_type != kDLCPU) allow_for_new_streams(*view.block);
    const Layout& layout = view.layout;
    const size_t ndim = layout.shape.size();
    auto* managed =
        static_cast<Managed*>(std::malloc(sizeof(Managed) + 2 * ndim * sizeof(int64_t)));
    if (!managed) throw std::bad_alloc();
    int64_t *shape = reinterpret_cast<int64_t*>(managed + 1), *strides = shape + ndim;
    const int shift = __builtin_ctzll(layout.dtype->itemsize);
    for (size_t axis = 0; axis < ndim; ++axis) {
        shape[axis] = layout.shape[axis];
        strides[axis] = layout.strides[axis] >> shift;
        // Some consumers abort even on a negative stride that is never taken.
        if (strides[axis] < 0 && (shape[axis] == 1 || !layout.count)) strides[axis] = 1;
    }
    // The offset is folded into the pointer, since some consumers ignore byte_offset.
    managed->dl_tensor = {layout.count ? view.data : nullptr,
                          device,
                          int32_t(ndim),
                          layout.dtype->dlpack,
                          shape,
                          strides,
                          0};
    managed->manager_ctx = Ref<Allocation>(view.block).detach();
    managed->deleter = delete_tensor<Managed, false>;
    if (device.device_type != kDLCPU) {
        live_tensors::add(managed->dl_tensor.data, *view.block);
        managed->deleter = delete_tensor<Managed, true>;
    }
    if constexpr (is_versioned<Managed>) {
        managed->version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
        managed->flags = (view.readonly ? DLPACK_FLAG_BITMASK_READ_ONLY : 0) |
                         (copied ? DLPACK_FLAG_BITMASK_IS_COPIED : 0) |
                         (layout.dtype->padded ? DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED : 0);
    }
    return managed;
}

template <class Managed>
nb::object encapsulate(Managed* managed) {
    PyObject* capsule = PyCapsule_New(managed, capsule_name<Managed>, [](PyObject* self) {
        if (!PyCapsule_IsValid(self, capsule_name<Managed>)) return;  // a consumer has renamed it
        auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(self, capsule_name<Managed>));
        unused->deleter(unused);
    });
    if (!capsule) managed->deleter(managed);
    return checked(capsule);
}

std::pair<int64_t, int64_t> to_pair(nb::handle value, const char* what) {
    if (!PyTuple_Check(value.ptr()) || PyTuple_GET_SIZE(value.ptr()) != 2) {
        fail(what, " must be a tuple of two integers, not ", repr_of(value));
    }
    return {to_integer(PyTuple_GET_ITEM(value.ptr(), 0), what),
            to_integer(PyTuple_GET_ITEM(value.ptr(), 1), what)};
}

nb::handle minus_one() {
    static PyObject* const cached = PyLong_FromLong(-1);
    return cached;
}

DLDevice to_target(nb::handle dl_device) {
    const auto [type, id] = to_pair(dl_device, "dl_device");
    const bool known =
        type == kDLCPU || type == kDLCUDA || type == kDLCUDAHost || type == kDLCUDAManaged;
    if (!known || id < 0 || id > INT32_MAX || (type == kDLCPU && id)) {
        fail<BufferError>("cannot export to DLPack device (", type, ", ", id, ")");
    }
    return {DLDeviceType(type), int32_t(id)};
}

bool reachable(const View& view, DLDevice target) {
    switch (target.device_type) {
        case kDLCPU:
            return view.kind() != Kind::device;
        case kDLCUDAHost:
            return view.kind() == Kind::pinned;
        case kDLCUDAManaged:
            return view.kind() == Kind::managed;
        default:
            return view.kind() != Kind::host && view.block->place.device == target.device_id;
    }
}

View copy_for(DLDevice target, const View& view, nb::handle stream) {
    const int device = target.device_type == kDLCUDA ? target.device_id : view.block->place.device;
    const nb::object resource = hook(NAME("resource_for_kind"), nb::int_(int(target.device_type)),
                                     device < 0 ? nb::none() : nb::object(nb::int_(device)));
    return duplicate(view, resource, stream);
}

// Orders the consumer named by DLPack's `stream`.
void lend(const View& view, DLDevice target, nb::handle stream, bool unordered) {
    if (view.kind() == Kind::host) return;
    Allocation& block = *view.block;
    if (target.device_type != kDLCPU) view.require_aligned();
    if (unordered) return view.add_user(*block.context->anyone, view.lent_access());
    releases::poll();
    if (!stream.is_none()) return view.lend(*stream_in(block, stream));
    // NumPy names no stream for pinned and managed memory, and reads it on the host.
    if (target.device_type != kDLCUDA) view.lend_to_host();
    if (target.device_type != kDLCPU) view.lend(*stream_in(block, nb::int_(1)));
}

}  // namespace

void require_expressible(const View& view, bool versioned) {
    const Layout& layout = view.layout;
    const DType& dtype = *layout.dtype;
    if (!dtype.dlpack.lanes) fail<BufferError>("DLPack cannot express dtype ", dtype.name);
    if (!versioned && dtype.padded) {
        fail<BufferError>("only DLPack 1.1 and later can express ", dtype.name,
                          "; pass max_version");
    }
    // Every DLPack itemsize is a power of two.
    for (size_t axis = 0; layout.count && axis < layout.shape.size(); ++axis) {
        if (layout.shape[axis] > 1 && layout.strides[axis] & (dtype.itemsize - 1)) {
            fail<BufferError>("DLPack cannot express strides ", describe(layout.strides),
                              ", which are not whole elements of ", dtype.name,
                              ". Use contiguous()");
        }
    }
}

DLDevice dlpack_device(const View& view) {
    const int device = view.block->place.device;
    switch (view.kind()) {
        case Kind::host:
            return {kDLCPU, 0};
        case Kind::device:
            return {kDLCUDA, device};
        case Kind::pinned:
            return device_for_consumer(view, {kDLCUDAHost, 0});
        // The header asks for id 0, but consumers take the id as the array's device.
        default:
            return device_for_consumer(view, {kDLCUDAManaged, device});
    }
}

nb::object make_capsule(const View& view, DLDevice device, bool versioned, bool copied) {
    if (versioned) return encapsulate(make_tensor<DLManagedTensorVersioned>(view, device, copied));
    return encapsulate(make_tensor<DLManagedTensor>(view, device, copied));
}

nb::object export_exchange(const View& view, DLDevice device, const DLPackExchangeAPI& api) {
    auto* managed = make_tensor<DLManagedTensorVersioned>(view, device, false);
    void* result = nullptr;
    if (parked_at_shutdown(
            [&] { return api.managed_tensor_to_py_object_no_sync(managed, &result); })) {
        throw nb::python_error();
    }
    return nb::steal(static_cast<PyObject*>(result));
}

Any export_dlpack(const Buffer& self, nb::handle stream, nb::handle max_version,
                  nb::handle dl_device, nb::handle copy) {
    // The usual unordered export runs no Python, and so needs no share of its own.
    if (const View& plain = self.peek();
        stream.is(minus_one()) && max_version.is_none() && dl_device.is_none() && copy.is_none() &&
        plain.kind() == Kind::device && !plain.readonly && !plain.layout.has_negative_stride()) {
        lend(plain, dlpack_device(plain), stream, true);
        return make_capsule(plain, dlpack_device(plain), false);
    }
    View view = self.open();
    const bool versioned = !max_version.is_none() && to_pair(max_version, "max_version").first >= 1;
    const DLDevice target = dl_device.is_none() ? dlpack_device(view) : to_target(dl_device);
    bool unordered = false;
    if (PyLong_Check(stream.ptr())) {
        const int64_t handle = to_integer(stream, "stream");
        if (!handle) fail("DLPack forbids stream=0. Pass 1 for the legacy default stream");
        unordered = handle == -1;
    }
    if (target.device_type == kDLCPU && !unordered) require_no_stream(stream);

    const bool may_copy = copy.is_none() || truth(copy);
    const bool copied = (may_copy && !copy.is_none()) || !reachable(view, target);
    if (copied && !may_copy) {
        fail<BufferError>("reaching DLPack device (", target.device_type, ", ", target.device_id,
                          ") takes a copy, but copy=False");
    }
    if (copied) {
        view = copy_for(target, view, unordered ? nb::none() : stream);
    } else if (view.readonly && !versioned && !consumer_never_writes()) {
        fail<BufferError>(
            "a legacy DLPack capsule cannot say that the buffer is read-only. "
            "Pass max_version=(1, 0)");
    } else {
        check_strides_for_dlpack(view.layout);
    }
    nb::object capsule = make_capsule(view, target, versioned, copied);
    lend(view, target, stream, unordered);
    // A consumer that asked for no ordering cannot know of our copy, and so cannot wait for it.
    if (copied && unordered && view.block->context) view.block->stream()->sync();
    return capsule;
}

}  // namespace interop
