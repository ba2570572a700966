// Reads the program's lines from this thread's Python frames, with no need for the GIL. Libraries
// allocate and launch without it, and taking it under their locks could deadlock. But a thread's
// frames change only when that thread runs Python. The race checker includes this too.
#pragma once

#include <Python.h>
#define Py_BUILD_CORE
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#else
#include <internal/pycore_frame.h>
#endif
#undef Py_BUILD_CORE

#include <algorithm>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

namespace frames {

// It takes no lock.
class Reader {
public:
    // One address for each name, which lasts.
    using File = const std::string*;

    // A file whose name starts with one of these is a library's.
    void set_library_paths(std::vector<std::string> paths) {
        library_paths_ = std::move(paths);
        for (Known& known : files_) known.name = nullptr;
    }

    // Calls visit(file, line) from the innermost frame, until it returns false.
    template <class Visit>
    void for_each(bool with_libraries, Visit visit) {
        PyThreadState* thread = Py_IsInitialized() ? PyGILState_GetThisThreadState() : nullptr;
        for (Frame* frame = thread ? top_frame(thread) : nullptr; frame; frame = frame->previous) {
            if (_PyFrame_IsIncomplete(frame)) continue;
            const Known& file = file_of(code_of(frame));
            if ((with_libraries || !file.is_library) && !visit(file.name, line_of(frame))) return;
        }
    }

private:
    using Frame = _PyInterpreterFrame;

#if PY_VERSION_HEX >= 0x030D0000
    static Frame* top_frame(PyThreadState* thread) { return thread->current_frame; }
    static PyCodeObject* code_of(Frame* frame) { return _PyFrame_GetCode(frame); }
#else
    static Frame* top_frame(PyThreadState* thread) { return thread->cframe->current_frame; }
    static PyCodeObject* code_of(Frame* frame) { return frame->f_code; }
#endif

    // We can hold no reference, so an address may come to mean another object. Each entry is
    // checked against the object's contents.
    struct Known {
        std::string letters;
        File name = nullptr;
        bool is_library = false;
    };
    struct Line {
        std::string table;
        int offset = -1, past_first = 0;
    };

    static size_t slot_for(const void* object, int offset = 0) {
        return (reinterpret_cast<uintptr_t>(object) + offset) * 0x9E3779B97F4A7C15 >> 54;
    }

    static std::string to_utf8(PyObject* text) {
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

    const Known& file_of(const PyCodeObject* code) {
        PyObject* name = code->co_filename;
        const std::string_view letters(static_cast<const char*>(PyUnicode_DATA(name)),
                                       PyUnicode_GET_LENGTH(name) * PyUnicode_KIND(name));
        Known& file = files_[slot_for(name)];
        if (file.name && file.letters == letters) return file;
        const std::string& path = *names_.insert(to_utf8(name)).first;
        const auto starts_it = [&](const std::string& start) { return path.rfind(start, 0) == 0; };
        return file = {std::string(letters), &path,
                       std::any_of(library_paths_.begin(), library_paths_.end(), starts_it)};
    }

    // Python searches the table from its start, which takes microseconds in a long function.
    int line_of(Frame* frame) {
        PyCodeObject* code = code_of(frame);
        const int offset = 2 * _PyInterpreterFrame_LASTI(frame);
        const std::string_view table(PyBytes_AS_STRING(code->co_linetable),
                                     PyBytes_GET_SIZE(code->co_linetable));
        Line& line = lines_[slot_for(code, offset)];
        if (line.offset != offset || line.table != table)
            line = {std::string(table), offset,
                    PyCode_Addr2Line(code, offset) - code->co_firstlineno};
        return code->co_firstlineno + line.past_first;
    }

    std::vector<std::string> library_paths_;
    std::unordered_set<std::string> names_;
    Known files_[1024];
    Line lines_[1024];
};

}  // namespace frames
