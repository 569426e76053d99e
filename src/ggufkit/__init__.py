"""Convert, calibrate and quantize language models into GGUF files for llama.cpp.

The names in `__all__` are the public API. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ggufkit.api.coreml import export_coreml as export_coreml
    from ggufkit.api.files import compare_fit as compare_fit
    from ggufkit.api.files import edit_file as edit_file
    from ggufkit.api.files import inspect_file as inspect_file
    from ggufkit.api.files import make_modelfile as make_modelfile
    from ggufkit.api.files import merge_shards as merge_shards
    from ggufkit.api.files import split_file as split_file
    from ggufkit.api.files import tokenize_text as tokenize_text
    from ggufkit.api.models import compute_imatrix as compute_imatrix
    from ggufkit.api.models import convert_model as convert_model
    from ggufkit.api.models import evaluate_files as evaluate_files
    from ggufkit.api.models import verify_file as verify_file
    from ggufkit.api.quantize import quantize_many as quantize_many
    from ggufkit.api.quantize import quantize_model as quantize_model
    from ggufkit.convert.options import ConfigOptions as ConfigOptions
    from ggufkit.coreml.results import CoreMLFolder as CoreMLFolder
    from ggufkit.coreml.results import CoreMLPackage as CoreMLPackage
    from ggufkit.pipeline.fitting import FileFit as FileFit
    from ggufkit.pipeline.fitting import FitComparison as FitComparison
    from ggufkit.pipeline.results import Batch as Batch
    from ggufkit.pipeline.results import Estimate as Estimate
    from ggufkit.pipeline.results import Evaluation as Evaluation
    from ggufkit.pipeline.results import FileInfo as FileInfo
    from ggufkit.pipeline.results import FileScore as FileScore
    from ggufkit.pipeline.results import ImatrixFile as ImatrixFile
    from ggufkit.pipeline.results import ModelFile as ModelFile
    from ggufkit.pipeline.results import Modelfile as Modelfile
    from ggufkit.pipeline.results import QualityCheck as QualityCheck
    from ggufkit.pipeline.results import Shard as Shard
    from ggufkit.pipeline.results import Token as Token
    from ggufkit.pipeline.results import Verification as Verification
    from ggufkit.pipeline.specs import Calibration as Calibration
    from ggufkit.runtime.checks import Check as Check
    from ggufkit.runtime.errors import GgufkitError as GgufkitError
    from ggufkit.runtime.errors import GgufkitWarning as GgufkitWarning
    from ggufkit.runtime.progress import Note as Note
    from ggufkit.runtime.progress import Progress as Progress
    from ggufkit.vocab.options import VocabOptions as VocabOptions
else:
    # Each name is imported on first use, so that `gguf --help` loads no numpy.
    _MODULES = {
        "api.coreml": "export_coreml",
        "api.files": "compare_fit edit_file inspect_file make_modelfile "
        "merge_shards split_file tokenize_text",
        "api.models": "compute_imatrix convert_model evaluate_files verify_file",
        "api.quantize": "quantize_many quantize_model",
        "convert.options": "ConfigOptions",
        "coreml.results": "CoreMLFolder CoreMLPackage",
        "pipeline.fitting": "FileFit FitComparison",
        "pipeline.results": "Batch Estimate Evaluation FileInfo FileScore ImatrixFile "
        "ModelFile Modelfile QualityCheck Shard Token Verification",
        "pipeline.specs": "Calibration",
        "runtime.checks": "Check",
        "runtime.errors": "GgufkitError GgufkitWarning",
        "runtime.progress": "Note Progress",
        "vocab.options": "VocabOptions",
    }
    __all__ = sorted(name for names in _MODULES.values() for name in names.split())

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names.split():
                return globals().setdefault(name, getattr(import_module(f"ggufkit.{module}"), name))
        raise AttributeError(f"module 'ggufkit' has no attribute {name!r}")
