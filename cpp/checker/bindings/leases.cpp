// For a pool that does not show its blocks. An array that it hands over counts as a block, which is
// freed once the array and every capsule of it have ended.
#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "checker/watch/watch.h"

namespace nb = nanobind;

namespace check {
namespace {

struct Term {
    ~Term();
    uintptr_t start;
    Name pool;
};

struct Lease {
    std::shared_ptr<Term> term;
};

auto& terms = *new std::unordered_map<uintptr_t, std::weak_ptr<Term>>;  // under Watched

Term::~Term() {
    const Site site = Watched::is_on ? current_site() : Site();
    const Watched engine;
    terms.erase(start);
    engine->memory.free(start, pool, site);
}

std::optional<Lease> lease(uintptr_t start, size_t bytes, const std::string& pool) {
    const Name name = intern(pool);
    discover(start);
    Block block{{start, start + bytes}, name};
    block.reused_unseen = true;
    const Watched engine;
    // A term may have begun in an earlier check, whose blocks are forgotten.
    const bool is_adopted = engine->memory.adopt(std::move(block));
    if (const auto found = terms.find(start); found != terms.end()) {
        if (auto term = found->second.lock()) return Lease{std::move(term)};
        return {};
    }
    if (!is_adopted) return {};
    std::shared_ptr<Term> term(new Term{start, name});
    terms[start] = term;
    return Lease{std::move(term)};
}

template <class Managed>
void attach_as(const char* name, const Lease& lease, nb::handle capsule) {
    if (!PyCapsule_IsValid(capsule.ptr(), name)) return;
    struct Leased {
        Managed managed, *original;
        Lease lease;
    };
    auto* original = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), name));
    auto* leased = new Leased{*original, original, lease};
    leased->managed.deleter = [](Managed* self) {
        Managed* inner = reinterpret_cast<Leased*>(self)->original;
        delete reinterpret_cast<Leased*>(self);  // before the pool can reuse the bytes
        if (inner->deleter) inner->deleter(inner);
    };
    PyCapsule_SetPointer(capsule.ptr(), leased);
}

}  // namespace

void bind_leases(nb::module_& module) {
    nb::class_<Lease>(module, "Lease").def("attach", [](const Lease& self, nb::handle capsule) {
        attach_as<DLManagedTensor>("dltensor", self, capsule);
        attach_as<DLManagedTensorVersioned>("dltensor_versioned", self, capsule);
    });
    module.def("lease", lease, "None if the bytes lie in a pool that we do see.");
}

}  // namespace check
