"""Records a forward's operators as steps and values. Whatever it cannot be sure to compute again, it holds."""

import weakref
from typing import Any

import torch
from torch import Tensor

from ckptwrap import _compat
from ckptwrap.engine import generators, masks, memory, messages, operators
from ckptwrap.engine.habits import Habits
from ckptwrap.engine.keep import Key, Policy
from ckptwrap.engine.values import Argument, Step, Value, returned_tensors

_COMPOUND = (Tensor, list, tuple)


class Cell:
    """A storage that forward has touched, and its current value."""

    __slots__ = ("checksum", "external", "holder", "is_blank", "maker", "saves", "storage", "value", "was_written")

    def __init__(self, storage: torch.UntypedStorage, value: Value, maker: str, external: bool = False) -> None:
        self.storage, self.value, self.maker, self.external = weakref.ref(storage), value, maker, external
        self.holder: Tensor | None = None  # a tensor on the storage, while the value is held there
        self.is_blank = self.was_written = False
        self.checksum: int | None = None
        self.saves: list = []

    def hold(self, tensor: Tensor) -> None:
        self.value.storage, self.value.step = tensor.untyped_storage(), None
        self.holder, self.is_blank = tensor, False


class Recorder(_compat.DispatchMode):
    def __init__(self, name: str, paths: dict[int, str], policy: Policy, habits: Habits) -> None:
        super().__init__()
        self.name = name
        self.cells: dict[int, Cell] = {}
        self.frame: Any = None  # of the call that is being recorded
        self.overwritten: list[tuple[Any, Tensor]] = []  # saved tensors whose storage was written afterwards
        self._paths, self._policy, self._habits = paths, policy, habits
        self._turns: dict[tuple[str, str], int] = {}
        self._steps = self._values = 0
        self._auditing = not habits.audited
        self._is_profiled = type(self).recorded is not Recorder.recorded
        self._needs_paths = self._is_profiled or policy.names_modules

    @_compat.untraced
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        facts = operators.known.get(id(func)) or operators.facts_of(func)
        if facts.is_view:
            return facts.call(*args, **kwargs) if kwargs else facts.call(*args)
        path = self._paths.get(id(_compat.calling_module(self.frame)), "") if self._needs_paths else ""
        place = path, facts.name
        turn = self._turns[place] = self._turns.get(place, -1) + 1
        key = path, facts.name, turn
        if key not in self._habits.audited:
            self._auditing = True
            self._habits.audited.add(key)
        if facts.is_plain and not (kwargs or self._auditing or self._is_profiled):
            return self._record_plain(facts, key, args)
        return self._record(facts, key, args, kwargs or {})

    def _record_plain(self, facts: operators.Facts, key: Key, args: Any) -> Any:
        """`_record` for the common case, at a third of its cost. What a kept operator reads does not matter."""
        step = None
        if (kept := self._policy.wholly.get(key)) is None:
            kept = self._policy.keeps_all(key, facts.kind)
        if not kept:
            step = self._plain_step(facts, args)
        result = facts.call(*args)
        number = 0
        for position, tensor in enumerate((result,) if type(result) is Tensor else returned_tensors(result)):
            if not memory.is_dense(tensor):
                continue
            storage = tensor.untyped_storage()
            if (cell := self.cells.get(id(storage))) is not None and cell.storage() is storage:
                continue
            value = Value(self._values, storage.nbytes())
            self._values += 1
            cell = self.cells[id(storage)] = Cell(storage, value, facts.name)
            if step is None or (self._needs_paths and self._policy.keeps(key, facts.kind, number)):
                value.storage, cell.holder = storage, tensor
            else:
                value.step = step
                step.results.append((position, weakref.ref(value)))
            number += 1
        return result

    def _plain_step(self, facts: operators.Facts, args: Any) -> Step | None:
        """None if an argument cannot be described."""
        step = Step(self._steps, facts.operator)
        self._steps += 1
        described: list = []
        for item in args:
            step.args.append(self._describe(item, step, described) if isinstance(item, _COMPOUND) else item)
        step.settings = facts.read_settings()
        return step if len(described) == len(step.reads) else None

    def _record(self, facts: operators.Facts, key: Key, args: Any, kwargs: dict[str, Any]) -> Any:
        func = facts.operator
        step = Step(self._steps, func)
        self._steps += 1
        written = facts.written(args, kwargs) if facts.writes else []
        repeatable = not facts.allocates and self._read(step, facts, args, kwargs, written) and facts.is_repeatable
        if repeatable and facts.is_random and facts.draws(args, kwargs):
            repeatable = self._note_generator(step, facts, args, kwargs)
        if written:
            written = [tensor for tensor in written if memory.is_dense(tensor)]
            repeatable = self._before_write(step, facts, written, repeatable)
        if repeatable:
            step.settings = facts.read_settings()

        result = self.execute(func, args, kwargs)

        returned = returned_tensors(result)
        made = []
        for position, tensor in enumerate(returned):
            if isinstance(tensor, Tensor) and memory.is_dense(tensor) and self._known(tensor) is None:
                storage = tensor.untyped_storage()
                cell = self.cells[id(storage)] = Cell(storage, self._new_value(storage), facts.name)
                made.append((position, cell, tensor))
        for position, tensor in enumerate(written, len(returned)):
            cell = self._known(tensor)  # type: ignore[assignment]
            if cell is not None and all(cell is not other for _, other, _ in made):
                self._advance(cell, tensor, facts.name)
                made.append((position, cell, tensor))
        for number, (position, cell, tensor) in enumerate(made):
            if facts.allocates:
                cell.is_blank = True
                continue
            keeps = not repeatable or cell.external or self._policy.keeps(key, facts.kind, number)
            if keeps and facts.is_mask and not cell.external and _fills_storage(tensor):
                flat = tensor.as_strided((tensor.numel(),), (1,))
                cell.value.packed, cell.value.mask_dtype = masks.pack(flat), tensor.dtype
            elif keeps:
                cell.hold(tensor)
            else:
                cell.value.step = step
                step.results.append((position, weakref.ref(cell.value)))
            if self._auditing:
                cell.checksum = memory.checksum_of(tensor.untyped_storage())
        self.recorded(key, step, repeatable, [cell for _, cell, _ in made], (args, kwargs, result))
        return result

    def execute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def recorded(self, key: Key, step: Step, repeatable: bool, made: list[Cell], call: tuple) -> None:
        """For a profiler to override, like `execute`."""

    def cell_for(self, tensor: Tensor) -> Cell:
        """The cell of a tensor whose contents are about to be relied on."""
        storage = tensor.untyped_storage()
        cell = self.cells.get(id(storage))
        if cell is None or cell.storage() is not storage:
            cell = self.cells[id(storage)] = Cell(storage, self._new_value(storage), "an input", external=True)
            cell.hold(tensor)
        elif cell.is_blank:  # filled by a kernel from outside torch, if at all
            cell.hold(tensor)
        elif cell.checksum is not None:
            self.audit(cell, tensor)
            return cell
        if self._auditing and not memory.is_weight(tensor):
            cell.checksum = memory.checksum_of(tensor.untyped_storage())
        return cell

    def audit(self, cell: Cell, tensor: Tensor) -> None:
        """Look for a write that no operator made."""
        checksum = memory.checksum_of(tensor.untyped_storage())
        if checksum == cell.checksum:
            return
        self._habits.hides_writes = True
        if cell.holder is not None and cell.value.uses > len(cell.saves):
            raise messages.hidden_write(self.name, cell.maker)
        self._advance(cell, tensor, cell.maker)
        cell.hold(tensor)
        cell.checksum = checksum

    def _known(self, tensor: Tensor) -> Cell | None:
        storage = tensor.untyped_storage()
        cell = self.cells.get(id(storage))
        return cell if cell is not None and cell.storage() is storage else None

    def _new_value(self, storage: torch.UntypedStorage) -> Value:
        self._values += 1
        return Value(self._values - 1, storage.nbytes())

    def _read(self, step: Step, facts: operators.Facts, args: Any, kwargs: dict[str, Any], written: list) -> bool:
        """Describe the arguments. False if one of them cannot be."""
        described: list[tuple[Tensor, Argument | None]] = []
        if (facts.ignores_first or facts.overwrites_first) and self._first_is_unread(facts, args):
            first = args[0]
            blank = Argument(None, memory.layout_of(first), (first.untyped_storage().nbytes(), first.device))
            described.append((first, blank))
            step.args = [blank, *(self._describe(item, step, described) for item in args[1:])]
        else:
            step.args = [self._describe(item, step, described) for item in args]
        if kwargs:
            step.kwargs = {name: self._describe(item, step, described) for name, item in kwargs.items()}
        arguments = {id(tensor): argument for tensor, argument in described if argument is not None}
        if written:
            step.writes = [arguments[id(tensor)] for tensor in written if id(tensor) in arguments]
        return all(argument is not None for _, argument in described)

    def _first_is_unread(self, facts: operators.Facts, args: Any) -> bool:
        first = args[0]
        if facts.ignores_first or not memory.is_dense(first):
            return memory.is_dense(first)
        aliased = any(other.untyped_storage() is first.untyped_storage() for other in memory.dense_tensors(args[1:]))
        return _fills_storage(first) and self._known(first) is not None and not aliased

    def _describe(self, item: Any, step: Step, described: list[tuple[Tensor, Argument | None]]) -> Any:
        if not isinstance(item, Tensor):
            return [self._describe(part, step, described) for part in item] if isinstance(item, (list, tuple)) else item
        argument = None
        if memory.is_dense(item):
            value = self.cell_for(item).value
            value.uses += 1
            step.reads.append(value)
            argument = Argument(value, memory.layout_of(item))
        described.append((item, argument))
        return argument

    def _note_generator(self, step: Step, facts: operators.Facts, args: Any, kwargs: dict[str, Any]) -> bool:
        if facts.argument("generator", args, kwargs) is not None:
            return False  # its owner may share it with other threads
        device = kwargs.get("device") or next((arg.device for arg in args if isinstance(arg, Tensor)), "cpu")
        if generators.contended(device := torch.device(device)):
            return False
        source = generators.default_source(device)
        step.draw = source, source.read()
        return True

    def _before_write(self, step: Step, facts: operators.Facts, written: list[Tensor], repeatable: bool) -> bool:
        """Copy held values that would be lost. False if it is cheaper to hold the result than to do so."""
        cells = [cell for cell in map(self._known, written) if cell is not None]
        if facts.is_in_place and any(cell.holder is not None for cell in cells):
            repeatable = False
        for cell in cells:
            value = cell.value
            needed = value.uses - len(cell.saves) - (0 if repeatable else step.reads.count(value))
            if cell.holder is not None and needed > 0:
                assert value.storage is not None
                value.storage, cell.holder = memory.copy_of(value.storage), None
        return repeatable

    def _advance(self, cell: Cell, tensor: Tensor, maker: str) -> None:
        """Start a new value. What autograd saved is the storage, so it follows."""
        old, new = cell.value, self._new_value(tensor.untyped_storage())
        cell.value, cell.maker, cell.holder, cell.checksum = new, maker, None, None
        cell.is_blank, cell.was_written = False, True
        for saved in cell.saves:
            saved.value = new
            if (base := saved.base()) is not None:
                self.overwritten.append((saved, base))
        old.uses -= len(cell.saves)
        new.uses += len(cell.saves)


def _fills_storage(tensor: Tensor) -> bool:
    size = tensor.numel() * tensor.element_size()
    return size > 0 and size == tensor.untyped_storage().nbytes() and 0 not in tensor.stride()
