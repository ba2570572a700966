// Neither protocol says who the consumer is. But torch ends the process on a negative stride, and
// torch and JAX refuse capsules for memory that they can use. In those cases we look at the stack.
#include "bindings/libraries/consumer.h"

#include <dlfcn.h>
#include <execinfo.h>

#include <cstring>
#include <unordered_map>

#include "bindings/libraries/libraries.h"

namespace interop {
namespace {

// Far enough for a wrapper with a few helpers and decorators.
constexpr int farthest_forwarder = 8;

nb::object running_frame() { return nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame())); }

PyFrameObject* as_frame(nb::handle frame) { return reinterpret_cast<PyFrameObject*>(frame.ptr()); }

nb::object caller_of(nb::handle frame) {
    return nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(as_frame(frame))));
}

// Whether it is a method by which another class may pass a consumer's request on to a Buffer.
bool may_forward(nb::handle frame) {
    PyCodeObject* code = PyFrame_GetCode(as_frame(frame));
    const nb::object kept = nb::steal(reinterpret_cast<PyObject*>(code));
    for (const char* name : {"__dlpack__", "__dlpack_device__", "__cuda_array_interface__",
                             "__getattr__", "__getattribute__"}) {
        if (!PyUnicode_CompareWithASCIIString(code->co_name, name)) return true;
    }
    return false;
}

bool is_in(nb::handle frame, const char* package) {
    if (!frame) return false;
    const nb::object globals = nb::steal(PyFrame_GetGlobals(as_frame(frame)));
    PyObject* name = PyDict_GetItemString(globals.ptr(), "__name__");
    const char* module = name && PyUnicode_Check(name) ? PyUnicode_AsUTF8(name) : nullptr;
    const size_t length = std::strlen(package);
    return module && !std::strncmp(module, package, length) && module[length] == '.';
}

// The frame that asked, directly or through classes that do nothing but forward.
nb::object asker() {
    nb::object frame = running_frame();
    while (frame && may_forward(frame)) frame = caller_of(frame);
    return frame;
}

// Whether torch may get what we give, through whatever functions a forwarding class calls.
// `asks(frame, depth)` says if torch is asking from that frame, or from native code that it called.
template <class Asks>
bool may_reach_torch(Asks asks) {
    nb::object frame = running_frame();
    if (asks(frame, 0)) return true;
    for (int depth = 1; frame && depth <= farthest_forwarder; ++depth) {
        const bool forwards = may_forward(frame);
        frame = caller_of(frame);
        if (forwards && asks(frame, depth)) return true;
    }
    return false;
}

}  // namespace

bool native_caller_is(const char* path, int python_calls) {
    // dladdr() searches a library's symbols one by one. The GIL guards this.
    static auto& known = *new std::unordered_map<void*, std::string>;
    // Unwinding takes its time, so it goes only as far as those calls need.
    void* frames[96];
    const int count =
        backtrace(frames, std::min<int>(16 + 8 * std::max(python_calls, 1), std::size(frames)));
    for (int i = 0; i < count; ++i) {
        const auto [entry, is_new] = known.try_emplace(frames[i]);
        if (Dl_info where; is_new && dladdr(frames[i], &where)) {
            const bool is_python =
                where.dli_sname && std::strstr(where.dli_sname, "PyEval_EvalFrame");
            entry->second = is_python ? "Python" : where.dli_fname;
        }
        if (entry->second == "Python" && !python_calls--) return false;
        if (entry->second.find(path) != std::string::npos) return true;
    }
    return false;
}

void refuse_negative_strides_for_torch(const Layout& layout) {
    fail<BufferError>("torch cannot take negative strides, and these are ",
                      describe(layout.strides), ". Use to_torch(copy=None) or contiguous()");
}

void check_strides_for_dlpack(const Layout& layout) {
    const auto asks = [](nb::handle frame, int) { return is_in(frame, "torch"); };
    if (layout.has_negative_stride() && may_reach_torch(asks))
        refuse_negative_strides_for_torch(layout);
}

void check_strides_for_cai(const Layout& layout) {
    // torch.as_tensor() has no Python frame.
    const auto asks = [](nb::handle, int depth) {
        return native_caller_is("libtorch_python", depth);
    };
    if (layout.has_negative_stride() && may_reach_torch(asks))
        refuse_negative_strides_for_torch(layout);
}

DLDevice device_for_consumer(const View& view, DLDevice standard) {
    const DLDevice gpu{kDLCUDA, view.block->place.device};
    const nb::object frame = asker();
    if (is_in(frame, "jax")) return gpu;
    if (is_in(frame, "torch")) return view.kind() == Kind::pinned ? DLDevice{kDLCPU, 0} : gpu;
    return standard;
}

bool consumer_never_writes() { return is_in(asker(), "jax"); }

}  // namespace interop
