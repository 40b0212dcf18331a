"""Which values of a joint graph take memory.

Views never do. With a fusing compiler nor do element-wise results, unless storing them frees
something larger.
"""

from typing import Any

from torch import fx

from fxstruct._ir.cost import op_name
from fxstruct._ir.joint import JointGraph
from fxstruct._ir.nodes import Role, is_kept

MAX_FUSED_NODES = 40
STORE_IF_FREES = 1.5  # times its own size
BROADCAST = 16  # a value this much smaller than all its readers is computed once, not for each element


def stored_nodes(joint: JointGraph) -> set[fx.Node]:
    stage, count = {}, 0
    for node in joint.nodes:  # a stage is a run of nodes between library kernels; only it can fuse
        count += joint.roles[node] is Role.LIBRARY
        stage[node] = (node in joint.forward, count)
    spread = _spreads(joint, stage)
    stored = set()
    leaves: dict[fx.Node, set[fx.Node]] = {}
    work: dict[fx.Node, int] = {}
    for node in joint.nodes:
        role = joint.roles[node]
        if role is Role.POINTWISE:
            sources = [joint.base(source) for source in node.all_input_nodes]
            leaves[node] = set().union(*({s} if s in stored else leaves.get(s, ()) for s in sources))
            work[node] = MAX_FUSED_NODES if "inductor_rand" in op_name(node) else 1
            work[node] += max((work.get(s, 0) for s in sources if s not in stored), default=0)
            if not _is_worth_storing(joint, node, stage, spread, leaves[node], work[node]):
                continue
        if role not in (Role.INPUT, Role.VIEW):
            stored.add(node)
    return stored


def _spreads(joint: JointGraph, stage: dict[fx.Node, Any]) -> dict[fx.Node, int]:
    """For each node, the size of the largest element-wise result that it could be fused into."""
    found: dict[fx.Node, int] = {}
    for node in reversed(joint.nodes):
        users = joint.consumers(node) if joint.roles[node] is Role.POINTWISE else []
        fusible = (u for u in users if joint.roles.get(u) is Role.POINTWISE and stage[u] == stage[node])
        found[node] = max([joint.size(node), *map(found.__getitem__, fusible)])
    return found


def _is_worth_storing(
    joint: JointGraph,
    node: fx.Node,
    stage: dict[fx.Node, Any],
    spread: dict[fx.Node, int],
    leaves: set[fx.Node],
    work: int,
) -> bool:
    consumers = joint.consumers(node)
    if any(joint.roles.get(user) in (None, Role.LIBRARY, Role.SCALAR) for user in consumers):
        return True
    if op_name(node) in ("full", "scalar_tensor"):
        return False  # as one more read, a constant could make Inductor store a wide value that has many
    region = joint.regions.get(node)
    if region and any(
        user in joint.forward and joint.regions.get(user, ())[: len(region)] != region for user in consumers
    ):
        return True
    distant = [user for user in consumers if stage[user] != stage[node]]
    if is_kept(node) and (distant or not all(map(is_kept, consumers))):
        return True
    size = joint.size(node)
    return bool(distant) and (
        work >= MAX_FUSED_NODES
        or sum(map(joint.size, leaves)) >= STORE_IF_FREES * size
        or sum(map(joint.size, distant)) >= BROADCAST * size
        or max(spread[user] for user in distant) >= BROADCAST * size
    )
