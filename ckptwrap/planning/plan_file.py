"""A plan's file: JSON that names its format and version. The dataclasses' annotations are the schema.

A plan is written in the oldest version whose readers would hold its budget. Version 2 adds tiles and the chunks' size,
and version 3 whether the plan counts on expandable segments, and the traits of a dry run's model.
Renaming or removing a field changes the format. That needs a new version, and a migration in `read`.
"""

import collections
import dataclasses
import json
import math
import os
import re
import secrets
import shutil
import types
import typing
from pathlib import Path
from typing import Any

from ckptwrap.errors import PlanError

FORMAT = "ckptwrap-plan"
VERSION = 3
# A field's metadata. In an older file the field has its default.
SINCE_VERSION_2, SINCE_VERSION_3 = {"since": 2}, {"since": 3}
MAX_BYTES = 16 * 2**20


# A file states how many blocks it has, so that the loss of some is seen. That is a last note and not a field, since the
# first release refuses a field that it does not know.
_COUNT = re.compile(r"This plan has (\d{1,9}) blocks\.")
# The same goes for chunks that are larger than the first release's. It reads such a file, and takes less memory.
_CHUNK = re.compile(r"Its chunks take (\d{1,18}) bytes\.")


def to_document(plan: Any) -> dict[str, Any]:
    fields, usual = dataclasses.asdict(plan), type(plan)
    has_smaller_chunks = plan.chunk_bytes < usual.chunk_bytes or plan.least_chunk_tokens != usual.least_chunk_tokens
    version = 2 if has_smaller_chunks or any(block.tiled for block in plan.blocks) else 1
    version = 3 if plan.expandable_segments or plan.model.traits else version
    for record, own in ((plan, fields), (plan.model, fields["model"]), *zip(plan.blocks, fields["blocks"])):
        for name in own.keys() - _fields_of(record, version).keys():
            del own[name]
    if version == 1:
        fields["notes"] += (f"Its chunks take {plan.chunk_bytes} bytes.",) * (plan.chunk_bytes != usual.chunk_bytes)
    if fields.pop("is_counted"):
        fields["notes"] += (f"This plan has {len(plan.blocks)} blocks.",)
    return json.loads(json.dumps({"format": FORMAT, "version": version, **fields}))


def _fields_of(record: Any, version: int) -> dict[str, Any]:
    return {each.name: each.type for each in dataclasses.fields(record) if each.metadata.get("since", 1) <= version}


def write(plan: Any, path: str | os.PathLike) -> None:
    """One line per block, so that a file can be read and compared."""
    lines = []
    for key, value in to_document(plan).items():
        text = json.dumps(value)
        if key == "blocks" and value:
            text = "[\n" + ",\n".join(f"    {json.dumps(block)}" for block in value) + "\n  ]"
        lines.append(f'  "{key}": {text}')
    _replace(Path(path), ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def _replace(path: Path, data: bytes) -> None:
    """All of the new contents or none, so that a full disk does not cost the old plan."""
    if path.exists() and not path.is_file():  # such as a pipe
        path.write_bytes(data)
        return
    path = path.resolve()
    draft = path.with_name(f".{secrets.token_hex(8)}.plan")
    try:
        with open(draft, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


def read(cls: type, path: str | os.PathLike) -> Any:
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise PlanError(f"{path} is too large for a plan: the size limit is {MAX_BYTES // 2**20} MiB.")
    try:
        document = json.loads(data)  # given bytes, it detects the encoding and skips a byte-order mark
    except (ValueError, RecursionError) as error:
        raise PlanError(f"{path} is damaged: it is not valid JSON ({error}). Save the plan again.") from None
    if not isinstance(document, dict) or document.pop("format", None) != FORMAT:
        raise PlanError(f'{path} is damaged or not a ckptwrap plan: it lacks "format": "{FORMAT}".')
    version = document.pop("version", None)
    if type(version) is not int or version < 1:
        raise PlanError(f"{path} is damaged: its version is {version!r}.")
    if version > VERSION:
        raise PlanError(f"{path} is too new: it has version {version}, and this release reads {VERSION}. Upgrade.")
    try:
        return _with_chunks(_with_all_blocks(_convert({**document, "is_counted": False}, cls, "plan", version)))
    except ValueError as error:
        raise PlanError(f"{path} is damaged: {error}. Save the plan again.") from None


def _with_all_blocks(plan: Any) -> Any:
    names = collections.Counter(block.name for block in plan.blocks)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise ValueError(f"it lists block {repeated[0]!r} twice")
    if not plan.notes or (stated := _COUNT.fullmatch(plan.notes[-1])) is None:
        return plan
    if int(stated[1]) != len(names):
        raise ValueError(f"it lists {len(names)} blocks, and was saved with {stated[1]}")
    return dataclasses.replace(plan, notes=plan.notes[:-1], is_counted=True)


def _with_chunks(plan: Any) -> Any:
    if plan.notes and (stated := _CHUNK.fullmatch(plan.notes[-1])):
        plan = dataclasses.replace(plan, notes=plan.notes[:-1], chunk_bytes=int(stated[1]))
    if not (plan.chunk_bytes and plan.least_chunk_tokens):
        raise ValueError("its chunks have the size 0")
    for block in plan.blocks:
        if (block.tiles > 1) != bool(block.tiled) or (block.tiled and block.keep is not None):
            raise ValueError(f"block {block.name!r} needs both `tiles` and `tiled` or neither, and with them no `keep`")
    return plan


def _convert(value: Any, hint: Any, where: str, version: int) -> Any:
    options = typing.get_args(hint)
    if isinstance(hint, types.UnionType):  # always with None
        return None if value is None else _convert(value, options[0], where, version)
    if dataclasses.is_dataclass(hint) and isinstance(value, dict):
        fields = _fields_of(hint, version)
        if odd := sorted(fields.keys() ^ value.keys()):
            raise ValueError(f"{where} {'lacks' if odd[0] in fields else 'has an unknown field'} {odd[0]!r}")
        return hint(**{name: _convert(value[name], kind, f"{where}.{name}", version) for name, kind in fields.items()})  # type: ignore[operator]
    if typing.get_origin(hint) is tuple and isinstance(value, list):
        hints = options[:1] * len(value) if options[-1] is Ellipsis else options
        if len(hints) == len(value):
            return tuple(
                _convert(item, kind, f"{where}[{i}]", version) for i, (item, kind) in enumerate(zip(value, hints))
            )
    elif hint in (int, float):
        if type(value) in (int, hint) and 0 <= value < math.inf:
            return value
    elif type(value) is hint:
        return value
    raise ValueError(f"{where} is {value!r:.40}")
