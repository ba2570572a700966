"""Races rebuilt from public reports on GitHub, each with its twin. support/racing.py runs them.

The set is model-labelled. Each keeps its report's streams, missing wait and remedy, in small.
"""

import cupy
import numpy
import torch
import triton
import triton.language as tl
from numba import cuda as numba
from support import cuda, racing
from support.racing import GRID, N, hold, other, program, side, stream

main, on = torch.cuda.default_stream(), torch.cuda.stream
comm = cuda.independent(torch.cuda.Stream, 1, side)
scale_kernel = cupy.RawKernel(
    """extern "C" __global__ void scale(float* out, const float* in, float by, int n) {
        const int i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i < n) out[i] = in[i] * by;
    }""",
    "scale",
)


def settled(array):
    torch.cuda.synchronize()
    return array


def data():
    return settled(torch.full((N,), float(racing.value), device="cuda"))


def zeros():
    return settled(torch.zeros(N, device="cuda"))


def pinned(value):
    return torch.full((N,), float(value)).pin_memory()


def cupy_pair():
    return settled((cupy.full(N, racing.value, "float32"), cupy.zeros(N, "float32")))


def scale(target, source):
    scale_kernel(GRID[:1], GRID[1:], (target, source, numpy.float32(1), numpy.int32(N)))


def pinned_numpy(size=N):
    array = numpy.frombuffer(cupy.cuda.alloc_pinned_memory(4 * size), "float32", size)
    array[:] = 0
    return array


@numba.jit
def numba_copy(target, source):
    target[numba.grid(1)] = source[numba.grid(1)]


@triton.jit
def triton_double(target, source, n):
    index = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(target + index, tl.load(source + index, index < n) * 2, index < n)


class Passing(torch.autograd.Function):
    """Its backward runs on the stream of its forward, and holds that."""

    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        hold(torch.cuda.current_stream())
        return gradient


# A reader does not wait for the writer.


@program
def a_reduction_ignores_the_current_stream(fixed):
    """pytorch/pytorch#2702"""
    matrix, step = zeros(), data()
    with on(side):
        hold(side)
        matrix += step  # first
        with on(side if fixed else main):
            return matrix.sum()  # then: unordered access


@program
def a_matmul_does_not_wait_for_the_upload(fixed):
    """ROCm/pytorch#3194"""
    source, weight, identity = pinned(racing.value), zeros(), settled(torch.eye(256).cuda())
    with on(side):
        hold(side)
        weight.copy_(source, non_blocking=True)  # first
    if fixed:
        main.wait_stream(side)
    return settled(weight.view(256, 256) @ identity)  # then: unordered access


@program
def a_test_moves_to_a_new_stream(fixed):
    """pytorch/pytorch#82050"""
    hold(main)
    x = torch.full((N,), float(racing.value), device="cuda")  # first
    if fixed:
        torch.cuda.synchronize()
    with on(side):
        return settled(x.relu())  # then: unordered access


@program
def a_side_matmul_on_new_inputs(fixed):
    """pytorch/pytorch#192141"""
    identity = settled(torch.eye(256, device="cuda"))
    hold(main)
    x = torch.full((256, 256), float(racing.value), device="cuda")  # first
    if fixed:
        side.wait_stream(main)
    with on(side):
        return settled(x @ identity)  # then: unordered access


@program
def a_callback_works_on_a_stream_of_its_own(fixed):
    """spcl/dace#2456"""
    source, staged = cupy_pair()

    def callback(array):
        return array + 0  # then: unordered access

    with cupy.cuda.Stream.null if fixed else stream:
        hold(cupy.cuda.get_current_stream().ptr)
        staged.data.copy_from_async(source.data, source.nbytes)  # first
    return settled(callback(staged))


@program
def a_sort_on_a_non_blocking_stream(fixed):
    """sony/nnabla-ext-cuda#188"""
    source, keys = data(), zeros()
    hold(main)
    torch.abs(source, out=keys)  # first
    with on(main if fixed else side):
        return settled(keys.sort().values)  # then: unordered access


@program
def cublas_is_left_on_the_default_stream(fixed):
    """paiml/aprender#2251"""
    (source, normed), identity = cupy_pair(), settled(cupy.eye(256, dtype="float32"))
    with stream:
        hold(stream)
        scale(normed, source)  # first
    with stream if fixed else cupy.cuda.Stream.null:
        return settled(normed.reshape(256, 256) @ identity)  # then: unordered access


@program
def a_gradient_hook_waits_for_the_wrong_stream(fixed):
    """deepspeedai/DeepSpeed#7898"""
    weight, x, bucket = zeros().requires_grad_(), data(), zeros()

    def to_bucket(parameter):
        comm.wait_stream(torch.cuda.current_stream() if fixed else main)
        with on(comm):
            bucket.copy_(parameter.grad)  # then: unordered access

    with on(side):
        weight.register_post_accumulate_grad_hook(to_bucket)
        Passing.apply(weight * x).sum().backward()  # first
    return settled(bucket)


@program
def a_layout_is_read_before_its_mask(fixed):
    """pytorch/torchtitan#3413"""
    chosen, mask = zeros(), settled(zeros() == 0)
    hold(main)
    chosen = chosen.masked_fill(mask, racing.value)  # first
    if fixed:
        comm.wait_stream(main)
    with on(comm):
        return settled(chosen.long().sum())  # then: unordered access


@program
def a_hook_scales_on_the_stream_that_made_it(fixed):
    """NVIDIA/Megatron-LM#3670"""
    weight, x = zeros().requires_grad_(), settled(data() / 2)

    def scale_and_reduce(parameter):
        with on(side):
            side.wait_stream(main)
            hold(side)
            parameter.grad.mul_(2)  # first
        comm.wait_stream(side if fixed else main)
        with on(comm):
            reduced.append(parameter.grad.clone())  # then: unordered access

    reduced = []
    weight.register_post_accumulate_grad_hook(scale_and_reduce)
    (weight * x).sum().backward()
    return settled(reduced[0])


@program
def a_model_is_set_up_on_a_side_stream(fixed):
    """NVIDIA-NeMo/Megatron-Bridge#1706"""
    layer = torch.nn.Linear(256, 256, bias=False, device="cuda")
    layer.weight.data, flat = data().view(256, 256), zeros()
    identity, old = settled(torch.eye(256, device="cuda")), layer.weight.data
    with on(side):
        hold(side)
        flat.view(256, 256).copy_(old)  # first
        layer.weight.data = flat.view(256, 256)
    if fixed:
        main.wait_stream(side)
    return settled(layer(identity).detach())  # then: unordered access


@program
def the_last_step_of_a_backward_pass_is_on_the_default_stream(fixed):
    """pytorch/pytorch#37944"""
    bucket, gradient, reduced = zeros(), zeros(), data()

    def finish():
        with on(side if fixed else main):
            gradient.copy_(bucket)  # then: unordered access

    with on(side):
        hold(side)
        torch.div(reduced, 1, out=bucket)  # first
        finish()
    return settled(gradient)


@program
def a_blocking_download_knows_no_side_stream(fixed):
    """flagos-ai/Torch-FL#62"""
    shard, reduced = zeros(), data()
    with on(side):
        hold(side)
        shard.add_(reduced)  # first
    if fixed:
        side.synchronize()
    return settled(shard.cpu())  # then: unordered access


@program
def a_kernel_defaults_to_stream_zero(fixed):
    """NVIDIA/cudnn-frontend#483"""
    half, staged, result = settled(data() / 2), zeros(), zeros()
    with on(side):
        hold(side)
        staged.copy_(half)  # first
        with on(side if fixed else main):
            triton_double[GRID[:1]](result, staged, N)  # then: unordered access
    return settled(result)


@program
def a_scan_is_not_given_the_stream(fixed):
    """NVIDIA/raft#1094"""
    source, weights = cupy_pair()
    with stream:
        hold(stream)
        cupy.abs(source, out=weights)  # first
    with stream if fixed else cupy.cuda.Stream.null:
        return settled(cupy.cumsum(weights))[-1]  # then: unordered access


@program
def inputs_are_prepared_on_the_null_stream(fixed):
    """ashfaq1701/tempest#70"""
    walks, starts = cupy_pair()
    hold(1)
    starts.fill(racing.value)  # first
    if fixed:
        cupy.cuda.Stream.null.synchronize()
    with stream:
        scale(walks, starts)  # then: unordered access
    return settled(walks)


@program
def a_cache_is_saved_before_the_forward_pass_wrote_it(fixed):
    """sgl-project/sglang#20611"""
    cache, keys, saved = zeros().view(256, 256), data().view(256, 256), pinned(0)
    rows = settled(torch.arange(256, device="cuda"))
    with on(side):
        hold(side)
        cache[rows] = keys  # first
    if fixed:
        comm.wait_stream(side)
    with on(comm):
        saved.copy_(cache.view(N), non_blocking=True)  # then: unordered access
    return settled(saved)


@program
def a_decoders_frame_is_cast_too_soon(fixed):
    """paninski-lab/lightning-pose#498"""
    source, frame = cupy_pair()
    images = torch.from_dlpack(frame)
    with stream:
        hold(stream)
        scale(frame, source)  # first
    if fixed:
        torch.cuda.synchronize()
    return settled(images.double())  # then: unordered access


@program
def dlpack_is_given_another_streams_number(fixed):
    """pytorch/pytorch#67618"""
    source, array = cupy_pair()
    with stream:
        hold(stream)
        array += source  # first
        capsule = array.__dlpack__(stream=1 if fixed else other.ptr)
    return settled(torch.from_dlpack(capsule) * 1)  # then: unordered access


# A writer does not wait for an earlier use.


@program
def a_prefetch_slot_is_refilled_under_its_copy(fixed):
    """BVLC/caffe#2998"""
    slot, top, following = data(), zeros(), pinned(7)
    hold(main)
    top.copy_(slot)  # first
    if fixed:
        main.synchronize()
    with on(side):
        slot.copy_(following, non_blocking=True)  # then: unordered access
    return settled(top)


@program
def a_deterministic_fill_lands_on_the_result(fixed):
    """deepseek-ai/DeepEP#589"""
    source = data()
    hold(main)
    torch.use_deterministic_algorithms(True)
    combined = torch.empty(N, device="cuda")  # first
    torch.use_deterministic_algorithms(False)
    if fixed:
        comm.wait_stream(main)
    with on(comm):
        combined.copy_(source)  # then: unordered access
    return settled(combined)


@program
def lengths_are_advanced_under_the_forward_pass(fixed):
    """sgl-project/sglang#1712"""
    lengths = data()
    given = settled(lengths.clone() if fixed else lengths)
    with on(side):
        hold(side)
        used = given.clamp(min=0)  # first
    lengths.add_(1)  # then: unordered access
    return settled(used)


@program
def a_mapping_is_rewritten_under_the_forward_pass(fixed):
    """sgl-project/sglang#26380"""
    mapping, slots, freed = data(), settled(torch.arange(N, device="cuda")), zeros()
    with on(side):
        hold(side)
        used = mapping[slots]  # first
    if fixed:
        comm.wait_stream(side)
    with on(comm):
        mapping[slots] = freed  # then: unordered access
    return settled(used)


@program
def a_shared_prefix_is_loaded_while_it_is_stored(fixed):
    """LMCache/LMCache#2706"""
    cache, loaded = data().view(256, 256), zeros().view(256, 256)
    blocks = settled(torch.arange(256, device="cuda"))
    with on(side):
        hold(side)
        stored = cache.index_select(0, blocks)  # first
    with on(comm):
        if not fixed:
            cache.index_copy_(0, blocks, loaded)  # then: unordered access
    return settled(stored)


@program
def a_double_buffer_comes_round_too_soon(fixed):
    """deepspeedai/DeepSpeed#5545"""
    buckets, gradients, reduced, done = [zeros(), zeros()], [data(), zeros(), zeros()], [], {}
    for turn, gradient in enumerate(gradients):
        if fixed and turn % 2 in done:
            main.wait_event(done[turn % 2])
        buckets[turn % 2].copy_(gradient)  # then: unordered access
        comm.wait_stream(main)
        with on(comm):
            hold(comm)
            reduced.append(buckets[turn % 2].div(1))  # first
            done[turn % 2] = comm.record_event()
    return settled(reduced[0])


@program
def two_launches_share_their_argument_buffer(fixed):
    """Genesis-Embodied-AI/quadrants#649"""
    (arguments, result), (spare, following) = cupy_pair(), cupy_pair()
    with stream:
        hold(stream)
        scale(result, arguments)  # first
    with other:
        target = spare if fixed else arguments
        target.data.copy_from_async(following.data, target.nbytes)  # then: unordered access
    return settled(result)


# The host does not wait.


@program
def a_product_is_used_before_its_download(fixed):
    """1bit-MONSTER/1bit-MONSTER#648"""
    (source, _), y = cupy_pair(), pinned_numpy()
    with stream:
        hold(stream)
        source.get(out=y, blocking=False)  # first
    if fixed:
        stream.synchronize()
    return settled(y * 1)  # then: host access


@program
def logits_are_reordered_before_their_download(fixed):
    """ggml-org/llama.cpp#18310"""
    logits, host, order = data(), pinned(0), torch.arange(N).flip(0)
    hold(main)
    host.copy_(logits, non_blocking=True)  # first
    if fixed:
        main.synchronize()
    return settled(host[order])  # then: host access


@program
def a_count_is_read_before_its_download(fixed):
    """NVIDIA/cuCollections#755"""
    counter, count = settled(cupy.full(1, N * racing.value, "float32")), pinned_numpy(1)
    hold(stream)
    counter.data.copy_to_host_async(count.ctypes.data, 4, stream)  # first
    if fixed:
        stream.synchronize()
    return settled(count[0])  # then: host access


@program
def a_count_is_returned_before_its_download(fixed):
    """NVIDIA-Merlin/HierarchicalKV#40"""
    erased = settled(data().sum())
    with on(side):
        hold(side)
        count = erased.to("cpu", non_blocking=True)  # first
    if fixed:
        side.synchronize()
    return settled(numpy.float32(count.item()))  # then: host access


@program
def a_matrix_is_used_before_its_download(fixed):
    """votca/xtp#391"""
    product, result = settled(numba.to_device(numpy.full(N, racing.value, "f4"))), pinned_numpy()
    hold(stream)
    product.copy_to_host(result, stream=numba.external_stream(stream.ptr))  # first
    if fixed:
        stream.synchronize()
    return settled(numpy.ones(256, "f4") @ result.reshape(256, 256))  # then: host access


@program
def results_in_mapped_memory_are_read_under_their_kernel(fixed):
    """Genoil/cpp-ethereum#2"""
    source, found = settled(numba.to_device(numpy.full(N, racing.value, "f4"))), mapped
    found[:] = 0
    hold(stream)
    numba_copy[(*GRID, numba.external_stream(stream.ptr))](found, source)  # first
    if fixed:
        stream.synchronize()
    return settled(numpy.array(found))  # then: host access


@program
def inputs_in_mapped_memory_are_written_under_their_kernel(fixed):
    """ggml-org/llama.cpp#27506"""
    result, inputs = settled(numba.to_device(numpy.zeros(N, "f4"))), mapped
    inputs[:] = racing.value
    hold(stream)
    numba_copy[(*GRID, numba.external_stream(stream.ptr))](result, inputs)  # first
    if fixed:
        stream.synchronize()
    inputs[:] = 7  # then: host access
    return settled(result)


@program
def a_model_is_moved_to_the_host_without_blocking(fixed):
    """invoke-ai/InvokeAI#6624"""
    layer = torch.nn.Linear(256, 256, bias=False)
    layer.weight.data = data().view(256, 256)
    hold(main)
    layer.to("cpu", non_blocking=not fixed)  # first
    return settled(layer.weight.detach().clone())  # then: host access


@program
def a_source_is_changed_under_its_upload(fixed):
    """pytorch/xla#5830"""
    source = pinned(racing.value)
    given = source.clone().pin_memory() if fixed else source
    hold(main)
    uploaded = given.to("cuda", non_blocking=True)  # first
    source.view(256, 256).diagonal().add_(1)  # then: host access
    return settled(uploaded)


@program
def token_counts_are_listed_before_their_download(fixed):
    """vllm-project/vllm-ascend#3372"""
    counts = settled(data().view(8, -1).sum(1))
    hold(main)
    host = counts.to("cpu", non_blocking=not fixed)  # first
    return settled(numpy.array(host.tolist()))  # then: host access


# Memory is freed under a reader.


@program
def an_output_is_dropped_under_its_download(fixed):
    """vllm-project/vllm#29623"""
    tokens = data()
    with on(side):
        hold(side)
        host = tokens.to("cpu", non_blocking=True)  # first
    kept = tokens if fixed else None
    del tokens
    following = torch.full((N,), 7.0, device="cuda")  # then: early reuse
    return settled((host, kept, following))[0]


@program
def a_reduced_gradient_is_dropped_under_its_offload(fixed):
    """pytorch/pytorch#180665"""
    with on(side):
        reduced = data()
    offloaded = pinned(0)
    with on(comm):
        hold(comm)
        offloaded.copy_(reduced, non_blocking=True)  # first
    if fixed:
        side.wait_event(comm.record_event())
    del reduced
    with on(side):
        torch.zeros(N, device="cuda")  # then: early reuse
    return settled(offloaded)


@program
def a_stashed_weight_loses_its_storage(fixed):
    """meta-pytorch/torchrec#4218"""
    weight, stash = data(), pinned(0)
    with on(side):
        hold(side)
        stash.copy_(weight, non_blocking=True)  # first
    if fixed:
        weight.record_stream(side)
    weight.untyped_storage().resize_(0)
    torch.full((N,), 7.0, device="cuda")  # then: early reuse
    return settled(stash)


@program
def a_message_is_dropped_while_it_is_sent(fixed):
    """pytorch/pytorch#58384"""
    received = zeros()

    def send(tensors):
        with on(comm):
            hold(comm)
            received.copy_(tensors[0])  # first
        if fixed:
            tensors[0].record_stream(comm)

    send([data()])
    torch.rand(N, device="cuda")  # then: early reuse
    return settled(received)


@program
def a_tensor_is_sent_by_address_on_cupys_stream(fixed):
    """ray-project/ray#57112"""
    received, tensor = zeros(), data()
    ends = received.data_ptr(), tensor.data_ptr()
    hold(stream)
    cupy.cuda.runtime.memcpyAsync(*ends, 4 * N, 3, stream.ptr)  # first
    if fixed:
        tensor.record_stream(torch.cuda.ExternalStream(stream.ptr))
    del tensor
    torch.zeros(N, device="cuda")  # then: early reuse
    return settled(received)


# JAX comes last, since it polls its streams from then on.


@program
def a_loaders_buffer_is_refilled_under_jaxs_copy(fixed):
    """NVIDIA/DALI#5617"""
    import jax
    import jax.numpy as jnp

    batch, gate = cupy_pair()
    shared = jnp.from_dlpack(batch).block_until_ready()
    (shared + shared).block_until_ready()  # compiling the sum would outlast the latch
    busy = jnp.ones((4096, 4096))
    for _ in range(40):  # a training step
        busy = busy @ busy * 0
    with other:  # JAX's stream is not ours to hold, but it waits for what it imports
        hold(other)
        zero = jnp.from_dlpack(gate)
    copied = shared + zero  # first
    if fixed:
        jax.block_until_ready(copied)
    with stream:
        batch.fill(7)  # then: unordered access
    return settled(copied.block_until_ready())


if __name__ == "__main__":
    mapped = numba.mapped_array(N, "float32")
    racing.main(second_value=2)
