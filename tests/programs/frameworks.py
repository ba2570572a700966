"""Trains under a framework with and without prefetch(), and requires the same of both.

frameworks.py FRAMEWORK FOLDER. It uses the GPU if there is one, and runs under torchrun too.
"""

import contextlib
import copy
import os
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import interop

ON_GPU = torch.cuda.is_available()
# Large enough to be read ahead on a GPU.
WIDTH = 1 << 17 if ON_GPU else 8


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 50

    def __getitem__(self, index):
        return {"x": torch.full((WIDTH,), index / 50), "labels": index}


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.seen = torch.nn.Linear(8, 1), []

    def forward(self, x, labels):
        self.seen.append(labels.tolist())
        output = self.layer(torch.dropout(x[:, -8:], 0.2, self.training))[:, 0]
        return {"loss": (output - labels / 50).square().mean(), "logits": output}

    def outcome(self, *more):
        return self.seen, self.layer.weight.tolist(), *more


def as_it_is(loader):
    return loader


def prefetched(loader):
    return interop.prefetch(loader, "torch")


def plain(inside, outside, _folder):
    net = Net().to("cuda" if ON_GPU else "cpu")
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    loader = outside(inside(DataLoader(Rows(), 4, True, num_workers=1)))
    for stop in (None, 3, None):
        for step, batch in enumerate(loader):
            optimizer.zero_grad()
            net(**{key: each.to(net.layer.weight.device) for key, each in batch.items()})[
                "loss"
            ].backward()
            optimizer.step()
            if step == stop:
                break
    return net.outcome()


def accelerate(inside, outside, folder):
    from accelerate import Accelerator

    accelerator, net = Accelerator(gradient_accumulation_steps=4, cpu=not ON_GPU), Net()
    loaders = [inside(DataLoader(Rows(), 4, shuffle)) for shuffle in (True, False)]
    model, optimizer, *loaders = accelerator.prepare(
        net, torch.optim.SGD(net.parameters(), 0.1), *loaders
    )
    train, test = map(outside, loaders)

    def epoch(loader, stop=None):
        for step, batch in enumerate(loader):
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step(), optimizer.zero_grad()
            if step == stop:
                break

    epoch(train), epoch(train, 3)
    accelerator.save_state(folder), accelerator.wait_for_everyone()
    epoch(train)
    accelerator.load_state(folder)
    epoch(accelerator.skip_first_batches(train, 4))
    rows = torch.cat([accelerator.gather_for_metrics(batch["labels"]) for batch in test]).tolist()
    assert rows == list(range(50))
    accelerator.free_memory()
    return net.outcome()


def lightning(inside, outside, folder):
    import lightning
    from lightning.fabric.plugins.environments import LightningEnvironment

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch, step):
            return self.net(**batch)["loss"]

        def on_train_batch_start(self, batch, step):
            return -1 if (self.current_epoch, step) == (1, 3) else None

        def validation_step(self, batch, _):
            self.log("loss", self.net(**batch)["loss"], batch_size=4, sync_dist=True)

        def train_dataloader(self):
            return outside(inside(DataLoader(Rows(), 4, shuffle=True, num_workers=1)))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    ranks, outcomes = int(os.environ.get("WORLD_SIZE", 1)), []
    for epochs, checkpoint in ((3, None), (4, folder / "last.ckpt")):
        trainer = lightning.Trainer(
            accelerator="gpu" if ON_GPU else "cpu",
            devices=ranks,
            strategy="ddp" if ranks > 1 else "auto",
            # Without one, it would start MPI to look for a cluster.
            plugins=LightningEnvironment() if ranks == 1 else None,
            max_epochs=epochs,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        module = Module()
        trainer.fit(module, None, outside(inside(DataLoader(Rows(), 4))), ckpt_path=checkpoint)
        trainer.save_checkpoint(folder / "last.ckpt")
        outcomes.append(module.net.outcome(trainer.callback_metrics["loss"].item()))
    return outcomes


def trainer(inside, outside, folder):
    import transformers

    class Trainer(transformers.Trainer):
        def loader(self, rows, shuffle):
            return outside(self.accelerator.prepare(inside(DataLoader(rows, 4, shuffle))))

        def get_train_dataloader(self):
            return self.loader(self.train_dataset, True)

        def get_eval_dataloader(self, _=None):
            return self.loader(self.eval_dataset, False)

    outcomes = []
    for checkpoint in (None, str(folder / "checkpoint-5")):
        arguments = transformers.TrainingArguments(
            str(folder),
            num_train_epochs=3,
            per_device_train_batch_size=4,
            per_device_eval_batch_size=4,
            gradient_accumulation_steps=2,
            save_steps=5,
            use_cpu=not ON_GPU,
            report_to=[],
            disable_tqdm=True,
            label_names=["labels"],
        )
        count = lambda done: {"rows": len(done.label_ids)}  # noqa: E731
        one = Trainer(net := Net(), arguments, None, Rows(), Rows(), compute_metrics=count)
        with contextlib.redirect_stdout(None):
            one.train(checkpoint)
            metrics = one.evaluate()
        assert metrics["eval_rows"] == 50
        outcomes.append(net.outcome(metrics["eval_loss"]))
        one.accelerator.wait_for_everyone()
    return outcomes


def compare(name, folder):
    ways = {"without": (as_it_is, as_it_is), "inside": (prefetched, as_it_is)}
    ways["outside"] = as_it_is, prefetched
    outcomes = {}
    for way, arounds in ways.items():
        (own := Path(folder, way)).mkdir(exist_ok=True)
        outcomes[way] = copy.deepcopy(globals()[name](*arounds, own))
        assert outcomes[way] == outcomes["without"], (way, outcomes)
    print("the same")


if __name__ == "__main__":
    torch.set_num_threads(1)
    compare(*sys.argv[1:])
