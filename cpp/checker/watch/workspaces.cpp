// The scratch memory that cuBLAS and cuFFT are given. Their kernels have its address inside a
// struct, where we could not tell it from stale padding.
#include "checker/watch/shared_object.h"
#include "checker/watch/watch.h"

namespace check {
namespace {

using Pointer = void*;
int (*set_workspace)(Pointer handle, Pointer start, size_t bytes);
int (*set_work_area)(int plan, Pointer start);

void note_workspace(Pointer start, size_t bytes) {
    Operation* operation = current_operation();
    if (!operation) return;
    workspace_of(*operation) = {key_of(start), key_of(start) + bytes};
    if (const Watched engine; Block* block = engine->memory.block_at(key_of(start)))
        block->is_for_blas = !block->maybe_divided;
}

int note_and_set_workspace(Pointer handle, Pointer start, size_t bytes) {
    note_workspace(start, bytes);
    return set_workspace(handle, start, bytes);
}

// Thirteen pointers come before the workspace.
template <class... Operands>
struct Matmul {
    static inline int (*original)(Operands..., Pointer, size_t, CUstream);

    static int note_and_call(Operands... operands, Pointer start, size_t bytes, CUstream stream) {
        note_workspace(start, bytes);
        return original(operands..., start, bytes, stream);
    }
};
using LtMatmul = Matmul<Pointer, Pointer, Pointer, Pointer, Pointer, Pointer, Pointer, Pointer,
                        Pointer, Pointer, Pointer, Pointer, Pointer>;

int note_and_set_work_area(int plan, Pointer start) {
    if (const Watched engine; Block* block = engine->memory.block_at(key_of(start)))
        block->is_for_fft = !block->maybe_divided && block->range.begin == key_of(start);
    return set_work_area(plan, start);
}

}  // namespace

void watch_blas_workspaces(const std::string& path) {
    const SharedObject library(path);
    library.redirect("cublasSetWorkspace_v2", set_workspace, note_and_set_workspace);
    library.redirect("cublasLtMatmul", LtMatmul::original, LtMatmul::note_and_call);
}

void watch_fft_workspaces(const std::string& path) {
    SharedObject(path).redirect("cufftSetWorkArea", set_work_area, note_and_set_work_area);
}

}  // namespace check
