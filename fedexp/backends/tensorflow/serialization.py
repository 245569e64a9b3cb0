"""Saves a computation as a ZIP archive of JSON and TensorFlow graphs, without pickle."""

import json
import os
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError

from fedexp.backends.tensorflow.graph_serialization import deserialize_graph, serialize_graph
from fedexp.backends.tensorflow.tensor_conversion import from_tensor, get_tensor_spec, to_tensor
from fedexp.core.backend import require_tensorflow
from fedexp.core.errors import UsageError
from fedexp.core.ir.local_function import LocalFunction
from fedexp.core.ir.program import Operation, OperationKind, Program, Var
from fedexp.core.tracing.computation import Computation, FederatedComputation
from fedexp.core.tracing.tracer import check_no_free_variables
from fedexp.core.types.definitions import (
    FederatedType,
    FunctionType,
    Placement,
    SequenceType,
    StructType,
    TensorType,
    Type,
    flatten_type,
)

FORMAT, VERSION = "fedexp computation", 1
_MANIFEST_NAME = "program.json"
_CONTAINERS: dict[str | None, type] = {"dict": dict, "list": list, "tuple": tuple}

WriteBlob = Callable[[bytes], str]  # returns the blob's name in the archive
ReadBlob = Callable[[str], bytes]


def save(computation: Computation, path: str | os.PathLike[str]) -> None:
    """Saves `computation` to a file that `load` can run without the original Python code.

    Args:
        computation: A traced computation. The rows of a store that it reads are not saved.
        path: The file to write. It is replaced atomically, so a failure preserves an earlier file.

    Raises:
        UsageError: If a local function calls back into Python or captures a dataset.
    """
    require_tensorflow("fedexp.save")
    program, blobs = computation.program, list[bytes]()
    check_no_free_variables(program)

    def write_blob(blob: bytes) -> str:
        blobs.append(blob)
        return f"blobs/{len(blobs) - 1}"

    variable_indices = program.get_variable_indices()
    function_indices = {function: index for index, function in enumerate(program.functions)}
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "name": program.name,
        "type": _serialize_type(program.type),
        "functions": [_serialize_function(function, write_blob) for function in function_indices],
        "operations": [
            {
                "kind": op.kind,
                "operands": [variable_indices[var] for var in op.operands],
                "type": _serialize_type(op.result.type),
                "functions": [function_indices[function] for function in op.functions],
                "attributes": _serialize_attributes(op, write_blob),
            }
            for op in program.operations
        ],
        "results": [variable_indices[var] for var in program.results],
    }
    with tempfile.TemporaryDirectory(dir=Path(path).parent) as directory:
        with zipfile.ZipFile(Path(directory, "archive"), "w") as archive:
            archive.writestr(_MANIFEST_NAME, json.dumps(manifest), zipfile.ZIP_DEFLATED)
            for index, blob in enumerate(blobs):
                archive.writestr(f"blobs/{index}", blob)
        Path(directory, "archive").replace(path)


def load(path: str | os.PathLike[str]) -> Computation:
    """Loads a computation that `save` wrote. The file is code, so load only one that you trust.

    Args:
        path: The file to read.

    Returns:
        The computation. Named tuples and dataclasses become tuples with named fields.

    Raises:
        UsageError: If the file is corrupt, or has another format version.
    """
    require_tensorflow("fedexp.load")
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = json.loads(archive.read(_MANIFEST_NAME))
            if manifest["format"] != FORMAT or manifest["version"] != VERSION:
                actual = f"{manifest['format']} of version {manifest['version']}"
                raise UsageError(
                    f"{path} is a {actual}, but this fedexp "
                    f"reads a {FORMAT} of version {VERSION}. Upgrade fedexp."
                )
            return FederatedComputation(_deserialize_program(manifest, archive.read))
    except (zipfile.BadZipFile, DecodeError, LookupError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is not a saved computation, or is damaged: {error}") from error


def _deserialize_program(manifest: dict[str, Any], read_blob: ReadBlob) -> Program:
    signature = _deserialize_type(manifest["type"])
    functions = [_deserialize_function(entry, read_blob) for entry in manifest["functions"]]
    parameters = tuple(map(Var, flatten_type(signature.parameter))) if signature.parameter else ()
    variables, operations = list(parameters), []
    for entry in manifest["operations"]:
        kind, result = OperationKind(entry["kind"]), Var(_deserialize_type(entry["type"]))
        attributes = entry["attributes"]
        if kind is OperationKind.CONSTANT:
            pairs = zip(attributes["leaves"], flatten_type(result.type), strict=True)
            tensors = [
                (tf.io.parse_tensor(read_blob(name), get_tensor_spec(t).dtype), t)
                for name, t in pairs
            ]
            attributes = {"leaves": [from_tensor(*pair) for pair in tensors]}
        operands = tuple(variables[index] for index in entry["operands"])
        op_functions = tuple(functions[index] for index in entry["functions"])
        operations.append(Operation(kind, operands, result, op_functions, attributes))
        variables.append(result)
    results = tuple(variables[index] for index in manifest["results"])
    return Program(manifest["name"], signature, parameters, tuple(operations), results)


def _serialize_attributes(op: Operation, write_blob: WriteBlob) -> dict[str, Any]:
    if op.kind is not OperationKind.CONSTANT:
        return dict(op.attributes)
    tensors = map(to_tensor, op.attributes["leaves"], flatten_type(op.result.type))
    return {"leaves": [write_blob(tf.io.serialize_tensor(tensor).numpy()) for tensor in tensors]}


def _serialize_function(function: LocalFunction, write_blob: WriteBlob) -> dict[str, Any]:
    graph, inputs, outputs, captured = serialize_graph(function)
    return {
        "name": function.name,
        "type": _serialize_type(function.type),
        "graph": write_blob(graph),
        "inputs": inputs,
        "outputs": outputs,
        "captured": [
            [t.dtype.name, write_blob(tf.io.serialize_tensor(t).numpy())] for t in captured
        ],
    }


def _deserialize_function(entry: dict[str, Any], read_blob: ReadBlob) -> LocalFunction:
    captured = [tf.io.parse_tensor(read_blob(name), dtype) for dtype, name in entry["captured"]]
    graph_fields = read_blob(entry["graph"]), entry["inputs"], entry["outputs"], captured
    return deserialize_graph(entry["name"], _deserialize_type(entry["type"]), *graph_fields)


def _serialize_type(type_: Type | None) -> Any:
    match type_:
        case TensorType():
            return ["tensor", type_.dtype_name, type_.shape]
        case StructType(names, members, container):
            is_mapping = container is not None and issubclass(container, dict)
            kind = "dict" if is_mapping else getattr(container, "__name__", None)
            return ["struct", names, list(map(_serialize_type, members)), kind]
        case SequenceType(element):
            return ["sequence", _serialize_type(element)]
        case FunctionType(parameter, result):
            return ["function", _serialize_type(parameter), _serialize_type(result)]
        case FederatedType(member, placement, all_equal):
            return ["federated", _serialize_type(member), placement.uri, all_equal]
    return None


def _deserialize_type(entry: Any) -> Any:
    match entry:
        case ["tensor", dtype, shape]:
            return TensorType(dtype, shape)
        case ["struct", names, members, kind]:
            elements = zip(names, map(_deserialize_type, members), strict=True)
            return StructType(elements, _CONTAINERS.get(kind))
        case ["sequence", element]:
            return SequenceType(_deserialize_type(element))
        case ["function", parameter, result]:
            return FunctionType(
                parameter and _deserialize_type(parameter), _deserialize_type(result)
            )
        case ["federated", member, placement, all_equal]:
            return FederatedType(_deserialize_type(member), Placement(placement), all_equal)
    raise ValueError(f"{entry} is not a serialized type")
