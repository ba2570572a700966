"""Other people's models and libraries, driven as their manuals say: stock.py GROUP

It prints the name of each workload that it has run. None has a race of its own.
"""

import contextlib
import functools
import sys

GROUPS = {}


def group(function):
    GROUPS[function.__name__] = function


def train_and_infer(model, loss_of, autocast=False):
    import torch

    model = model.cuda().train()
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler("cuda", enabled=autocast)
    for _ in range(2):
        with torch.autocast("cuda", enabled=autocast):
            loss = loss_of(model)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    with torch.inference_mode():
        loss_of(model.eval()).item()


def image_loss(size):
    import torch

    def loss_of(model):
        result = model(torch.randn(2, 3, size, size).pin_memory().cuda(non_blocking=True))
        return (result["out"] if isinstance(result, dict) else result).float().square().mean()

    return loss_of


def mlp():
    from torch import nn

    return nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.GELU(), nn.Linear(128, 64))


def mlp_loss(model):
    import torch

    return model(torch.randn(32, 64, device="cuda")).square().mean()


@group
def torchvision_models():
    from torchvision import models

    names = "resnet18 resnext50_32x4d densenet121 mobilenet_v3_small efficientnet_b0 convnext_tiny"
    names += " regnet_y_400mf shufflenet_v2_x0_5 squeezenet1_1 swin_t"
    for index, name in enumerate(names.split()):
        model = models.get_model(name, num_classes=10)
        yield name, functools.partial(train_and_infer, model, image_loss(64), index % 2 == 0)
    model = models.get_model("deeplabv3_mobilenet_v3_large", weights_backbone=None)
    yield "deeplabv3", functools.partial(train_and_infer, model, image_loss(64))

    def detect():
        import torch

        model = models.get_model("fasterrcnn_mobilenet_v3_large_320_fpn", weights_backbone=None)
        images = [torch.rand(3, 96, 96, device="cuda")] * 2
        boxes, labels = torch.tensor([[4.0, 4, 60, 60]]).cuda(), torch.tensor([1]).cuda()
        sum(model.cuda()(images, [{"boxes": boxes, "labels": labels}] * 2).values()).backward()
        model.eval()(images)

    yield "faster_rcnn", detect


@group
def timm_models():
    import timm
    import torch

    torch.backends.cudnn.benchmark = True
    names = "vit_tiny_patch16_224 deit_tiny_patch16_224 mixer_s32_224 mobilevit_xxs ghostnet_050"
    names += " nf_resnet26 poolformer_s12 repvgg_a0"
    for index, name in enumerate(names.split()):
        model = timm.create_model(name, num_classes=10).to(memory_format=torch.channels_last)
        loss_of = image_loss(224 if "224" in name else 64)
        yield name, functools.partial(train_and_infer, model, loss_of, index % 2 == 0)


@group
def transformers_models():
    import torch
    import transformers

    def run(kind, head, autocast, **sizes):
        config = transformers.AutoConfig.for_model(kind, vocab_size=256, pad_token_id=0, **sizes)
        config.bos_token_id = config.eos_token_id = config.decoder_start_token_id = 1
        model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
        tokens = torch.randint(2, 256, (2, 16), device="cuda")
        train_and_infer(model, lambda model: model(tokens, labels=tokens).loss, autocast)
        if model.can_generate():
            model.generate(tokens, max_new_tokens=4, do_sample=autocast)

    small = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    wide = small | {"intermediate_size": 128}
    grouped = wide | {"num_key_value_heads": 2}
    kinds = [(kind, "CausalLM", grouped) for kind in ("llama", "mistral", "qwen2", "mixtral")]
    kinds += [(kind, "CausalLM", small) for kind in ("gpt2", "bloom", "mamba")]
    kinds += [(kind, "MaskedLM", wide) for kind in ("bert", "roberta")]
    kinds += [("t5", "Seq2SeqLM", {"d_model": 64, "d_ff": 128, "num_layers": 2})]
    kinds += [("bart", "Seq2SeqLM", {"d_model": 64, "encoder_layers": 2, "decoder_layers": 2})]
    for index, (kind, head, sizes) in enumerate(kinds):
        yield kind, functools.partial(run, kind, head, index % 2 == 0, **sizes)


@group
def torch_compiled():
    import torch

    for mode in ("default", "reduce-overhead"):
        model = torch.compile(mlp(), mode=mode)
        yield f"compile, {mode}", functools.partial(train_and_infer, model, mlp_loss, True)


@group
def torch_distributed():
    import torch
    from torch import distributed
    from torch.distributed import fsdp

    torch.cuda.set_device(0)
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)

    def train(wrap):
        model = wrap(mlp().cuda())
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            mlp_loss(model).backward()
            optimizer.step()
            optimizer.zero_grad()

    def shard(model):
        for part in (model[0], model[3], model):
            fsdp.fully_shard(part)
        return model

    yield "DDP", functools.partial(train, torch.nn.parallel.DistributedDataParallel)
    yield "FSDP", functools.partial(train, fsdp.FullyShardedDataParallel)
    yield "fully_shard", functools.partial(train, shard)
    distributed.destroy_process_group()


@group
def torch_libraries():
    import torch
    from torch.utils import checkpoint, data

    def load(**options):
        rows = data.TensorDataset(torch.randn(256, 64))
        for (batch,) in data.DataLoader(rows, 32, shuffle=True, **options):
            batch.cuda(non_blocking=True).sum().item()

    def factorize():
        matrices = torch.randn(4, 96, 96, device="cuda")
        for a in (matrices, matrices[0]):
            square = a @ a.mT + torch.eye(96, device="cuda")
            for name in ("svd", "qr", "eigh", "cholesky", "inv", "slogdet", "matrix_exp"):
                getattr(torch.linalg, name)(square / 96)
            torch.linalg.solve(square, a), torch.linalg.lstsq(square, a)

    def transform():
        x = torch.randn(4, 1009, device="cuda", requires_grad=True)
        (torch.fft.irfft(torch.fft.rfft(x)).sum() + torch.fft.fft2(x).abs().sum()).backward()

    def sparse():
        a = torch.randn(128, 128, device="cuda").relu()
        for matrix in (a.to_sparse(), a.to_sparse_csr()):
            matrix @ a, (matrix @ matrix).to_dense()

    def recurrent():
        lstm = torch.nn.LSTM(16, 32, 2, dropout=0.1, bidirectional=True)
        x = torch.nn.utils.rnn.pack_sequence([torch.randn(n, 16).cuda() for n in (9, 5, 2)])
        train_and_infer(lstm, lambda model: model(x)[0].data.sum())

    def saved(context):
        model, x = mlp().cuda(), torch.randn(32, 64, device="cuda")
        with context:
            loss = checkpoint.checkpoint(model, model(x), use_reentrant=False).sum()
        loss.backward()

    yield "DataLoader", functools.partial(load, pin_memory=True)
    yield "DataLoader with workers", functools.partial(load, pin_memory=True, num_workers=2)
    yield "torch.linalg", factorize
    yield "torch.fft", transform
    yield "torch.sparse", sparse
    yield "packed LSTM", recurrent
    yield "checkpoint", functools.partial(saved, contextlib.nullcontext())
    yield "save_on_cpu", functools.partial(saved, torch.autograd.graph.save_on_cpu(True))


@group
def cupy_libraries():
    import cupy
    from cupyx.scipy import fft, linalg, ndimage, signal, sparse
    from cupyx.scipy.sparse import linalg as solvers

    def factorize(a):
        square = a @ a.T + cupy.eye(128)
        for name in ("svd", "qr", "eigh", "cholesky", "inv"):
            getattr(cupy.linalg, name)(square)
        linalg.lu_solve(linalg.lu_factor(square), a)

    def solve(a):
        matrix = sparse.csr_matrix(a * (a > 0.9))
        solvers.cg(matrix @ matrix.T + sparse.identity(128), a[0], maxiter=5)

    def run(work):
        cupy.fft.config.get_plan_cache().clear()  # a plan's scratch memory serves one stream
        with cupy.cuda.Stream(non_blocking=True) as stream:
            work(cupy.random.default_rng(0).random((128, 128)))
        stream.synchronize()

    works = {
        "cupy.linalg": factorize,
        "cupyx.scipy.fft": lambda a: (fft.dct(a), fft.ifft2(fft.fft2(a[:, :101]))),
        "cupyx.scipy.sparse": solve,
        "cupyx.scipy.ndimage": lambda a: ndimage.label(ndimage.gaussian_filter(a, 2) > 0.5),
        "cupyx.scipy.signal": lambda a: signal.fftconvolve(a, a[:9, :9]),
        "cupy's sorts": lambda a: (cupy.unique(a), cupy.histogram(a), a.cumsum().get()),
    }
    for name, work in works.items():
        yield name, functools.partial(run, work)


@group
def flax_models():
    import jax
    import numpy
    from flax import linen

    def train(model, *shape):
        x = numpy.ones(shape, "float32")
        weights = model.init(jax.random.key(0), x)
        gradient = jax.jit(jax.grad(lambda weights, x: model.apply(weights, x).var()))
        for _ in range(3):
            weights = jax.tree.map(lambda w, g: w - 0.1 * g, weights, gradient(weights, x))
        numpy.asarray(jax.jit(model.apply)(weights, x))

    convolution = linen.Sequential([linen.Conv(8, (3, 3)), linen.relu, linen.Dense(4)])
    yield "flax convolution", functools.partial(train, convolution, 2, 16, 16, 3)
    yield "flax attention", functools.partial(train, linen.MultiHeadAttention(2), 2, 8, 16)
    yield "flax LSTM", functools.partial(train, linen.RNN(linen.LSTMCell(16)), 2, 8, 16)


if __name__ == "__main__":
    for name, workload in GROUPS[sys.argv[1]]():
        workload()
        print(f"ran {name}", flush=True)
