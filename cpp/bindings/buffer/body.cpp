// Calls the body of an op. It gets Buffers of its own, which end with the call, so that nothing it
// does to them can hold the caller's memory back.
#include "bindings/buffer/buffer.h"
#include "core/release/releases.h"

namespace interop {
namespace {

// Each argument is a tuple of one of these forms:
//   (Buffer, writes, is_foreign): the array's own stream has to follow our work if it is foreign.
//   (owner, address, shape, strides or None, dtype, writes): ready on the stream already.
class Argument {
public:
    Argument(nb::handle given, Stream* stream) : stream_(stream) {
        const auto item = [&](int index) {
            return nb::handle(PyTuple_GET_ITEM(given.ptr(), index));
        };
        owner_ = item(0);
        if (PyTuple_GET_SIZE(given.ptr()) == 3) {
            begin(as_buffer(owner_)->open(), truth(item(1)), truth(item(2)));
            return;
        }
        const DType& dtype = to_dtype(item(4));
        Dims shape = to_dims(item(2), "shape");
        borrow(to_pointer(item(1), "the data pointer"),
               item(3).is_none()
                   ? Layout::contiguous(dtype, std::move(shape))
                   : Layout::strided(dtype, std::move(shape), to_dims(item(3), "strides")),
               stream ? Place{Kind::device, stream->context.device} : Place{}, truth(item(5)));
    }

    // Whether something still has a share. That keeps the owner alive, if there is one.
    bool end() {
        buffer = {};
        write_checks = {};
        const bool is_kept = !borrowed_->unique();
        if (is_kept) borrowed_->owner = Owner::object(own(owner_));
        borrowed_->end_borrowing(stream_);
        if (!is_kept) borrowed_->disown();
        if (source_.block && stream_ && source_.kind() != Kind::host && (writes_ || is_foreign_)) {
            source_.block->join_on_recorded(*stream_);
            if (is_foreign_) make_safe_to_use(source_, producers_, *stream_, true);
        }
        return is_kept && owner_.is_none();
    }

    bool is_dangling() const { return owner_.is_none() && !borrowed_->unique(); }

    bool is_read_only_on(const Allocation* block) const {
        return borrowed_.get() == block && is_read_only_;
    }

    nb::object buffer;
    // Null, or a list of functions that say whether a library has written to it.
    nb::object write_checks;

private:
    void begin(View source, bool writes, bool is_foreign) {
        source_ = std::move(source);
        writes_ = writes;
        // What nobody can write needs no protection from its own library.
        is_foreign_ = is_foreign && !source_.readonly;
        if (stream_) {
            source_.require_aligned();
            if (is_foreign_) producers_ = source_.block->producers();
        } else {
            source_.lend_to_host();
        }
        begin_work(source_, stream_, writes);
        borrow(source_.data, source_.layout, stream_ ? source_.block->place : Place{}, writes);
    }

    void borrow(void* first, Layout layout, Place place, bool writes) {
        char* const data = static_cast<char*>(first);
        borrowed_ = Allocation::make(data + layout.low, layout.high - layout.low, place, stream_,
                                     Requester::wrapped);
        borrowed_->begin_borrowing();
        is_read_only_ = !writes;
        buffer = make_buffer(View{borrowed_, data, std::move(layout), !writes});
    }

    Stream* stream_;
    nb::handle owner_;
    Ref<Allocation> borrowed_;
    View source_;
    Users producers_;
    bool writes_ = false, is_foreign_ = false, is_read_only_ = false;
};

// The bodies that this thread is in.
struct Call {
    explicit Call(std::vector<Argument>& given) : arguments(given), outer(innermost) {
        innermost = this;
    }
    ~Call() { innermost = outer; }
    Call(const Call&) = delete;

    std::vector<Argument>& arguments;
    Call* const outer;
    static inline thread_local Call* innermost = nullptr;
};

Any write_checks(const Buffer& buffer) {
    for (Call* each = Call::innermost; each; each = each->outer) {
        for (Argument& argument : each->arguments) {
            if (!argument.is_read_only_on(buffer.peek().block.get())) continue;
            if (!argument.write_checks) argument.write_checks = nb::list();
            return nb::borrow(argument.write_checks);
        }
    }
    return nb::none();
}

void refuse_writes(const std::vector<Argument>& arguments, nb::handle name) {
    for (size_t index = 0; index < arguments.size(); ++index) {
        if (!arguments[index].write_checks) continue;
        for (nb::handle has_written : arguments[index].write_checks) {
            if (truth(call(has_written)))
                fail<std::runtime_error>(
                    "the body of op ", str_of(name), " wrote to its array ", index + 1,
                    ", an input that `writes` does not name, and so changed its caller's array. "
                    "Work on a clone(), or declare the write");
        }
    }
}

// Whether memory that nothing owns has been kept.
bool end_all(std::vector<Argument>& arguments) {
    std::exception_ptr failure;
    bool is_kept = false;
    for (Argument& argument : arguments) {
        try {
            is_kept |= argument.end();
        } catch (const std::exception&) {
            failure = std::current_exception();
        }
    }
    if (failure) std::rethrow_exception(failure);
    return is_kept;
}

void call_body(nb::handle body, nb::handle stream_object, nb::typed<nb::list, Any> given,
               nb::typed<nb::dict, nb::str, Any> keywords, nb::handle check_result,
               nb::handle name) {
    const Ref<Stream> stream =
        stream_object.is_none() ? Ref<Stream>() : to_stream(stream_object, nullptr);
    std::optional<ContextScope> scope;
    if (stream) scope.emplace(stream->context);
    releases::poll();
    std::vector<Argument> arguments;
    arguments.reserve(given.size());
    try {
        const Call entered(arguments);
        SmallVector<PyObject*, 8> values;
        values.push_back(stream_object.ptr());
        for (nb::handle each : given)
            values.push_back(arguments.emplace_back(each, stream.get()).buffer.ptr());
        const nb::object result = checked(parked_at_shutdown([&] {
            return PyObject_VectorcallDict(body.ptr(), values.begin(), values.size(),
                                           keywords.ptr());
        }));
        refuse_writes(arguments, name);
        if (!result.is_none()) call(check_result, name, result, given);
    } catch (const std::exception&) {
        end_all(arguments);
        throw;
    }
    if (!end_all(arguments)) return;
    // A compiler's first run leaves cycles, and an array that was wrapped again waits for its work.
    PyGC_Collect();
    releases::drain();
    for (const Argument& argument : arguments) {
        if (argument.is_dangling())
            fail<BufferError>("the body of op ", str_of(name),
                              " kept one of its Buffers, or an array made from one. Here that "
                              "memory is only lent for the call, so keep a copy() instead");
    }
}

uintptr_t address_in(nb::handle capsule) {
    auto* managed = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
    if (!managed) throw nb::python_error();
    return reinterpret_cast<uintptr_t>(managed->dl_tensor.data) + managed->dl_tensor.byte_offset;
}

}  // namespace

void bind_body(nb::module_& module) {
    module.def("call_body", call_body, "body"_a, "stream"_a.none(), "arguments"_a, "keywords"_a,
               "check_result"_a, "name"_a,
               "`check_result` gets `name`, a result other than None, and `arguments`.");
    module.def(
        "write_checks", write_checks,
        "None unless it is a read-only input of a running body. Otherwise a list of functions, "
        "none of which may give True when the body returns.");
    module.def("address_in", address_in, "The first element of an unused legacy DLPack capsule.");
    module.def(
        "as_dtype", [](nb::handle spec) -> Any { return numpy_dtype(to_dtype(spec)); },
        "dtype"_a.none());
    module.def(
        "as_shape",
        [](nb::handle shape) -> Any {
            return to_tuple(Layout::contiguous(byte_dtype(), to_dims(shape, "shape")).shape);
        },
        "shape"_a.none());
}

}  // namespace interop
