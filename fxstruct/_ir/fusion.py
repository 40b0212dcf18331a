"""Which values of a joint graph take memory.

Views never do. With a fusing compiler nor do element-wise results, unless storing them frees
something larger.
"""

from torch import fx

from fxstruct._config import MAX_FUSED_NODES, STORE_IF_BROADCAST, STORE_IF_FREES
from fxstruct._ir.cost import op_name
from fxstruct._ir.joint import JointGraph
from fxstruct._ir.nodes import Role, is_kept


def stored_nodes(joint: JointGraph) -> set[fx.Node]:
    """Return the nodes whose values are written to memory. The others are views, inputs or fused away."""
    stage, count = {}, 0
    for node in joint.nodes:  # a stage is a run of nodes between library kernels; only it can fuse
        count += joint.roles[node] is Role.LIBRARY
        stage[node] = (node in joint.forward, count)
    spread: dict[fx.Node, int] = {}  # the size of the largest result that each node could be fused into
    for node in reversed(joint.nodes):
        users = joint.consumers(node) if joint.roles[node] is Role.POINTWISE else []
        fusible = (u for u in users if joint.roles.get(u) is Role.POINTWISE and stage[u] == stage[node])
        spread[node] = max([joint.size(node), *map(spread.__getitem__, fusible)])
    stored: set[fx.Node] = set()
    leaves: dict[fx.Node, set[fx.Node]] = {}  # the stored values that each node is computed from
    work: dict[fx.Node, int] = {}  # the longest chain of fused operators that ends in it

    def is_worth_storing(node: fx.Node) -> bool:
        consumers = joint.consumers(node)
        if any(joint.roles.get(user) in (None, Role.LIBRARY, Role.SCALAR) for user in consumers):
            return True
        if op_name(node) in ("full", "scalar_tensor"):
            return False  # as one more read, a constant could make Inductor store a wide value that has many
        region = joint.regions.get(node, ())
        if any(u in joint.forward and joint.regions.get(u, ())[: len(region)] != region for u in consumers):
            return True
        distant = [user for user in consumers if stage[user] != stage[node]]
        if is_kept(node) and (distant or not all(map(is_kept, consumers))):
            return True
        size = joint.size(node)
        return bool(distant) and (
            work[node] >= MAX_FUSED_NODES
            or sum(map(joint.size, leaves[node])) >= STORE_IF_FREES * size
            or sum(map(joint.size, distant)) >= STORE_IF_BROADCAST * size
            or max(spread[user] for user in distant) >= STORE_IF_BROADCAST * size
        )

    for node in joint.nodes:
        role = joint.roles[node]
        if role is Role.POINTWISE:
            sources = [joint.base(source) for source in node.all_input_nodes]
            leaves[node] = set().union(*({s} if s in stored else leaves.get(s, ()) for s in sources))
            work[node] = MAX_FUSED_NODES if "inductor_rand" in op_name(node) else 1
            work[node] += max((work.get(s, 0) for s in sources if s not in stored), default=0)
        if role not in (Role.INPUT, Role.VIEW) and (role is not Role.POINTWISE or is_worth_storing(node)):
            stored.add(node)
    return stored
