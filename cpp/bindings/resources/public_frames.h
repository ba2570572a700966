// Stands in for common/frames.h on a Python whose private structures we do not know. It uses the
// public API, so a thread that lacks the GIL has no lines.
#pragma once

#include <Python.h>

#include <algorithm>
#include <string>
#include <unordered_set>
#include <vector>

namespace frames {

class Reader {
public:
    using File = const std::string*;

    void set_library_paths(std::vector<std::string> paths) { library_paths_ = std::move(paths); }

    template <class Visit>
    void for_each(Visit visit) {
        if (!Py_IsInitialized() || !PyGILState_Check()) return;
        // Making a frame's object could start a collection, under our caller's lock.
        const bool was_collecting = PyGC_Disable();
        PyFrameObject* frame = PyThreadState_GetFrame(PyThreadState_Get());
        for (bool goes_on = true; frame && goes_on;) {
            const File file = file_of(frame);
            goes_on = is_library(*file) || visit(file, PyFrame_GetLineNumber(frame));
            Py_SETREF(frame, PyFrame_GetBack(frame));
        }
        Py_XDECREF(frame);
        if (was_collecting) PyGC_Enable();
    }

private:
    File file_of(PyFrameObject* frame) {
        PyCodeObject* code = PyFrame_GetCode(frame);
        PyObject* name = PyUnicode_AsEncodedString(code->co_filename, "utf-8", "surrogatepass");
        if (!name) PyErr_Clear();
        const File file = &*names_.emplace(name ? PyBytes_AS_STRING(name) : "").first;
        Py_XDECREF(name);
        Py_DECREF(code);
        return file;
    }

    bool is_library(const std::string& file) const {
        const auto starts_it = [&](const std::string& start) { return file.rfind(start, 0) == 0; };
        return std::any_of(library_paths_.begin(), library_paths_.end(), starts_it);
    }

    std::vector<std::string> library_paths_;
    std::unordered_set<std::string> names_;
};

}  // namespace frames
