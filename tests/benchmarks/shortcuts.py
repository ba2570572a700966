"""What each plain CPython entry point saves over the nanobind function that it covers."""

import json

from support import process
from timing import row

# The native module is loaded alone first, since the package puts the shortcuts in place.
PROGRAM = """
import importlib.machinery, importlib.util, json, sys
sys.path.append(FOLDER)
path = importlib.util.find_spec("interop").submodule_search_locations
spec = importlib.machinery.PathFinder.find_spec("interop._native", path)
native = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(native)

def functions():
    return {name: vars(native.Buffer)[name] for name in ("__dlpack__", "to_torch", "to_cupy")}

plain = functions()
import interop, torch
from timing import interleave, per_call
names = {"buffer": interop.empty(8, "float32")}
CALLS = {"__dlpack__": "buffer, stream=-1", "to_torch": "buffer", "to_cupy": "buffer"}
tables = {"shortcut": functions(), "without": plain}
times = {
    f"`{name}`": interleave({
        label: per_call(f"f({arguments})", names | {"f": table[name]}, interop.drain)
        for label, table in tables.items()
    }, ROUNDS)
    for name, arguments in CALLS.items()
}
print(json.dumps(times))
"""


def measure(rounds):
    setup = f"FOLDER, ROUNDS = {__file__.rpartition('/')[0]!r}, {rounds}"
    for name, times in json.loads(process.run(setup + PROGRAM, quiet=False)).items():
        yield row(f"Shortcut for {name}", *times, times)
