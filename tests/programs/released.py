"""Released packages that have a race, driven as their manuals say: released.py NAME [mended]

It prints how many of its results are wrong.
"""

import sys

import torch

is_mended = "mended" in sys.argv


def transformers_offloaded_cache():
    import transformers

    if is_mended:
        prefetch = transformers.Cache.prefetch

        def wait_and_prefetch(cache, *args):
            cache.prefetch_stream.wait_stream(torch.accelerator.current_stream())
            prefetch(cache, *args)

        transformers.Cache.prefetch = wait_and_prefetch
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=3, **sizes)
    model = transformers.LlamaForCausalLM(config).cuda().eval()
    wrong = 0
    for _ in range(4):
        prompt = torch.randint(3, 256, (2, 32), device="cuda")
        options = {"max_new_tokens": 8, "min_new_tokens": 8, "pad_token_id": 0}
        expected = model.generate(prompt, **options)
        tokens = model.generate(prompt, cache_implementation="offloaded", **options)
        wrong += not torch.equal(tokens, expected)
    return wrong


def _wrong_batches(loader):
    """Each batch is full of its own number, and each step only queues work, as training does."""
    sums = []
    for batch, _ in loader:
        if is_mended:
            batch.record_stream(torch.cuda.current_stream())
        sums.append(batch.mean())
    return sum(round(total.item()) != number for number, total in enumerate(sums))


def _numbered_batches():
    images = torch.arange(16.0).repeat_interleave(8)[:, None, None, None].expand(-1, 3, 64, 64)
    rows = torch.utils.data.TensorDataset(images, torch.zeros(len(images)))
    return torch.utils.data.DataLoader(rows, 8, pin_memory=True)


def pyg_prefetch_loader():
    from torch_geometric.loader import PrefetchLoader

    return _wrong_batches(PrefetchLoader(_numbered_batches(), "cuda"))


def timm_prefetch_loader():
    from timm.data.loader import PrefetchLoader

    return _wrong_batches(PrefetchLoader(_numbered_batches(), mean=(0,) * 3, std=(1 / 255,) * 3))


def _keep_busy():
    """As a training step does."""
    square = torch.ones(8192, 8192, device="cuda")
    for _ in range(8):
        square @ square


def torch_async_save():
    import tempfile

    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.staging import DefaultStager

    weight, stale = torch.zeros(1 << 20, device="cuda"), 0
    for step in range(1, 9):
        stager = DefaultStager()  # one cannot be used twice
        _keep_busy()
        weight.add_(1)
        if is_mended:
            torch.cuda.current_stream().synchronize()
        with tempfile.TemporaryDirectory() as folder:
            saving = checkpoint.async_save(
                {"weight": weight}, checkpoint_id=folder, async_stager=stager, no_dist=True
            )
            saving.upload_completion.result()
            saved = {"weight": torch.empty(1 << 20)}
            checkpoint.load(saved, checkpoint_id=folder, no_dist=True)
        stale += not (saved["weight"] == step).all().item()
        stager.close()
    return stale


def torchvision_decode_jpeg():
    from torchvision import io

    shades = range(20, 220, 10)
    images = [torch.full((3, 256, 256), shade, dtype=torch.uint8) for shade in shades]
    means = []
    for file in io.encode_jpeg(images):
        if is_mended:
            torch.cuda.current_stream().synchronize()
        image = io.decode_jpeg(file, device="cuda")
        _keep_busy()
        means.append(image.mean(dtype=torch.float32))
        del image
    return sum(abs(mean.item() - shade) > 2 for mean, shade in zip(means, shades, strict=True))


if __name__ == "__main__":
    torch.manual_seed(0)
    print(globals()[sys.argv[1]]())
