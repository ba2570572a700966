// Finds the program's current line. Libraries launch without the GIL, and taking it under their
// locks could deadlock. But a thread's frames change only when that thread runs Python, so it can
// read its own.
#include <Python.h>
#define Py_BUILD_CORE
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#else
#include <internal/pycore_frame.h>
#endif
#undef Py_BUILD_CORE

#include "_check/watch/watch.h"

namespace check {
namespace {

auto& library_folders = *new std::vector<std::string>;

#if PY_VERSION_HEX >= 0x030D0000
_PyInterpreterFrame* top_frame(PyThreadState* thread) { return thread->current_frame; }
PyCodeObject* code_of(_PyInterpreterFrame* frame) { return _PyFrame_GetCode(frame); }
#else
_PyInterpreterFrame* top_frame(PyThreadState* thread) { return thread->cframe->current_frame; }
PyCodeObject* code_of(_PyInterpreterFrame* frame) { return frame->f_code; }
#endif

std::string to_utf8(PyObject* text) {
    std::string bytes;
    for (Py_ssize_t index = 0; index < PyUnicode_GET_LENGTH(text); ++index) {
        const Py_UCS4 letter = PyUnicode_READ_CHAR(text, index);
        const int more = (letter > 0x7f) + (letter > 0x7ff) + (letter > 0xffff);
        bytes += char((more ? 0xff80 >> more : 0) | letter >> 6 * more);
        for (int rest = more - 1; rest >= 0; --rest)
            bytes += char(0x80 | (letter >> 6 * rest & 0x3f));
    }
    return bytes;
}

// We can hold no reference, so the hash tells a string from a later one at its address.
struct File {
    const PyObject* object;
    Py_hash_t hash;
    Name name;
    bool is_library;
};

const File& file_of(PyObject* name) {
    static thread_local File files[256];
    const Py_hash_t hash = reinterpret_cast<PyASCIIObject*>(name)->hash;
    File& file = files[size_t(hash) % std::size(files)];
    if (file.object == name && file.hash == hash && hash != -1) return file;
    const std::string path = to_utf8(name);
    const auto has_it = [&](const std::string& folder) { return path.rfind(folder, 0) == 0; };
    const bool is_library = std::any_of(library_folders.begin(), library_folders.end(), has_it);
    return file = {name, hash, intern(path), is_library};
}

Site latest;  // of any thread, under Watched

}  // namespace

void set_library_folders(std::vector<std::string> folders) { library_folders = std::move(folders); }

Site current_site() {
    PyThreadState* thread = Py_IsInitialized() ? PyGILState_GetThisThreadState() : nullptr;
    _PyInterpreterFrame *innermost = nullptr, *frame = thread ? top_frame(thread) : nullptr;
    for (; frame; frame = frame->previous) {
        if (_PyFrame_IsIncomplete(frame)) continue;
        if (!innermost) innermost = frame;
        if (!file_of(code_of(frame)->co_filename).is_library) break;
    }
    const auto site_of = [&](_PyInterpreterFrame* chosen) {
        PyCodeObject* code = code_of(chosen);
        return Site{file_of(code->co_filename).name,
                    PyCode_Addr2Line(code, 2 * _PyInterpreterFrame_LASTI(chosen))};
    };
    const Site own = frame ? site_of(frame) : Site();
    {
        const Watched lock;
        if (frame) return latest = own;
        if (latest.file) return {latest.file, latest.line, true};
    }
    return innermost ? site_of(innermost) : Site();
}

}  // namespace check
