"""Says whose code each file is: the program's, a package's, or plumbing that no race is in."""

import os
import site
import sys
import sysconfig
import tempfile

from interop._check._engine import Origin
from interop._registry.libraries import LIBRARIES, packages_of

# The Python side of their operations.
_ARRAY_PACKAGES = ["cuda", *(name for each in LIBRARIES.values() for name in packages_of(each))]
# These parts of torch have streams of their own, and so can have races of their own.
_WITH_STREAMS = (
    "distributed/algorithms distributed/checkpoint distributed/fsdp distributed/optim "
    "distributed/pipelining nn/parallel"
)
_TYPED_IN = ("<stdin", "<python-input", "<ipython-input", "<console>", "<doctest ")


def by_prefix() -> dict[str, Origin]:
    """The longest that a file's name starts with counts. Any other file is the program's."""
    installed = {*site.getsitepackages(), site.getusersitepackages()}
    installed |= {each for each in sys.path if each.endswith(("site-packages", "dist-packages"))}
    plumbing = [sysconfig.get_path("stdlib"), sysconfig.get_path("scripts")]
    plumbing += [os.path.dirname(os.path.dirname(__file__))]
    plumbing += filter(None, [os.environ.get("TORCHINDUCTOR_CACHE_DIR")])
    plumbing += [f"{home}/{name}" for home in installed for name in _ARRAY_PACKAGES]
    packages = [f"{home}/torch/{part}" for home in installed for part in _WITH_STREAMS.split()]
    generated = ("<", os.path.join(tempfile.gettempdir(), "torchinductor_"))
    return (
        {os.path.join(folder, ""): Origin.plumbing for folder in plumbing}
        | {os.path.join(folder, ""): Origin.package for folder in (*installed, *packages)}
        | dict.fromkeys(generated, Origin.plumbing)
        | dict.fromkeys(_TYPED_IN, Origin.program)
    )
