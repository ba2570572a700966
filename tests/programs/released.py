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


if __name__ == "__main__":
    torch.manual_seed(0)
    print(globals()[sys.argv[1]]())
