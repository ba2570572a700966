// What interop.report() and TrackingResource read.
#include <nanobind/stl/string.h>

#include "core/resources/adaptor.h"
#include "core/resources/pool.h"
#include "core/resources/report.h"
#include "core/release/releases.h"
#include "bindings/resources/resource.h"

namespace interop {
namespace {

const Adaptor& adaptor_of(const ResourceBase& self) {
    auto* adaptor = dynamic_cast<const Adaptor*>(self.native.get());
    if (!adaptor) fail<std::runtime_error>("the resource's __init__() has not run");
    releases::poll_all();
    return *adaptor;
}

nb::object describe(const Adaptor::Block& block) {
    return nb::make_tuple(from_pointer(block.pointer), block.size,
                          library_names[int(block.library)], block.site);
}

Any usage() {
    releases::poll_all();
    const std::vector<Usage> all = measure_usage();
    nb::list places;
    for (const Usage& place : all) {
        nb::list shares;
        for (const Usage::Share& share : place.shares)
            shares.append(nb::make_tuple(share.library, share.live, share.held));
        places.append(nb::make_tuple(place.place, shares, place.cached));
    }
    return nb::make_tuple(places, summarize(all));
}

Any kept_for_cai() {
    std::vector<View> views;  // copied first, since building the list may collect a Buffer
    for (const Buffer* buffer : Buffer::closed_but_sharing) {
        if (buffer->view.block && buffer->view.block->unique()) views.push_back(buffer->view);
    }
    nb::list kept;
    for (const View& view : views) {
        kept.append(nb::make_tuple(from_pointer(view.data), view.block->bytes(),
                                   view.layout.dtype->name, to_tuple(view.layout.shape)));
    }
    return kept;
}

}  // namespace

void bind_inspection(nb::module_& module, nb::class_<ResourceBase>& type) {
    type.def("_live_bytes", [](const ResourceBase& self) { return adaptor_of(self).live_bytes(); })
        .def("_peak_bytes", [](const ResourceBase& self) { return adaptor_of(self).peak_bytes(); })
        .def("_live",
             [](const ResourceBase& self) -> Any {
                 nb::list blocks;
                 for (const auto& block : adaptor_of(self).live()) blocks.append(describe(block));
                 return blocks;
             })
        .def(
            "_at_peak",
            [](const ResourceBase& self) -> Any {
                nb::list shares;
                for (const auto& [site, library, blocks, bytes] : adaptor_of(self).at_peak())
                    shares.append(nb::make_tuple(site, library_names[int(library)], blocks, bytes));
                return shares;
            })
        .def("_changes", [](const ResourceBase& self) -> Any {
            nb::list changes;
            for (const auto& change : adaptor_of(self).changes()) {
                changes.append(nb::make_tuple(change.seconds, change.freed, describe(change.block),
                                              change.live_bytes));
            }
            return changes;
        });
    bind_stacks(module);
    module.def("usage", usage);
    module.def(
        "live_ranges",
        []() -> Any {
            nb::list ranges;
            for (const auto& [start, end, is_wrapped, site] : History::live_ranges())
                ranges.append(nb::make_tuple(start, end, is_wrapped, site));
            return ranges;
        },
        "After usage(): (start, end, is wrapped, stack) for the blocks whose addresses got out.");
    module.def("cache_bytes", [](int device) {
        size_t bytes = 0;
        for (const Pool* pool : Pool::on(device)) bytes += pool->cached_bytes();
        return bytes;
    });
    module.def("kept_for_cai", kept_for_cai);
    module.def("format_bytes", format_bytes);
}

}  // namespace interop
