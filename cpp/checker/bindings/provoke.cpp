// The races to provoke, and what came of each.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "checker/watch/provoking.h"

namespace nb = nanobind;

namespace check {
namespace {

using Line = std::pair<std::string, int>;
// The program's line, and the inner one.
using Lines = std::pair<Line, std::optional<Line>>;

Place place_of(const Lines& lines) {
    const auto& [own, inner] = lines;
    Place place{{intern(own.first), own.second}, {}};
    if (inner) place.inner = {intern(inner->first), inner->second};
    return place;
}

void start(const std::vector<std::pair<Lines, Lines>>& races) {
    std::vector<Target> targets;
    for (const auto& [earlier, later] : races)
        targets.push_back({place_of(earlier), place_of(later)});
    start_provoking(std::move(targets));
}

std::vector<std::tuple<uint64_t, uint64_t, uint64_t>> finish() {
    std::vector<std::tuple<uint64_t, uint64_t, uint64_t>> counts;
    for (const Target& each : finish_provoking())
        counts.emplace_back(each.held, each.provoked, each.timed_out);
    return counts;
}

}  // namespace

void bind_provoking(nb::module_& module) {
    module.def("start_provoking", start, "Each race is its earlier and its later lines.");
    module.def("finish_provoking", finish, "For each: how often held, provoked and timed out.");
}

}  // namespace check
