"""Which edges between blocks to keep, where even those take too much.

Backward recomputes the others from the kept one before them, a group of blocks at a time.
"""

import math


def fewest_alive(blocks: int) -> int:
    """Each group is a block shorter than the one before, whose first edge is still kept."""
    return math.ceil(math.sqrt(2 * blocks + 0.25) - 0.5)


def kept_edges(blocks: int, alive: int) -> set[int]:
    """As many as leave at most `alive` in memory at once. Edge `n` follows the first `n` blocks."""
    kept: set[int] = set()
    edge, room = 0, max(alive, fewest_alive(blocks))
    while blocks - edge > room:
        edge += min(room, blocks - edge - room + 1)
        kept.add(edge)
        room -= 1
    return kept | set(range(edge, blocks + 1))
