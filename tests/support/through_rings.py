"""A pytest plug-in that sends every DataLoader's batches through a ring, for torch's own tests.

PYTHONPATH=tests pytest -p support.through_rings PYTORCH/test/test_dataloader.py
"""

from torch.utils.data import DataLoader

from interop.adapters.torch.convert import packing, workers
from interop.sharing.worker_ring import WorkerRing

_iter, _receive, received = DataLoader.__iter__, WorkerRing.receive, []


def _through_a_ring(loader):
    is_ours = isinstance(loader.collate_fn, packing.CollateIntoRing)
    return workers.start(loader) if loader.num_workers and not is_ours else _iter(loader)


DataLoader.__iter__ = _through_a_ring
WorkerRing.receive = lambda ring, number: received.append(number) or _receive(ring, number)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"{len(received)} batches came through a ring")
