"""What a package or a compiled model says of itself: its functions, its metadata, and its weights."""

import json
import re
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ggufkit.coreml.layout import KEY_PREFIX, PACKAGE
from ggufkit.coreml.tools import coremltools
from ggufkit.runtime.errors import GgufkitError, file_errors
from ggufkit.runtime.text import read_bytes, read_json, refuse_lfs_pointer

Shape = tuple[int, ...]  # 0 where a length may vary

_IOS_OF_SPECIFICATION = {1: 11, 2: 11, 3: 12, 4: 13, 5: 14, 6: 15, 7: 16, 8: 17, 9: 18, 10: 26}
_BLOB = struct.Struct("<IIQQ")  # a sentinel, the type, and the size and offset of the data
_SENTINEL = 0xDEADBEEF
# In the text of a compiled model's program.
_FUNCTION = re.compile(r"^\s*func (\w+)<ios(\d+)>\((.*?)\) (?:\[.*\] )?\{\s*$", re.MULTILINE)
_RESULTS = re.compile(r"\} -> \(([^)]*)\);")
_ARGUMENT = re.compile(r"(state<)?tensor<\w+, \[([^\]]*)\]>>? (\w+)")
_BLOB_FILE = re.compile(r'BLOBFILE\(path = [^"]*"([^"]+)"\), offset = [^(]*\((\d+)\)')
_INDICES = re.compile(r"constexpr_lut_to_dense\(indices = tensor<uint(\d)")


@dataclass(frozen=True)
class Function:
    inputs: dict[str, Shape]
    states: dict[str, Shape]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Description:
    path: Path
    functions: dict[str, Function]
    ios: int  # the oldest that loads it
    lut_bits: frozenset[int]
    metadata: dict[str, str]
    blobs: frozenset[tuple[Path, int]]
    token_counts: tuple[int, ...] = ()  # that the embeddings take, if the model lists them

    def recorded(self, key: str) -> int | None:
        value = self.metadata.get(KEY_PREFIX + key, "")
        return int(value) if value.isascii() and value.isdigit() and len(value) < 10 else None


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def oldest_system(ios: int) -> str:
    """From 26 on, all of Apple's systems have one number."""
    return f"iOS {ios} or macOS {ios if ios >= 26 else ios - 3}"


def describe(path: Path) -> Description:
    return _describe_package(path) if path.suffix == PACKAGE else _describe_compiled(path)


def read_spec(package: Path) -> tuple[Any, Path]:
    """Its protobuf, and the folder of its weights. coremltools' own reader would rewrite the manifest."""
    from google.protobuf.message import DecodeError

    manifest = read_json(package / "Manifest.json")
    try:
        entries = manifest["itemInfoEntries"]
        file = package / "Data" / entries[manifest["rootModelIdentifier"]]["path"]
    except (KeyError, TypeError) as error:
        raise GgufkitError(f"The manifest of {package.name} names no model.") from error
    if not file.is_relative_to(package) or ".." in file.relative_to(package).parts:
        raise GgufkitError(f"The manifest of {package.name} names a model outside it.")
    data = read_bytes(file)
    with coremltools() as ct:
        try:
            spec = ct.proto.Model_pb2.Model.FromString(data)
        except DecodeError as error:
            raise GgufkitError(f"{file} is damaged: {error}") from error
    if not spec.mlProgram.functions:
        raise GgufkitError(f"{package.name} holds no ML program.")
    return spec, file.parent / "weights"


def block_of(function: Any) -> Any:
    return function.block_specializations[function.opset]


def _values(operation: Any) -> Iterator[Any]:
    yield from operation.attributes.values()
    yield from (binding.value for argument in operation.inputs.values() for binding in argument.arguments)


def _shape(kind: Any) -> Shape:
    return tuple(dimension.constant.size for dimension in kind.tensorType.dimensions)


def _describe_package(path: Path) -> Description:
    spec, weights = read_spec(path)
    functions, bits, blobs = {}, set[int](), set[tuple[Path, int]]()
    for name, function in spec.mlProgram.functions.items():
        block, kinds = block_of(function), {each.name: each.type for each in function.inputs}
        functions[name] = Function(
            {key: _shape(kind) for key, kind in kinds.items() if kind.HasField("tensorType")},
            {
                key: _shape(kind.stateType.wrappedType)
                for key, kind in kinds.items()
                if kind.HasField("stateType")
            },
            tuple(block.outputs),
        )
        for operation in block.operations:
            kinds |= {output.name: output.type for output in operation.outputs}
            files = (value.blobFileValue for value in _values(operation) if value.HasField("blobFileValue"))
            blobs |= {(weights / Path(file.fileName).name, file.offset) for file in files}
            if operation.type == "constexpr_lut_to_dense" and "lut" in operation.inputs:
                for table in operation.inputs["lut"].arguments:
                    bits |= {
                        size.bit_length() - 1
                        for size in _shape(kinds.get(table.name, table.value.type))[-2:-1]
                    }
    arrays = (each.type.multiArrayType for each in spec.description.input if each.name == "input_ids")
    counts = tuple(each.shape[-1] for array in arrays for each in array.enumeratedShapes.shapes if each.shape)
    ios = _IOS_OF_SPECIFICATION.get(version := spec.specificationVersion, version + 16)
    metadata = dict(spec.description.metadata.userDefined)
    return Description(path, functions, ios, frozenset(bits), metadata, frozenset(blobs), counts)


def _describe_compiled(path: Path) -> Description:
    if missing := [name for name in ("coremldata.bin", "model.mil") if not (path / name).is_file()]:
        raise GgufkitError(f"{path.name} lacks {' and '.join(missing)}.")
    text, functions, systems = read_bytes(path / "model.mil").decode(errors="replace"), {}, []
    starts = list(_FUNCTION.finditer(text))
    for start, stop in zip(starts, [*(each.start() for each in starts[1:]), len(text)], strict=False):
        arguments = [
            (bool(state), name, tuple(int(n) if n.strip().isdecimal() else 0 for n in shape.split(",")))
            for state, shape, name in _ARGUMENT.findall(start[3])
        ]
        if not (results := _RESULTS.findall(text, start.end(), stop)):
            raise GgufkitError(f"{path.name}/model.mil ends within the function {start[1]}.")
        inputs, states = (
            {name: shape for is_state, name, shape in arguments if is_state is kind} for kind in (False, True)
        )
        functions[start[1]] = Function(inputs, states, tuple(results[-1].split(", ")))
        systems.append(int(start[2]))
    if not functions:
        raise GgufkitError(f"{path.name}/model.mil declares no function.")
    blobs = frozenset(
        (path / "weights" / Path(file).name, int(offset)) for file, offset in _BLOB_FILE.findall(text)
    )
    bits = frozenset(map(int, _INDICES.findall(text)))
    return Description(path, functions, max(systems), bits, _compiled_metadata(path), blobs)


def _compiled_metadata(path: Path) -> dict[str, str]:
    """Xcode's compiler writes it, and the system's does not."""
    document = read_json(file) if (file := path / "metadata.json").exists() else None
    first = document[0] if isinstance(document, list) and document else None
    found = first.get("userDefinedMetadata") if isinstance(first, dict) else None
    return {key: str(value) for key, value in found.items()} if isinstance(found, dict) else {}


def check_weights(blobs: Iterable[tuple[Path, int]]) -> None:
    """Each weight has a header that says where its data end."""
    for path, offset in sorted(blobs):
        with file_errors("read", path), path.open("rb") as file:
            refuse_lfs_pointer(path, file.read(_BLOB.size))
            length = path.stat().st_size
            file.seek(min(offset, length))
            header = file.read(_BLOB.size)
        sentinel, _, size, start = (
            _BLOB.unpack(header) if len(header) == _BLOB.size else (_SENTINEL, 0, 1, length)
        )
        if sentinel != _SENTINEL:
            raise GgufkitError(
                f"{path} is damaged, or belongs to another model: no weight starts at byte {offset:,}."
            )
        if start + size > length:
            raise GgufkitError(f"{path} is cut short at {length:,} bytes. Download or copy it again.")


def recorded_scales(description: Description, key: str) -> dict[str, float]:
    try:
        return {
            name: float(factor) for name, factor in json.loads(description.metadata.get(key, "{}")).items()
        }
    except (ValueError, TypeError, AttributeError) as error:
        raise GgufkitError(f"The key {key} of {description.path.name} is damaged.") from error
