"""The recorder as a zip: our own source, the two pure-Python packages that it uses, and py-spy.

Everything comes from this installation. Nothing is downloaded.
"""

import io
import shlex
import zipfile
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import nsyspipe
from nsyspipe.capture.sampler import find_py_spy
from nsyspipe.errors import NsyspipeError
from nsyspipe.support.cache import cache_folder

OURS = ("__init__.py", "errors.py", "audit", "capture", "floor", "servers", "support", "trace")
PACKAGES = ("yaml", "pynvml")  # PyYAML works without its compiled part
ELF_MACHINES = {"x86_64": 62, "aarch64": 183}


def _sources(top: Path) -> list[Path]:
    return [top] if top.is_file() else sorted(p for p in top.rglob("*") if p.suffix in (".py", ".c"))


def bundle(py_spy: Path | None) -> bytes:
    package, packed = Path(nsyspipe.__file__).parent, io.BytesIO()
    tops = [(package.parent, package / name) for name in OURS]
    for spec in filter(None, map(find_spec, PACKAGES)):
        top = Path(next(iter(spec.submodule_search_locations or [str(spec.origin)])))
        tops.append((top.parent, top))
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for root, top in tops:
            for path in _sources(top):
                archive.write(path, path.relative_to(root))
        # As if installed: the manifest names our version, and the sampler looks py-spy up this way.
        with suppress(metadata.PackageNotFoundError):
            version = metadata.version("nsyspipe")
            archive.writestr(
                f"nsyspipe-{version}.dist-info/METADATA", f"Name: nsyspipe\nVersion: {version}\n"
            )
        if py_spy:
            archive.write(py_spy, "bin/py-spy")
            archive.writestr("py_spy-0.dist-info/METADATA", "Name: py-spy\nVersion: 0\n")
            archive.writestr("py_spy-0.dist-info/RECORD", "bin/py-spy,,\n")
    return packed.getvalue()


def _kept_for(machine: str) -> Path:
    return cache_folder() / f"py-spy-{machine}"


def py_spy_for(machine: str) -> Path | None:
    """One that runs on Linux on that processor. A Mac's own does not."""
    for find in (lambda: _kept_for(machine) / "bin/py-spy", find_py_spy):
        with suppress(NsyspipeError, OSError), (path := Path(find())).open("rb") as file:
            head = file.read(20)
            if head.startswith(b"\x7fELF") and head[18] == ELF_MACHINES.get(machine):
                return path
    return None


def how_to_get_py_spy(machine: str) -> str:
    return (
        f"Get Linux's py-spy once, on this machine: pip install py-spy --only-binary=:all: "
        f"--platform manylinux2014_{machine} --target {shlex.quote(str(_kept_for(machine)))}"
    )
