"""A plan's file: JSON that names its format and version. The dataclasses' annotations are the schema.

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
VERSION = 1
MAX_BYTES = 16 * 2**20


# A file states how many blocks it has, so that the loss of some is seen. That is a last note and not a field, since the
# first release refuses a field that it does not know.
_COUNT = re.compile(r"This plan has (\d{1,9}) blocks\.")


def to_document(plan: Any) -> dict[str, Any]:
    fields = dataclasses.asdict(plan)
    if fields.pop("is_counted"):
        fields["notes"] += (f"This plan has {len(plan.blocks)} blocks.",)
    return json.loads(json.dumps({"format": FORMAT, "version": VERSION, **fields}))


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
        return _with_all_blocks(_convert({**document, "is_counted": False}, cls, "plan"))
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


def _convert(value: Any, hint: Any, where: str) -> Any:
    options = typing.get_args(hint)
    if isinstance(hint, types.UnionType):  # always with None
        return None if value is None else _convert(value, options[0], where)
    if dataclasses.is_dataclass(hint) and isinstance(value, dict):
        fields = {field.name: field.type for field in dataclasses.fields(hint)}
        if odd := sorted(fields.keys() ^ value.keys()):
            raise ValueError(f"{where} {'lacks' if odd[0] in fields else 'has an unknown field'} {odd[0]!r}")
        return hint(**{name: _convert(value[name], kind, f"{where}.{name}") for name, kind in fields.items()})  # type: ignore[operator]
    if typing.get_origin(hint) is tuple and isinstance(value, list):
        hints = options[:1] * len(value) if options[-1] is Ellipsis else options
        if len(hints) == len(value):
            return tuple(_convert(item, kind, f"{where}[{i}]") for i, (item, kind) in enumerate(zip(value, hints)))
    elif hint in (int, float):
        if type(value) in (int, hint) and 0 <= value < math.inf:
            return value
    elif type(value) is hint:
        return value
    raise ValueError(f"{where} is {value!r:.40}")
