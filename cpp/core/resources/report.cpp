#include "core/resources/report.h"

#include "core/block/history.h"
#include "core/resources/pool.h"
#include "core/resources/raw_allocator.h"

namespace interop {

std::vector<Usage> measure_usage() {
    using Table = Accounts<size_t>;
    Table live, held;
    for (int row = 0; row < Table::rows; ++row) {
        std::copy_n(outstanding[int(Standing::live)].bytes[row], std::size(library_names),
                    live.bytes[row]);
        std::copy_n(outstanding[int(Standing::waiting)].bytes[row], std::size(library_names),
                    held.bytes[row]);
    }
    RawAllocator::show_ranges();
    History::count_wrapped(live, held);
    std::vector<Usage> found;
    for (int row = 0; row < Table::rows; ++row) {
        const int device = row - Table::first_gpu;
        const char* kinds[] = {"host", "pinned", "managed"};
        Usage usage{"", {}, cached_unpooled_bytes(device)};
        for (const Pool* pool : Pool::on(device)) usage.cached += forked ? 0 : pool->unused_bytes();
        if (row == 1 || row == 2)
            usage.cached = cached_page_bytes(row == 1 ? Kind::pinned : Kind::managed);
        for (size_t library = 0; library < std::size(library_names); ++library) {
            const Usage::Share share{library_names[library], live.bytes[row][library],
                                     held.bytes[row][library]};
            if (share.live || share.held) usage.shares.push_back(share);
        }
        if (!usage.cached && usage.shares.empty()) continue;
        usage.place = device < 0 ? kinds[row] : text("GPU ", device);
        found.push_back(std::move(usage));
    }
    return found;
}

std::string summarize(const std::vector<Usage>& all) {
    std::string summary;
    for (const Usage& usage : all) {
        size_t live = 0, held = 0;
        std::string holders;
        for (const Usage::Share& share : usage.shares) {
            live += share.live;
            held += share.held;
            if (share.live)
                holders += text(holders.empty() ? " (" : ", ", share.library, " ",
                                format_bytes(share.live));
        }
        summary += text(summary.empty() ? "" : "; ", usage.place, ": ", format_bytes(live), " live",
                        holders, holders.empty() ? ", " : "), ", format_bytes(held), " held, ",
                        format_bytes(usage.cached), " cached");
    }
    return summary.empty() ? "interop holds no memory" : "interop holds " + summary;
}

}  // namespace interop
