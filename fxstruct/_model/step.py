"""The memory and cost model: a joint graph as a planning problem, and a schedule as a timeline."""

import heapq
import re
from collections import Counter, defaultdict
from typing import Any

import torch
from torch import fx

from fxstruct._compat import torch_aot, torch_ops
from fxstruct._model import cost
from fxstruct._model.joint import JointGraph, Kernel, Role, has_effects, is_kept, is_mutation, is_random
from fxstruct._model.origin import Origin, module_path, origin_of
from fxstruct._model.scratch import scratch
from fxstruct._model.sizes import Dims, Size, bytes_of, evaluator
from fxstruct._model.timeline import Allocation, Timeline, Use
from fxstruct._search.problem import Labels, Lifetimes, Op, Problem, Schedule
from fxstruct._search.segments import interior

_PURE_HIGHER_ORDER = ("flex_attention", "triton_kernel_wrapper_functional", "auto_functionalized_v2")
_BLOCK_INDEX = re.compile(r"\.\d+\b|^\d+\b")


class StepModel:
    """Numbers the kernels and buffers of a joint graph. Sizes stay symbolic until `problem`."""

    def __init__(self, joint: JointGraph, replays_random: bool) -> None:
        self.joint, self._replays_random = joint, replays_random
        copies = [Kernel(node, [], [node], [], []) for node in joint.copied]
        self.boundary = len(copies) + len(joint.forward_kernels)
        self.outputs, self.gradients = joint.output_buffers(False), joint.output_buffers(True)
        held_tangents = [] if torch_aot.frees_tangents() else joint.tangents
        # None stands for the boundary, for the arrival of the tangents, and for the end.
        self.kernels: list[Kernel | None] = [*copies, *joint.forward_kernels, None, None]
        self.kernels += [*_free_early(joint), None]
        self._ends = {
            self.boundary: (self.outputs, []),
            self.boundary + 1: ([], joint.tangents),
            len(self.kernels) - 1: (list(dict.fromkeys([*self.gradients, *held_tangents])), []),
        }
        self.buffers = [node for index in range(len(self.kernels)) for node in self._accesses(index)[1]]
        self._number = {node: number for number, node in enumerate(self.buffers)}
        self.sizes = [0 if is_mutation(node) else bytes_of(node.meta.get("val")) for node in self.buffers]
        self.workspaces = [self._workspace(kernel) if kernel else 0 for kernel in self.kernels]
        devices = Counter(t.device for node in self.buffers for t in cost.tensors_of(node)[:1])
        self.device = max(devices, key=lambda d: (d.type != "cpu", devices[d]), default=torch.device("cpu"))
        self._problems: dict[Any, Problem] = {}

    def _workspace(self, kernel: Kernel) -> Size:
        is_call = self.joint.roles[kernel.root] is Role.LIBRARY and not is_mutation(kernel.root)
        return scratch(kernel.root, channels_last=self.joint.fuses) if is_call else 0

    def _accesses(self, index: int) -> tuple[list[fx.Node], list[fx.Node]]:
        kernel = self.kernels[index]
        return (kernel.reads, kernel.writes) if kernel else self._ends[index]

    def problem(self, dims: Dims) -> Problem:
        key = frozenset(dims.items())
        if key not in self._problems:
            self._problems = {key: self._problem(evaluator(dims))}
        return self._problems[key]

    def output_numbers(self) -> frozenset[int]:
        return frozenset(self._number[node] for node in self.outputs)

    def _problem(self, evaluate: Any) -> Problem:
        sizes = [evaluate(size) for size in self.sizes]
        rates = cost.rates_for(self.device)
        ops = []
        for index, kernel in enumerate(self.kernels):
            reads, writes = (tuple(self._number[node] for node in nodes) for nodes in self._accesses(index))
            if kernel is None or not kernel.fused:
                ops.append(Op(reads, writes))
                continue
            root = kernel.root
            moved = sum(sizes[buffer] for buffer in reads + writes)
            if cost.op_name(root) != "embedding":  # a lookup reads only the rows it returns
                moved += sum(evaluate(bytes_of(node.meta.get("val"))) for node in kernel.inputs)
            half = any(tensor.element_size() < 4 for tensor in cost.tensors_of(root)[:1])
            operations = sum(evaluate(cost.arithmetic(node)) for node in kernel.fused)
            seconds = cost.seconds(rates, evaluate(cost.flops(root)), half, operations, moved)
            repeatable = index < self.boundary and self._is_repeatable(root)
            in_place = self.joint.roles[root] is Role.POINTWISE and cost.op_name(root) != "clone"
            ops.append(Op(reads, writes, seconds, repeatable, evaluate(self.workspaces[index]), in_place))
        regions = [
            self.joint.regions.get(kernel.root) if kernel else None
            for kernel in self.kernels[: self.boundary]
        ]
        outermost = [calls[0] if calls else None for calls in regions]
        must_recompute = frozenset(interior(Problem(ops, sizes, self.boundary), outermost))
        return Problem(
            ops, sizes, self.boundary, must_recompute=must_recompute, segmentations=[regions, *self._blocks()]
        )

    def _is_repeatable(self, node: fx.Node) -> bool:
        if self.joint.roles[node] is Role.SCALAR or is_kept(node) or has_effects(node):
            return False
        if node.meta.get("unbacked_bindings") or cost.op_name(node) == "inductor_seeds":
            return False
        if not isinstance(node.target, torch_ops.OpOverload):
            return cost.op_name(node) in _PURE_HIGHER_ORDER
        return not is_random(node) or (self._replays_random and node.kwargs.get("generator") is None)

    def _blocks(self) -> list[Labels]:
        """The forward cut at numbered modules: at the stages, at the blocks in them, and so on."""
        paths = [module_path(kernel.root) if kernel else "" for kernel in self.kernels[: self.boundary]]
        prefixes = [[path[: match.end()] for match in _BLOCK_INDEX.finditer(path)] for path in paths]
        levels: list[Labels] = []
        for depth in range(min(2, max(map(len, prefixes), default=0))):
            labels, current = [], None
            for path, found in zip(paths, prefixes, strict=True):
                if path:  # Inductor's rewrites lose the module, and stay with their neighbours
                    current = found[min(depth, len(found) - 1)] if found else None
                labels.append(current)
            levels.append(labels)
        return levels

    def timeline(self, problem: Problem, schedule: Schedule) -> Timeline:
        lives = Lifetimes(Problem(problem.ops, problem.sizes, problem.boundary), schedule)
        overwritten = set(lives.overwritten.values())
        outputs, gradients = set(self.outputs), set(self.gradients)
        allocations = []
        for copy, buffer in enumerate(lives.buffer):
            node, birth = self.buffers[buffer], lives.birth[copy]
            if birth < self.boundary:
                use = Use.OUTPUT if node in outputs else Use.ACTIVATION
            elif schedule[birth] < self.boundary:
                use = Use.RECOMPUTED
            else:
                use = Use.GRADIENT if node in gradients else Use.TEMPORARY
            if self.sizes[buffer] != 0:
                end = lives.death[copy] - (copy in overwritten)
                allocations.append(Allocation(self.sizes[buffer], birth, end, use, self.origin(node)))
        for step, index in enumerate(schedule):
            if (kernel := self.kernels[index]) and self.workspaces[index] != 0:
                allocations.append(
                    Allocation(self.workspaces[index], step, step, Use.TEMPORARY, origin_of(kernel.root))
                )
        return Timeline(allocations, self.boundary, len(schedule))

    def origin(self, node: fx.Node) -> Origin:
        return Origin("an output's gradient") if node in self.joint.tangents else origin_of(node)


def _free_early(joint: JointGraph) -> list[Kernel]:
    """Backward in autograd's order, but a fusible kernel runs as soon as that frees memory."""
    kernels = joint.backward_kernels
    made = {node for kernel in kernels for node in kernel.writes}
    readers: dict[fx.Node, set[int]] = defaultdict(set)
    for index, kernel in enumerate(kernels):
        for node in kernel.reads:
            readers[node].add(index)
    pending = set(made)
    order: dict[int, Kernel] = {}

    def pays(index: int) -> bool:
        kernel = kernels[index]
        if joint.roles[kernel.root] not in (Role.POINTWISE, Role.FUSING) or has_effects(kernel.root):
            return False
        sources = [node for node in kernel.reads if node in made]
        if not sources or not pending.isdisjoint(sources):
            return False
        size = sum(map(joint.size, kernel.writes))
        freed = sum(joint.size(node) for node in sources if readers[node] == {index})
        return freed >= size or 64 * size <= max(map(joint.size, sources))

    for first in range(len(kernels)):
        queue = [first]
        while queue:
            index = heapq.heappop(queue)
            if index in order or not (index == first or pays(index)):
                continue
            kernel = order[index] = kernels[index]
            pending.difference_update(kernel.writes)
            for node in kernel.reads:
                readers[node].discard(index)
            for node in (*kernel.reads, *kernel.writes):
                if node in made and len(readers[node]) < 16:
                    for reader in readers[node]:
                        heapq.heappush(queue, reader)
    return list(order.values())
