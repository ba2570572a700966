#include "checker/engine/managed_pages.h"

#include <sys/mman.h>

namespace check {

bool ManagedPages::have_keys() {
    static const bool has_both = (closed_key_ = pkey_alloc(0, PKEY_DISABLE_ACCESS)) >= 0 &&
                                 (reading_key = pkey_alloc(0, PKEY_DISABLE_WRITE)) >= 0;
    return has_both;
}

int ManagedPages::protect(Range pages, int protection) {
    cuts_.insert({pages.begin, pages.end});
    const int key = protection & PROT_WRITE ? 0 : protection ? reading_key.load() : closed_key_;
    return pkey_mprotect(reinterpret_cast<void*>(pages.begin), pages.end - pages.begin,
                         PROT_READ | PROT_WRITE, key);
}

}  // namespace check
