// torch's tensors, both ways, through DLPack's C exchange API.
#include "bindings/libraries/libraries.h"

namespace interop {
namespace {

// What the adapter has shown us, with the dtypes that it has let through.
struct {
    const DLPackExchangeAPI* api = nullptr;
    nb::handle is_grad_enabled;
    std::unordered_set<const DType*>& dtypes = *new std::unordered_set<const DType*>;
} torch;

CUstream current_stream(int device) {
    void* current = nullptr;
    if (torch.api->current_work_stream(kDLCUDA, device, &current)) throw nb::python_error();
    return static_cast<CUstream>(current);
}

View import_tensor(nb::handle tensor, nb::handle stream) {
    // Borrowing the description is enough, since we hold the memory ourselves.
    DLTensor borrowed;
    if (torch.api->dltensor_from_py_object_no_sync(tensor.ptr(), &borrowed))
        throw nb::python_error();
    // It must never become an owner: record_stream() on it corrupts the heap in torch 2.11.
    if (borrowed.dtype.code == kDLComplex && truth(call_method(NAME("is_conj"), {tensor.ptr()})))
        fail<BufferError>("cannot wrap a lazily conjugated tensor");
    // The tensor alone would not do: `tensor.data = other` gives it another storage.
    const nb::object storage = storage_of(tensor);
    Described seen = describe_tensor(borrowed, 0);
    if (seen.place.kind == Kind::pinned && seen.ready) {
        // A CPU tensor to torch, which its non-blocking copies write on the current stream.
        if (const nb::object gpu = hook(NAME("torch_current_gpu")); !gpu.is_none()) {
            seen.place.device = borrowed.device.device_id = to_device(gpu);
            seen.ready = false;
        }
    }
    if (!seen.ready)
        seen.producer =
            stream_from_handle(current_stream(borrowed.device.device_id), &seen.context());
    SizeLock lock = lock_size(impl_of(storage), borrowed.device.device_type == kDLCPU);
    return adopt(std::move(seen), stream,
                 Owner::array(torch_pool(), own(tensor), own(storage), std::move(lock)));
}

// Takes the usual case, and leaves the rest, errors included, to the adapter.
bool import_plain_tensor(nb::handle tensor, nb::handle stream, View& view) {
    if (truth(attribute(tensor, NAME("requires_grad"))) && truth(call(torch.is_grad_enabled)))
        return false;
    if (truth(call_method(NAME("is_neg"), {tensor.ptr()}))) return false;
    try {
        view = import_tensor(tensor, stream);
    } catch (const nb::python_error& error) {
        if (!error.matches(PyExc_Exception)) throw;
        return false;
    } catch (const std::exception&) {
        return false;
    }
    return true;
}

}  // namespace

nb::object try_to_torch(const Buffer& buffer, nb::handle stream) {
    const View& seen = buffer.peek();
    if (seen.kind() != Kind::device || seen.layout.has_negative_stride() ||
        !torch.dtypes.count(seen.layout.dtype) || (seen.readonly && seen.block->is_borrowed()))
        return {};
    const View view = open_for_gpu(buffer);
    const DLDevice device = plain_device(view, false);
    const nb::object named =
        stream.is_none() ? from_pointer(current_stream(device.device_id)) : nb::borrow(stream);
    view.lend(*stream_in(*view.block, named));
    return export_exchange(view, device, *torch.api);
}

nb::object try_data_ptr(const Buffer& buffer) {
    if (!torch.api || buffer.peek().kind() != Kind::device) return {};
    const View view = open_for_gpu(buffer);
    const CUstream current = current_stream(view.block->place.device);
    view.lend(*stream_in(*view.block, from_pointer(current)));
    return from_pointer(view.data);
}

void bind_torch_arrays(nb::module_& module) {
    module.def(
        "register_torch",
        [](nb::handle package, nb::handle sample_storage, nb::handle address_name) -> Any {
            study_storage(sample_storage, address_name);
            const DLPackExchangeAPI& api =
                exchange_api(package.attr("Tensor").attr("__dlpack_c_exchange_api__"));
            if (!api.dltensor_from_py_object_no_sync)
                fail<BufferError>(
                    "this torch cannot describe a tensor through DLPack's exchange API");
            torch.api = &api;
            torch.is_grad_enabled = nb::object(package.attr("is_grad_enabled")).release();
            register_torch_pool(package);
            return importer_capsule(import_plain_tensor);
        },
        "Returns the importer of plain tensors. It must precede the two calls below.");
    module.def(
        "import_tensor",
        [](nb::handle tensor, nb::handle stream) {
            return make_buffer(import_tensor(tensor, stream));
        },
        "tensor"_a, "stream"_a.none());
    module.def(
        "hold_storage",
        [](const Buffer& buffer, nb::handle storage) {
            Owner owner = Owner::array(torch_pool(), own(storage), own(storage));
            std::exchange(buffer.peek().block->owner, std::move(owner)).drop_now();
        },
        "As set_owner(), for a tensor's storage.");
    module.def(
        "keep_storage",
        [](nb::handle storage) -> Any {
            auto* owner = new Owner(
                Owner::array(torch_pool(), {}, own(storage), lock_size(impl_of(storage), false)));
            return nb::capsule(owner, [](void* kept) noexcept {
                const std::unique_ptr<Owner> ended(static_cast<Owner*>(kept));
                ended->drop_now();
            });
        },
        "An object that keeps a GPU storage alive, and its memory where it is.");
    module.def("export_tensor", [](const Buffer& lent, bool on_host) -> Any {
        const View view = lent.open();
        if (view.layout.has_negative_stride()) refuse_negative_strides_for_torch(view.layout);
        nb::object tensor = export_exchange(view, plain_device(view, on_host), *torch.api);
        if (!on_host) torch.dtypes.insert(view.layout.dtype);
        return tensor;
    });
}

}  // namespace interop
