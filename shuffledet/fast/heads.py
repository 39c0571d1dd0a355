"""A head's branches do not depend on each other, so in a CUDA graph they run side by side."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from shuffledet.fast.exact import is_ours
from shuffledet.fast.streams import recording, side_by_side
from shuffledet.model.heads.detect import Detect, as_cells
from shuffledet.model.heads.outputs import HeadOutput
from shuffledet.model.heads.segment import Segment


def run_head(head: Detect, maps: Sequence[Tensor]) -> HeadOutput:
    """`head(maps)`."""
    if not (recording(maps[0].device) and type(head) in (Detect, Segment) and is_ours(head)):
        return head(maps)
    kinds, whole = [head.box_branches, head.class_branches], []
    if isinstance(head, Segment):
        kinds, whole = [*kinds, head.coefficient_branches], [partial(head.prototypes, maps[0])]
    works = [partial(branch, x) for branches in kinds for branch, x in zip(branches, maps, strict=True)]
    results = iter(side_by_side(works + whole, maps[0].device))
    return HeadOutput(*[as_cells([next(results) for _ in maps]) for _ in kinds], *results)
