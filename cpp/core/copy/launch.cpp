#include "core/copy/launch.h"

#include <cstring>
#include <unordered_map>

#include "common/observer.h"
#include "core/copy/tiling.h"

// The text of kernels.ptx, which the assembler finds from the include path.
asm(".pushsection .rodata\n"
    ".hidden interop_kernels_ptx\n"
    ".global interop_kernels_ptx\n"
    "interop_kernels_ptx: .incbin \"core/copy/kernels.ptx\"\n"
    ".byte 0\n"
    ".popsection");
extern "C" const char interop_kernels_ptx[];

namespace interop {
namespace {

enum Family { direct, fill, tiled, families };
constexpr int units = 5;

struct Kernels {
    CUfunction functions[families][units], runs;
};

std::mutex mutex;
auto& by_context = *new std::unordered_map<const Context*, Kernels>;  // never taken out

const Kernels* find_kernels(const Context& context) {
    Lock lock(mutex);
    const auto found = by_context.find(&context);
    return found == by_context.end() ? nullptr : &found->second;
}

// All at once, since loading one can wait for the work that is running.
const Kernels& kernels_in(const Context& context) {
    if (const Kernels* loaded = find_kernels(context)) return *loaded;
    RelaxedCapture relaxed;
    CUmodule module;
    CU_BLOCKING(cuModuleLoadData, &module, interop_kernels_ptx);
    Kernels kernels;
    const char* names[] = {"direct_", "fill_", "tiled_"};
    for (int family = 0; family < families; ++family) {
        for (int unit = 0; unit < units; ++unit) {
            const std::string name = names[family] + std::to_string(1 << unit);
            CU_BLOCKING(cuModuleGetFunction, &kernels.functions[family][unit], module,
                        name.c_str());
        }
    }
    CU_BLOCKING(cuModuleGetFunction, &kernels.runs, module, "runs");
    Lock lock(mutex);
    return by_context.try_emplace(&context, kernels).first->second;
}

void foretell(Sight sight, const Job& job, const char* first, int64_t Axis::* stride) {
    if (!observer.load(std::memory_order_relaxed)) return;
    int64_t low = 0, high = job.unit, bytes = job.unit;
    for (const Axis& axis : job.axes) {
        (axis.*stride < 0 ? low : high) += (axis.length - 1) * axis.*stride;
        bytes *= axis.*stride ? axis.length : 1;
    }
    observe(sight, first + low, high - low, bytes < high - low);
}

void launch(Family family, const Job& job, unsigned blocks, unsigned shared_bytes, void* arguments,
            const Stream& stream) {
    const CUfunction function =
        kernels_in(stream.context).functions[family][__builtin_ctz(job.unit)];
    foretell(Sight::will_write, job, job.to, &Axis::to);
    if (family != fill) foretell(Sight::will_read, job, job.from, &Axis::from);
    // It blocks while the stream's queue is full.
    CU_BLOCKING(cuLaunchKernel, function, blocks, 1, 1, kernel::threads, 1, 1, shared_bytes,
                stream.handle, &arguments, nullptr);
}

unsigned blocks_for(const Job& job, int batch) {
    const int64_t each = kernel::threads * batch;
    return (job.elements() + each - 1) / each;
}

}  // namespace

bool kernels_are_loaded(const Context& context) { return find_kernels(context); }

void launch_copy(char* to, const char* from, const Plan& plan, const Stream& stream) {
    Job(to, from, plan).for_each_part([&](const Job& part) {
        if (std::optional<Tiling> tiling = plan_tiles(part))
            return launch(tiled, part, tiling->blocks, tiling->shared_bytes, &tiling->arguments,
                          stream);
        kernel::Direct job = part.direct();
        launch(direct, part, blocks_for(part, kernel::direct_batch(part.unit)), 0, &job, stream);
    });
}

void launch_runs(const std::vector<kernel::Runs::Run>& runs, const Stream& stream) {
    const CUfunction function = kernels_in(stream.context).runs;
    for (size_t next = 0; next < runs.size();) {
        kernel::Runs job{};
        unsigned blocks = 0;
        for (; next < runs.size() && job.count < kernel::max_runs; ++next) {
            kernel::Runs::Run& run = job.run[job.count++] = runs[next];
            run.first_block = blocks;
            blocks += (run.bytes + kernel::run_block_bytes - 1) / kernel::run_block_bytes;
            observe(Sight::will_write, run.to, run.bytes);
        }
        for (int index = 0; index < job.count; ++index)
            observe(Sight::will_read, job.run[index].from, job.run[index].bytes);
        void* arguments = &job;
        CU_BLOCKING(cuLaunchKernel, function, blocks, 1, 1, kernel::threads, 1, 1, 0, stream.handle,
                    &arguments, nullptr);
    }
}

// A copy from the element, which travels with the launch. A very long one takes several.
void launch_fill(char* to, const Layout& layout, const char* element, const Stream& stream) {
    const int64_t itemsize = layout.dtype->itemsize;
    Layout repeated = layout;
    std::fill(repeated.strides.begin(), repeated.strides.end(), 0);
    Plan plan(layout, repeated);
    for (int64_t start = 0; start < itemsize; start += kernel::max_pattern) {
        kernel::Fill job{};
        plan.run = std::min<int64_t>(itemsize - start, kernel::max_pattern);
        std::memcpy(job.pattern, element + start, plan.run);
        Job(to + start, job.pattern, plan).for_each_part([&](const Job& part) {
            kernel::Fill one = job;
            one.walk = part.direct();
            std::memcpy(one.pattern, part.from, job.pattern + kernel::max_pattern - part.from);
            launch(fill, part, blocks_for(part, kernel::fill_batch(part.unit)), 0, &one, stream);
        });
    }
}

}  // namespace interop
