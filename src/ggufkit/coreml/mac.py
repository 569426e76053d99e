"""What only a Mac can do: compiling packages, and loading them in Core ML."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from ggufkit.coreml.description import Description
from ggufkit.coreml.layout import COMPILED, META, PACKAGE, TOKENIZER_FILES, models_in
from ggufkit.coreml.tools import coremltools
from ggufkit.runtime.progress import Reporter
from ggufkit.storage.disks import disk_folder


def is_mac() -> bool:
    return sys.platform == "darwin"


def _compile(package: Path, folder: Path) -> Path:
    with coremltools() as ct:
        ct.utils.compile_model(str(package), str(compiled := folder / f"{package.stem}{COMPILED}"))
    return compiled


def _cause(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def compile_folder(folder: Path, to: Path, reporter: Reporter) -> bool:
    """Whether all of them compiled. The packages are worth keeping in any case."""
    packages = models_in(folder)
    advance = reporter.task("Compiling", len(packages))
    to.mkdir()
    for package in packages:
        try:
            _compile(package, to)
        except Exception as error:  # coremltools raises the base class too
            reporter.warn(f"This Mac could not compile {package.name}: {_cause(error)}")
            shutil.rmtree(to)
            return False
        advance(1)
    for name in (META, *TOKENIZER_FILES):
        shutil.copyfile(folder / name, to / name)
    return True


def load_failures(model: Description) -> Iterator[str]:
    """Each function is loaded by name, as the runners do. `MLModel` would put a failure off."""
    with TemporaryDirectory(dir=disk_folder()) as scratch:
        try:
            compiled = _compile(model.path, Path(scratch)) if model.path.suffix == PACKAGE else model.path
        except Exception as error:
            yield f"{model.path.name} did not compile: {_cause(error)}"
            return
        for name in sorted(model.functions):
            try:
                with coremltools() as ct:
                    named = None if list(model.functions) == ["main"] else name
                    ct.models.CompiledMLModel(str(compiled), ct.ComputeUnit.CPU_AND_NE, function_name=named)
            except Exception as error:
                yield f"{name} of {model.path.name} did not load: {_cause(error)}"
