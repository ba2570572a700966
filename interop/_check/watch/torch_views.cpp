// Most of the operations in a training step only make views or empty tensors, and torch's call to
// tell us of one costs about as much as the operation. Its dispatcher has a flag for operations
// that are not worth telling of, with no way to set it, so we find the flag by comparing entries.
#include <utility>

#include "_check/watch/library.h"
#include "_check/watch/watch.h"

namespace check {
namespace {

// c10::OperatorHandle. The destructor decides how it is returned.
struct Handle {
    ~Handle() {}
    unsigned char* entry;  // a c10::impl::OperatorEntry, which starts with its name
    void* place;
};

auto& flags = *new std::vector<unsigned char*>;

}  // namespace

void ignore_torch_operations(const std::string& path, const std::vector<OperationName>& names) {
    const Library library(path);
    void* (*dispatcher)();
    Handle (*find)(void* dispatcher, const char* name, const char* overload);
    bool (*is_observed)(const void* name);
    library.find(dispatcher, "_ZN3c1010Dispatcher13realSingletonEv");
    library.find(find, "_ZN3c1010Dispatcher17findSchemaOrThrowEPKcS2_");
    library.find(is_observed, "_ZN3c1017ObservedOperators10isObservedERKNS_12OperatorNameE");

    std::vector<unsigned char*> observed, ignored;
    for (const auto& [name, overload] : names) {
        unsigned char* entry = find(dispatcher(), name.c_str(), overload.c_str()).entry;
        (is_observed(entry) ? observed : ignored).push_back(entry);
    }
    if (observed.size() < 32 || ignored.size() < 3)
        throw std::runtime_error("it has too few operations to compare");
    // The flag is known to be there, so this ends inside the entries.
    for (size_t offset = 0;; offset += alignof(void*)) {
        const auto all_have = [&](const std::vector<unsigned char*>& entries, int value) {
            return std::all_of(entries.begin(), entries.end(),
                               [&](const unsigned char* entry) { return entry[offset] == value; });
        };
        if (!all_have(observed, 1) || !all_have(ignored, 0)) continue;
        for (unsigned char* entry : observed) *flags.emplace_back(entry + offset) = 0;
        return;
    }
}

void stop_ignoring_torch_operations() {
    for (unsigned char* flag : std::exchange(flags, {})) *flag = 1;
}

}  // namespace check
