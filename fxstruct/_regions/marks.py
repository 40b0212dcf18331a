"""Which module gets which region, for a choice of blocks and of what they keep."""

from torch import nn

from fxstruct._errors import OptionError
from fxstruct._regions.label import Region, Warned
from fxstruct._regions.policy import Choices, split_choices
from fxstruct._regions.selectors import Selector, matching, no_match


def check_offload(offload: object) -> None:
    if not isinstance(offload, bool):
        raise OptionError(
            f"offload= is True or False, not {offload!r}. What a region stores is chosen by keep=."
        )


def kept_submodules(blocks: list[nn.Module], selectors: list[Selector]) -> list[nn.Module]:
    found = []
    for selector in selectors:
        matches = [
            m for block in blocks for m in matching(block, selector, anywhere=True).values() if m is not block
        ]
        if not matches:
            raise OptionError(f"keep=: {no_match(blocks[0], selector, also=('matmul', 'attention'))}")
        found += matches
    return found


def marks_for(blocks: dict[str, nn.Module], keep: Choices, offload: bool = False) -> dict[nn.Module, Region]:
    """The marks that make `blocks` regions. Raises before anything has been changed."""
    kept_ops, submodules = split_choices(keep)
    stored = kept_submodules(list(blocks.values()), submodules)
    marks = {module: Region(type(module).__name__, stored=True) for module in stored}
    warned = Warned()  # shared, so that like blocks warn once between them
    return marks | {
        module: Region(name, kept_ops, warned=warned, offload=offload) for name, module in blocks.items()
    }
