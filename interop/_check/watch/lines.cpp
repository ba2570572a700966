// Finds the program's current line.
#include "_bindings/runtime/frames.h"
#include "_check/watch/watch.h"

namespace check {
namespace {

// Both are under Watched.
auto& reader = *new frames::Reader;
Site latest;  // of any thread

Site innermost(bool with_libraries) {
    Site site;
    reader.for_each(with_libraries,
                    [&](Name file, int line) { return site = {file, line}, false; });
    return site;
}

}  // namespace

void set_library_folders(std::vector<std::string> folders) {
    reader.set_library_paths(std::move(folders));
}

Site current_site() {
    const Watched lock;
    if (const Site own = innermost(false); own.file) return latest = own;
    return latest.file ? Site{latest.file, latest.line, true} : innermost(true);
}

}  // namespace check
