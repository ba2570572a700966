"""Trains stock models for three steps through bridge(), and in their own library.

stock_models.py MODEL. For each way of calling, it prints how far the weights' changes are from the
library's own, or the error. It uses the GPU if there is one.
"""

import copy
import functools
import random
import sys

import jax
import numpy
import torch

import interop

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RATE, STEPS = 0.01, 3
SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "intermediate_size": 48,
}
torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True
jax.config.update("jax_default_matmul_precision", "highest")


def seed():
    random.seed(0), numpy.random.seed(0), torch.manual_seed(0)


def from_transformers(model, config, batch, **options):
    import transformers

    made = getattr(transformers, model)(getattr(transformers, config)(**options))
    return made, batch, lambda call, batch: call((), batch).loss


def text(model, config, **options):
    ids = torch.randint(1, 50, (4, 12))
    return from_transformers(
        model, config, {"input_ids": ids, "labels": ids}, vocab_size=50, **options
    )


def from_timm(name, **options):
    import timm

    batch = {"x": torch.randn(8, 3, 64, 64), "labels": torch.arange(8)}

    def loss(call, batch):
        return torch.nn.functional.cross_entropy(call((batch["x"],), {}), batch["labels"])

    return timm.create_model(name, num_classes=8, drop_path_rate=0.2, **options), batch, loss


IN_TORCH = {
    "wav2vec2": lambda: from_transformers(
        "Wav2Vec2ForSequenceClassification",
        "Wav2Vec2Config",
        {"input_values": torch.randn(2, 16000), "labels": torch.arange(2)},
        conv_dim=[16] * 7,
        layerdrop=0.4,
        **SMALL,
    ),
    "bert": lambda: text("BertForMaskedLM", "BertConfig", **SMALL),
    "gpt2": lambda: text("GPT2LMHeadModel", "GPT2Config", n_embd=32, n_layer=2, n_head=2),
    "llama": lambda: text("LlamaForCausalLM", "LlamaConfig", attention_dropout=0.1, **SMALL),
    "t5": lambda: text(
        "T5ForConditionalGeneration",
        "T5Config",
        d_model=32,
        d_ff=48,
        num_layers=2,
        decoder_start_token_id=0,
    ),
    "resnet18": lambda: from_timm("resnet18"),
    "efficientnet": lambda: from_timm("efficientnet_b0", drop_rate=0.2),
    "vit": lambda: from_timm("vit_tiny_patch16_224", img_size=64, depth=3),
}


def train_in_torch(model, batch, loss):
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss(lambda args, keywords: model(*args, **keywords), batch).backward()
        optimizer.step()
    return dict(model.named_parameters())


def train_from_jax(model, batch, loss, jit):
    def total(weights, batch):
        return loss(functools.partial(torch.func.functional_call, model, weights), batch)

    weights, batch = interop.convert((dict(model.named_parameters()), batch), "jax")
    slope = jit(jax.grad(interop.bridge(total, "torch", example=(None, batch))))
    for _ in range(STEPS):
        weights = jax.tree.map(lambda w, g: w - RATE * g, weights, slope(weights, batch))
    return jax.block_until_ready(weights)


def torch_trainers(name):
    model, batch, loss = IN_TORCH[name]()
    model, batch = model.to(DEVICE).train(), interop.convert(batch, "torch", device=DEVICE)
    return dict(model.named_parameters()), {
        "own": lambda: train_in_torch(copy.deepcopy(model), batch, loss),
        "eagerly": lambda: train_from_jax(copy.deepcopy(model), batch, loss, lambda f: f),
        "under jax.jit": lambda: train_from_jax(copy.deepcopy(model), batch, loss, jax.jit),
    }


def from_nnx(make):
    from flax import nnx

    graph, weights, rest = nnx.split(make(nnx, nnx.Rngs(0)), nnx.Param, ...)
    (weights, of_weights), (rest, of_rest) = jax.tree.flatten(weights), jax.tree.flatten(rest)

    def loss(weights, rest, x):
        model = nnx.merge(graph, of_weights.unflatten(weights), of_rest.unflatten(rest), copy=True)
        return (model(x) ** 3).mean(), jax.tree.leaves(nnx.split(model, nnx.Param, ...)[2])

    return loss, weights, rest


def from_diffrax():
    import diffrax

    def loss(weights, rest, x):
        term = diffrax.ODETerm(lambda _, y, w: jax.numpy.tanh(y @ w))
        control = diffrax.PIDController(1e-5, 1e-6)
        ends = diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0, 1, 0.1, x, *weights, stepsize_controller=control
        )
        return (ends.ys**2).mean(), rest

    return loss, [jax.random.normal(jax.random.key(0), (8, 8))], []


IN_JAX = {
    "nnx-mlp": lambda: from_nnx(
        lambda nnx, rngs: nnx.Sequential(
            nnx.Linear(8, 16, rngs=rngs),
            nnx.BatchNorm(16, rngs=rngs),
            nnx.Dropout(0.3, rngs=rngs),
            nnx.Linear(16, 2, rngs=rngs),
        )
    ),
    "nnx-attention": lambda: from_nnx(
        lambda nnx, rngs: nnx.MultiHeadAttention(
            2, 8, dropout_rate=0.2, deterministic=False, decode=False, rngs=rngs
        )
    ),
    "nnx-lstm": lambda: from_nnx(
        lambda nnx, rngs: nnx.RNN(nnx.LSTMCell(8, 8, rngs=rngs), rngs=rngs)
    ),
    "diffrax": from_diffrax,
}


def train_in_jax(loss, weights, rest, x):
    for _ in range(STEPS):
        slopes, rest = jax.grad(loss, has_aux=True)(weights, rest, x)
        weights = jax.tree.map(lambda w, g: w - RATE * g, weights, slopes)
    return dict(enumerate(weights))


def train_from_torch(bridged, weights, rest, x):
    keyless = [jax.random.key_data(a) if "key" in str(a.dtype) else a for a in rest]
    weights, rest, x = interop.convert((weights, keyless, x), "torch")
    optimizer = torch.optim.SGD([each.requires_grad_() for each in weights], RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        total, rest = bridged(weights, [each.detach() for each in rest], x)
        total.backward()
        optimizer.step()
    return dict(enumerate(weights))


def jax_trainers(name):
    loss, *state = *IN_JAX[name](), jax.random.normal(jax.random.key(1), (4, 5, 8))
    plain, jitted = interop.bridge(loss, "jax"), interop.bridge(jax.jit(loss), "jax")
    ways = {
        "eagerly": plain,
        "with jax.jit": jitted,
        "under torch.compile": torch.compile(lambda *given: plain(*given), backend="aot_eager"),
        "with both": torch.compile(lambda *given: jitted(*given), backend="aot_eager"),
    }
    trainers = {way: functools.partial(train_from_torch, f, *state) for way, f in ways.items()}
    return dict(enumerate(state[0])), {
        "own": functools.partial(train_in_jax, loss, *state)
    } | trainers


def flat(weights):
    arrays = interop.convert(weights, "numpy")
    return numpy.concatenate([arrays[key].ravel() for key in sorted(arrays)])


def main(name):
    seed()
    start, trainers = (torch_trainers if name in IN_TORCH else jax_trainers)(name)
    seed()
    own = flat(trainers.pop("own")())
    for way, train in trainers.items():
        seed()
        try:
            gap = numpy.linalg.norm(flat(train()) - own) / numpy.linalg.norm(own - flat(start))
            print(f"{name}, {way}: {'agrees' if gap < 0.01 else 'differs'} ({gap:.0e})")
        except Exception as error:
            print(f"{name}, {way}: raises {str(error)[-300:]!r}")


if __name__ == "__main__":
    main(sys.argv[1])
