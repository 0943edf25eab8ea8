"""What the recorder is made of must run on a bare Python 3.10."""

import ast
import io
import os
import subprocess
import sys
import zipfile

import pytest

from nsyspipe.capture.remote import bundle

IMPORT_ALL = """
import importlib, pkgutil, sys
sys.path.insert(0, sys.argv[1])
for package in ("nsyspipe.capture", "nsyspipe.audit", "nsyspipe.servers"):
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, package + "."):
        importlib.import_module(module.name)
import importlib.metadata, yaml
assert yaml.safe_load("a: [1]") == {"a": [1]} and importlib.metadata.version("nsyspipe")
print(*(module.__file__ for name, module in sys.modules.items() if name.startswith("nsyspipe.")), sep="\\n")
"""
# Functions that only the analysing side calls.
NEVER_CALLED_THERE = {("manifest.py", "msgspec"), ("samples.py", "msgspec")}


@pytest.mark.slow
def test_every_module_imports_there_and_hides_no_other_import_in_a_function(bare_python, tmp_path):
    zipfile.ZipFile(io.BytesIO(bundle.bundle(None))).extractall(tmp_path)
    ran = subprocess.run([bare_python, "-Ic", IMPORT_ALL, tmp_path], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    files = [tmp_path / line for line in ran.stdout.splitlines()]
    assert len(files) > 50
    there = {*sys.stdlib_module_names, *bundle.PACKAGES, "nsyspipe"} - {"tomllib"}
    foreign = set()
    for file in files:
        for node in ast.walk(ast.parse(file.read_text(), feature_version=(3, 10))):
            names = [node.module] if isinstance(node, ast.ImportFrom) else []
            names += [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            foreign |= {(file.name, name) for name in names if name.partition(".")[0] not in there}
    assert foreign <= NEVER_CALLED_THERE


@pytest.mark.slow
def test_it_calls_nothing_that_came_after_python_3_10(tmp_path):
    """Such as `fmean` with weights, which imports well and fails in the middle of a capture."""
    packages = [f"--package=nsyspipe.{name}" for name in ("capture", "audit", "servers")]
    command = [sys.executable, "-m", "mypy", "--python-version=3.10", f"--cache-dir={tmp_path}", *packages]
    checked = subprocess.run([*command, "--follow-imports=silent"], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


def test_it_is_small_even_with_py_spy():
    archive = zipfile.ZipFile(io.BytesIO(bundle.bundle(bundle.py_spy_for(os.uname().machine))))
    assert "bin/py-spy" in archive.namelist()
    assert sum(member.file_size for member in archive.infolist()) < 20e6


def test_a_py_spy_for_another_system_is_not_sent_but_one_in_the_cache_is(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "mac").write_bytes(bytes.fromhex("cffaedfe0c000001") + bytes(99))
    monkeypatch.setattr(bundle, "find_py_spy", lambda: str(tmp_path / "mac"))
    assert bundle.py_spy_for("x86_64") is None
    program = tmp_path / bundle.how_to_get_py_spy("aarch64").split()[-1] / "bin/py-spy"
    program.parent.mkdir(parents=True)
    program.write_bytes(b"\x7fELF" + bytes(14) + bytes([183, 0]))
    assert bundle.py_spy_for("aarch64") == program
