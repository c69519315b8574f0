"""Which output heads a plan may chunk, and what to tell the user about those that it may not."""

from torch import nn

from ckptwrap import chunked
from ckptwrap.modules.blocks import named_parts


def chunkable_heads(model: nn.Module, blocks: dict[str, nn.Module]) -> tuple[tuple[str, ...], list[str]]:
    """Return the names of the heads that can be chunked, and a note on each that cannot."""
    names = {id(part): name for name, part in named_parts(model).items()}
    in_blocks = {id(part) for block in blocks.values() for part in block.modules()}
    found = chunked.find_heads(model)
    heads, reasons = [], [] if found else ["the model has no linear output head."]
    for path, head in found.items():
        if id(head) in in_blocks:
            reasons.append(f"'{path}' is inside a block. If it is the head, leave it out with `blocks=`.")
        elif (reason := chunked.why_not(model, path)) is not None:
            reasons.append(reason)
        else:
            heads.append(names[id(head)])
    return tuple(heads), [_declined(reason) for reason in reasons]


def why_unchunked(report: chunked.Report) -> str | None:
    """Return a note if a step with chunked heads needed the full logits or never used them, and otherwise None."""
    if report.materialised:
        return _declined(f"the step needs the full logits for {'; '.join([*dict.fromkeys(report.materialised)][:3])}.")
    unused = "no loss is computed from the head's output. If a library fuses the head itself, that is left to it."
    return None if report.chunked else _declined(unused)


def _declined(reason: str) -> str:
    return f"The loss is not chunked: {reason}"
