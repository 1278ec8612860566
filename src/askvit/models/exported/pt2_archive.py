"""Reads the JSON records and the raw tensors of a .pt2 archive. Nothing in it is unpickled, evaluated or extracted."""

import json
from typing import Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

import torch
from torch import Tensor

from askvit.errors import InputError
from askvit.models.exported.graph import widen_dtype

SCHEMA_MAJOR_VERSION = 8
PROGRAM_MEMBER = "models/model.json"
# For each directory of tensors: the member that describes them.
TENSOR_DIRECTORIES = {"data/weights": "model_weights_config.json", "data/constants": "model_constants_config.json"}
# torch does not compress. An archive that was compressed later may expand by this ratio, plus a fixed allowance.
MAX_EXPANSION_RATIO = 20
EXPANSION_ALLOWANCE = 2**24  # bytes
RESAVE_ADVICE = "Save the program with torch.export.save of a current PyTorch."
# The values of ScalarType in torch/_export/serde/schema.py.
DTYPES = {
    1: torch.uint8,
    2: torch.int8,
    3: torch.int16,
    4: torch.int32,
    5: torch.int64,
    6: torch.float16,
    7: torch.float32,
    8: torch.float64,
    10: torch.complex64,
    11: torch.complex128,
    12: torch.bool,
    13: torch.bfloat16,
}


class Pt2Archive:
    """Members are named without the archive's root directory. Messages continue a sentence about the file."""

    def __init__(self, zip_file: ZipFile, file_size: int) -> None:
        self.zip_file = zip_file
        self.members = {member.filename.partition("/")[2]: member for member in zip_file.infolist()}
        self.remaining_bytes = MAX_EXPANSION_RATIO * file_size + EXPANSION_ALLOWANCE

    def read_program(self) -> dict[str, Any]:
        if PROGRAM_MEMBER not in self.members:
            if any(name.startswith("data/aotinductor/") for name in self.members):
                raise InputError(f"it holds only native code from AOTInductor, which is never run. {RESAVE_ADVICE}")
            raise InputError(f"it has no {PROGRAM_MEMBER}. {RESAVE_ADVICE}")
        program: dict[str, Any] = self.read_json(PROGRAM_MEMBER)
        version = program["schema_version"]["major"]
        if version != SCHEMA_MAJOR_VERSION:
            raise InputError(f"its schema version is {version!r}, and only {SCHEMA_MAJOR_VERSION} is supported.")
        return program

    def read_tensors(self) -> dict[str, Tensor]:
        """Return the parameters, buffers and constants by their qualified names. 16-bit floats become float32."""
        tensors = {}
        storages: dict[str, Tensor] = {}
        for directory, config_name in TENSOR_DIRECTORIES.items():
            if f"{directory}/{config_name}" not in self.members:
                raise InputError(f"its tensors are pickled, and unpickling can run code. {RESAVE_ADVICE}")
            for name, payload in self.read_json(f"{directory}/{config_name}")["config"].items():
                if payload["use_pickle"]:
                    raise InputError(f"{name!r} is a pickled object, and unpickling can run code.")
                member_name = f"{directory}/{payload['path_name']}"
                meta = payload["tensor_meta"]
                if member_name not in storages:
                    storages[member_name] = self._read_storage(member_name, DTYPES[meta["dtype"]])
                sizes = [size["as_int"] for size in meta["sizes"]]
                strides = [stride["as_int"] for stride in meta["strides"]]
                # as_strided raises if the view exceeds the storage.
                tensors[name] = storages[member_name].as_strided(sizes, strides, meta["storage_offset"]["as_int"])
        return tensors

    def read_json(self, name: str) -> Any:
        return json.loads(self.read_member(name))

    def _read_storage(self, name: str, dtype: torch.dtype) -> Tensor:
        content = bytearray(self.read_member(name))
        if not content:
            return torch.empty(0, dtype=widen_dtype(dtype))
        return torch.frombuffer(content, dtype=dtype).to(widen_dtype(dtype), copy=True)

    def read_member(self, name: str) -> bytes:
        member = self.members[name]
        self.remaining_bytes -= member.file_size
        # zipfile does not bound the output of the other compression methods.
        if self.remaining_bytes < 0 or member.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
            raise InputError(f"{name} may expand to over {MAX_EXPANSION_RATIO} times the file's size. {RESAVE_ADVICE}")
        with self.zip_file.open(member) as file:
            return file.read(member.file_size)
