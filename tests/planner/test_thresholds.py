"""The order in which a step that does not fit tiles more."""

from fxstruct._planner.model.operator_trace import OperatorTrace, TiledBlocks
from fxstruct._planner.model.thresholds import Thresholds

GIB = 2**30


def test_whole_blocks_start_from_the_usual_tile_and_tightening_ends():
    trace, steps = OperatorTrace(0, tiled=TiledBlocks(declined=GIB // 2)), [Thresholds.first(64 * GIB)]
    while len(steps) < 20 and (tighter := steps[-1].tighter(trace, 64 * GIB, True)) != steps[-1]:
        steps.append(tighter)
    shrinking = [(steps[0].tile // step.tile, step.hidden <= GIB // 2) for step in steps]
    assert shrinking == [(times, tiles_blocks) for tiles_blocks in (False, True) for times in (1, 4, 16)]
