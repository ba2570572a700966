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

#include <array>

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

// We can hold no reference, so an address may come to mean another object. Each entry is checked
// against the object's contents.
template <class Entry>
Entry& entry_for(uintptr_t key) {
    static auto& entries = *new std::array<Entry, 1024>;  // under Watched
    return entries[key * 0x9E3779B97F4A7C15 >> 54];
}

struct File {
    std::string letters;
    Name name = nullptr;
    bool is_library = false;
};

const File& file_of(const PyCodeObject* code) {
    PyObject* name = code->co_filename;
    const std::string_view letters(static_cast<const char*>(PyUnicode_DATA(name)),
                                   PyUnicode_GET_LENGTH(name) * PyUnicode_KIND(name));
    File& file = entry_for<File>(key_of(name));
    if (file.name && file.letters == letters) return file;
    const std::string path = to_utf8(name);
    const auto has_it = [&](const std::string& folder) { return path.rfind(folder, 0) == 0; };
    const bool is_library = std::any_of(library_folders.begin(), library_folders.end(), has_it);
    return file = {std::string(letters), intern(path), is_library};
}

// Python searches the table from its start, which takes microseconds in a long function.
struct Line {
    std::string table;
    int offset = -1, past_first = 0;
};

Site site_of(_PyInterpreterFrame* frame) {
    PyCodeObject* code = code_of(frame);
    const int offset = 2 * _PyInterpreterFrame_LASTI(frame);
    const std::string_view table(PyBytes_AS_STRING(code->co_linetable),
                                 PyBytes_GET_SIZE(code->co_linetable));
    Line& line = entry_for<Line>(key_of(code) + offset);
    if (line.offset != offset || line.table != table)
        line = {std::string(table), offset, PyCode_Addr2Line(code, offset) - code->co_firstlineno};
    return {file_of(code).name, code->co_firstlineno + line.past_first};
}

Site latest;  // of any thread, under Watched

}  // namespace

void set_library_folders(std::vector<std::string> folders) { library_folders = std::move(folders); }

Site current_site() {
    PyThreadState* thread = Py_IsInitialized() ? PyGILState_GetThisThreadState() : nullptr;
    _PyInterpreterFrame *innermost = nullptr, *frame = thread ? top_frame(thread) : nullptr;
    const Watched lock;
    for (; frame; frame = frame->previous) {
        if (_PyFrame_IsIncomplete(frame)) continue;
        if (!file_of(code_of(frame)).is_library) return latest = site_of(frame);
        if (!innermost) innermost = frame;
    }
    if (latest.file) return {latest.file, latest.line, true};
    return innermost ? site_of(innermost) : Site();
}

}  // namespace check
