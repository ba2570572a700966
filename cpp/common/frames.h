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

    // Where a frame stands. It is good only while this thread runs no Python, but can be compared
    // with a later one.
    struct Position {
        Position() = default;
        explicit Position(_PyInterpreterFrame* frame)
            : code(code_of(frame)),
              file(code->co_filename),
              globals(frame->f_globals),
              offset(2 * _PyInterpreterFrame_LASTI(frame)),
              first_line(code->co_firstlineno),
              is_function(code->co_flags & CO_OPTIMIZED) {}

        bool operator==(const Position& other) const {
            return code == other.code && offset == other.offset && file == other.file &&
                   first_line == other.first_line;
        }

        const PyCodeObject* code;
        const void *file, *globals;
        int offset, first_line;
        bool is_function;
    };

    // From the innermost frame.
    static void read_positions(std::vector<Position>& positions) {
        positions.clear();
        for (Frame* frame = top_frame(); frame; frame = frame->previous) {
            if (!_PyFrame_IsIncomplete(frame)) positions.emplace_back(frame);
        }
    }

    // Calls visit(file, line) from the innermost frame that is no library's, until it returns
    // false.
    template <class Visit>
    void for_each(Visit visit) {
        for (Frame* frame = top_frame(); frame; frame = frame->previous) {
            if (_PyFrame_IsIncomplete(frame)) continue;
            const Known& file = known_file(code_of(frame));
            if (!file.is_library && !visit(file.name, line_of(Position(frame)))) return;
        }
    }

    File file_of(const Position& at) { return known_file(at.code).name; }
    static std::string function_of(const Position& at) { return to_utf8(at.code->co_qualname); }

    // Whether its code has a global or an attribute whose name starts so.
    static bool uses_name(const Position& at, std::string_view start) {
        for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(at.code->co_names); ++index) {
            if (to_utf8(PyTuple_GET_ITEM(at.code->co_names, index)).rfind(start, 0) == 0)
                return true;
        }
        return false;
    }

    // The search starts at the top of the table, which takes microseconds in a long function.
    int line_of(const Position& at) {
        const std::string_view table(PyBytes_AS_STRING(at.code->co_linetable),
                                     PyBytes_GET_SIZE(at.code->co_linetable));
        Line& line = lines_[slot_for(at.code, at.offset)];
        if (line.offset != at.offset || line.table != table)
            line = {std::string(table), at.offset, lines_past_first(table, at.offset)};
        return at.first_line + line.past_first;
    }

    static const void* innermost() { return top_frame(); }

private:
    using Frame = _PyInterpreterFrame;

#if PY_VERSION_HEX >= 0x030D0000
    static Frame* top_frame(PyThreadState* thread) { return thread->current_frame; }
    static PyCodeObject* code_of(Frame* frame) { return _PyFrame_GetCode(frame); }
#else
    static Frame* top_frame(PyThreadState* thread) { return thread->cframe->current_frame; }
    static PyCodeObject* code_of(Frame* frame) { return frame->f_code; }
#endif
    static Frame* top_frame() {
        PyThreadState* thread = Py_IsInitialized() ? PyGILState_GetThisThreadState() : nullptr;
        return thread ? top_frame(thread) : nullptr;
    }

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

    const Known& known_file(const PyCodeObject* code) {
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

    // How far the line of the instruction at `offset` lies past the function's first. This reads
    // CPython's table of locations, since PyCode_Addr2Line() may need an attached thread.
    static int lines_past_first(std::string_view table, int offset) {
        enum { one_line = 10, no_columns = 13, long_form = 14 };
        int line = 0, end = 0;
        for (size_t at = 0; at < table.size() && end <= offset; ++at) {
            const unsigned char first = table[at];
            if (first < 0x80) continue;  // only an entry's first byte has the top bit
            const int form = first >> 3 & 15;
            end += 2 * ((first & 7) + 1);
            if (form >= one_line && form < no_columns) line += form - one_line;
            if (form == no_columns || form == long_form)
                line += signed_number(table.substr(at + 1));
        }
        return line;
    }

    // Six bits to a byte, the lowest first, and the sign in the lowest of all.
    static int signed_number(std::string_view bytes) {
        unsigned value = 0;
        for (size_t at = 0; at < bytes.size(); ++at) {
            value |= unsigned(bytes[at] & 63) << 6 * at;
            if (!(bytes[at] & 64)) break;
        }
        return value & 1 ? -int(value >> 1) : int(value >> 1);
    }

    std::vector<std::string> library_paths_;
    std::unordered_set<std::string> names_;
    Known files_[1024];
    Line lines_[1024];
};

}  // namespace frames
