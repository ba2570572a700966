"""Correct programs, on which the checker must be silent: ordinary.py NAME"""

import sys


def _tiny_gpt():
    import transformers

    config = transformers.GPT2Config(vocab_size=256, n_layer=2, n_head=4, n_embd=128)
    return transformers.GPT2LMHeadModel(config).cuda()


def _mlp():
    from torch import nn

    return nn.Sequential(nn.Linear(256, 512), nn.LayerNorm(512), nn.GELU(), nn.Linear(512, 256))


def _batches():
    import torch

    data = torch.utils.data.TensorDataset(torch.randn(1024, 256), torch.randn(1024, 256))
    return torch.utils.data.DataLoader(data, 64, num_workers=2, pin_memory=True)


def transformers_training_and_generate():
    import torch

    model = _tiny_gpt()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for length in range(20, 60, 4):
        tokens = torch.randint(256, (8, length), device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            model(tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    for options in ({"do_sample": True}, {"num_beams": 2}):
        model.eval().generate(tokens, max_new_tokens=12, pad_token_id=0, **options)


def lightning_with_a_pinned_loader():
    import lightning
    import torch
    from lightning.fabric.plugins.environments import LightningEnvironment

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = _mlp()

        def training_step(self, batch):
            return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    environment = LightningEnvironment()  # or it would start MPI to look for a cluster
    trainer = lightning.Trainer(max_epochs=2, precision="16-mixed", plugins=environment, **options)
    trainer.fit(Module(), _batches())


def ddp():
    """Under torchrun. NCCL refuses two ranks on one GPU, so there it is Gloo."""
    import os

    import torch

    torch.distributed.init_process_group("nccl" if os.environ["WORLD_SIZE"] == "1" else "gloo")
    model = torch.nn.parallel.DistributedDataParallel(_mlp().cuda(), [0], bucket_cap_mb=0.25)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(12):
        loss = model(torch.randn(64, 256, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.distributed.all_reduce(loss.detach())
    torch.distributed.destroy_process_group()


def compiled_with_graphs():
    import torch

    model = _mlp().cuda()
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(8):
        optimizer.zero_grad()
        compiled(torch.randn(64, 256, device="cuda")).square().mean().backward()
        optimizer.step()
    assert torch._inductor.cudagraph_trees.get_manager(0, False).roots


def torch_on_several_streams():
    """Where a stale word in a kernel's parameters would pass for a race."""
    import torch

    main, upload = torch.cuda.current_stream(), torch.cuda.Stream()
    streams = [torch.cuda.Stream() for _ in range(2)]
    conv = torch.nn.Sequential(torch.nn.Conv1d(1, 4, 3), torch.nn.BatchNorm1d(4))
    models = [_mlp().cuda(), conv.cuda()]
    optimizers = [torch.optim.AdamW(model.parameters()) for model in models]
    halves = torch.zeros(2, 64, device="cuda")
    for x, _ in _batches():
        with torch.cuda.stream(upload):
            x = (x.cuda(non_blocking=True) - 1).t().contiguous().t()[:, None]
        for stream, model, optimizer, half in zip(streams, models, optimizers, halves, strict=True):
            stream.wait_stream(upload)
            stream.wait_stream(main)
            x.record_stream(stream)
            with torch.cuda.stream(stream):
                loss = model(x).sort().values.square().flatten(1).mean(1)
                half += loss.detach()
                loss.sum().backward()
                optimizer.step()
                optimizer.zero_grad()
    torch.cuda.synchronize()


def cupy_fft_and_sparse():
    import cupy
    import cupyx.scipy.sparse as sparse
    import cupyx.scipy.sparse.linalg as solvers

    for stream in (cupy.cuda.Stream.null, *(cupy.cuda.Stream(non_blocking=True) for _ in "ab")):
        cupy.fft.config.get_plan_cache().clear()  # a plan's scratch memory serves one stream
        with stream:
            image = cupy.random.default_rng(0).random((256, 300), "float32")
            cupy.fft.irfft2(cupy.fft.rfft2(image) * 2)
            cupy.fft.ifft(cupy.fft.fft(image.ravel()[:1009]))
            matrix = sparse.csr_matrix(image[:, :256] * (image[:, :256] > 0.9))
            matrix = (matrix @ matrix.T + sparse.identity(256, "float32")).tocsr()
            solvers.cg(matrix, image[0, :256], maxiter=5)
            cupy.sort(matrix @ image @ image.T)


def jax_training():
    import jax
    import jax.numpy as jnp
    import numpy

    def loss(weights, x):
        for weight in weights:
            x = jnp.tanh(x @ weight)
        return x.var()

    @jax.jit(donate_argnums=0)
    def step(weights, x):
        return [w - 0.1 * g for w, g in zip(weights, jax.grad(loss)(weights, x), strict=True)]

    weights = [jnp.eye(128) * k for k in range(1, 5)]
    for turn in range(20):
        weights = step(weights, numpy.full((64, 128), turn, "float32"))
        if turn % 5 == 0:
            numpy.asarray(weights[0][0])


def cudnn_on_its_own_streams():
    import torch
    import torchvision

    images = torch.randn(8, 3, 64, 64, device="cuda")
    for torch.backends.cudnn.benchmark in (False, True):
        torchvision.models.resnet18().cuda()(images).sum().backward()
    torch.nn.BatchNorm2d(3).cuda()(images).sum().backward()
    for cell in (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN):
        cell(64, 32, 2, bidirectional=True).cuda()(images[:, 0])[0].sum().backward()


def graphs_with_dropout():
    import torch

    x, graphs = torch.ones(4096, device="cuda"), [torch.cuda.CUDAGraph() for _ in range(2)]
    pool = torch.cuda.graph_pool_handle()
    for graph in graphs:
        with torch.cuda.graph(graph, pool=pool):
            torch.nn.functional.dropout(x * 2)
    model = torch.cuda.make_graphed_callables(_mlp().cuda(), (x.view(16, 256),))
    for _ in range(20):
        [graph.replay() for graph in graphs]
        model(x.view(16, 256)).sum().backward()


def a_million_launches():
    import psutil
    import torch

    sizes = []
    side, x = torch.cuda.Stream(), torch.ones(4096, device="cuda")
    for _ in range(11):
        for turn in range(25_000):
            y = x[: turn % 4000 + 1].neg().neg_().neg().neg_()
            if turn % 100 == 0:
                side.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(side):
                    y.sum()
                y.record_stream(side)
        sizes.append(psutil.Process().memory_info().rss)
    print(sizes[-1] - sizes[0])


def compiled_graphs_with_ever_new_weights():
    """torch records again for each new address, replays for an old one, and at last gives up."""
    import torch
    from torch._inductor import config

    config.triton.cudagraph_unexpected_rerecord_limit = 4
    step = torch.compile(lambda x, weight: (x @ weight).relu(), mode="reduce-overhead")
    x, kept = torch.ones(64, 64, device="cuda"), []
    for turn in range(24):
        weight = torch.nn.Parameter(torch.full((64, 64), float(turn), device="cuda"))
        with torch.no_grad():
            assert step(x, weight).max().item() == 64 * turn
        if turn % 3 == 2:
            kept.append(weight)
        del weight


def jax_computes_on_the_host():
    import jax
    from jax.experimental.compute_on import compute_on

    on_host = compute_on(
        lambda x: x * 2, compute_type="device_host", out_memory_spaces=jax.memory.Space.Device
    )
    step = jax.jit(lambda x: on_host(x + 1) / 2)
    x = jax.numpy.zeros(1 << 16)
    for _ in range(40):
        x = step(x)
    assert (x == 40).all()
    # XLA downloads each step's input on one stream while it sums it on another.
    loop = jax.jit(lambda x: jax.lax.scan(lambda x, _: (on_host(x) / 2, x.sum()), x, length=5))
    assert (loop(jax.numpy.ones(1 << 20))[1] == 1 << 20).all()


def a_torch_module_as_diffraxs_vector_field():
    import diffrax
    import jax
    import torch

    import interop

    module = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()).cuda()
    field = interop.bridge(module.requires_grad_(False), "torch")
    term = diffrax.ODETerm(lambda _t, y, _: field(y))

    def loss(start):
        return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.1, start).ys.sum()

    for function in (loss, jax.grad(loss)):
        assert jax.numpy.isfinite(function(jax.numpy.ones((4, 8)))).all()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
