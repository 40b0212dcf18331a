"""Reading an FX graph of any vocabulary as terms, by running it once on fake tensors."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxstruct._compat import torch_fakes, torch_modules, torch_ops
from fxstruct._sizes import expression
from fxstruct._structure import tensors_in
from fxstruct._tiling.lowering import Lowering, storage_of
from fxstruct._tiling.products import FrozenProduct
from fxstruct._tiling.terms import Term, ancestry, leaf

_QUERIES = frozenset({
    "size", "dim", "ndim", "numel", "shape", "dtype", "device", "sym_size", "sym_numel", "is_floating_point",
    "_assert_tensor_metadata",
})  # fmt: skip
_TORCH_MODULES = ("torch", "_operator", "operator", "builtins")

Location = tuple[fx.Node, int | None] | str  # a node, or one of its results, or the path of a module's tensor


@dataclasses.dataclass(eq=False)
class NodeCall:
    """One node of the graph."""

    node: fx.Node
    position: int
    reads: dict[fx.Node, list[Term]]  # the tensors in each input node, as they were at the time
    has_grad: bool
    value: Any = None
    makes: list[Term] = dataclasses.field(default_factory=list)
    is_movable: bool = False  # its terms can stand in for it, anywhere
    is_query: bool = False  # it reads no data

    @property
    def operands(self) -> list[Term]:
        return [term for terms in self.reads.values() for term in terms]

    @property
    def name(self) -> str:
        return torch_ops.name_of(self.node.target)


class GraphReading(fx.Interpreter):
    """The calls of one graph."""

    def __init__(self, module: fx.GraphModule, fake_mode: Any, by_batch: bool = False) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback = False
        self.owner, self.by_batch, self._fake_mode = module, by_batch, fake_mode
        self.calls: list[NodeCall] = []
        self.locations: dict[Term, Location] = {}  # where the graph holds a term
        self.overwritten_at: dict[Term, NodeCall] = {}
        self.aliased: dict[Term, NodeCall] = {}  # changed by a write that its terms do not show
        self.failure: Exception | None = None
        self._terms: dict[int, Term] = {}  # by the id of a fake
        self._sharing: dict[int, dict[int, Tensor]] = defaultdict(dict)  # the fakes in each storage
        self._outside: set[int] = set()  # storages that the caller can see
        self._seen: set[Term] = set()
        self._floats: dict[fx.Node, Term] = {}  # each float that may vary, as a tensor with no dimension

    def run_node(self, node: fx.Node) -> Any:
        reads = {source: self.terms_of(self.env[source]) for source in node.all_input_nodes}
        call = NodeCall(node, len(self.calls), reads, torch.is_grad_enabled())
        self.calls.append(call)
        if isinstance(number := node.meta.get("example_value"), torch.SymFloat):
            call.value = number  # Dynamo lets a float attribute vary, by reading it from a tensor
            self._note_float(node)
        elif node.op.startswith("call_"):
            try:
                self._lower(call)
            except Exception as error:  # go on, so that later nodes still leave autocast and the like
                self.failure = self.failure or error
        else:
            call.value = self._faked(super().run_node(node))
            self._outside.update(map(storage_of, tensors_in(call.value)))
        parts = enumerate(call.value) if isinstance(call.value, (tuple, list)) else [(None, call.value)]
        for tensor in tensors_in(call.value):
            if id(tensor) not in self._terms:
                self._set(tensor, leaf(tensor))
        for part, tensor in parts:
            if isinstance(tensor, Tensor):
                self.locations.setdefault(self._terms[id(tensor)], (node, part))
        return call.value

    def terms_of(self, value: object) -> list[Term]:
        return [self._terms[id(tensor)] for tensor in tensors_in(value)]

    def _note_float(self, node: fx.Node) -> None:
        term = self._floats[node] = leaf(torch.empty((), dtype=torch.float64, device="cpu"))
        self._seen.add(term)
        self.locations[term] = node, None

    def _faked(self, value: Any) -> Any:
        is_real = isinstance(value, Tensor) and not torch_fakes.is_fake(value)
        return self._fake_mode.from_tensor(value, static_shapes=True) if is_real else value

    def _set(self, tensor: Tensor, term: Term) -> None:
        self._terms[id(tensor)] = term
        self._sharing[storage_of(tensor)][id(tensor)] = tensor
        self._seen.add(term)

    def _lower(self, call: NodeCall) -> None:
        """Run one call on fakes, and mark it movable if its terms describe all that it does."""
        node = call.node
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if isinstance(node.target, FrozenProduct):
            self._note_product(call, *args)
            return
        function, own = functools.partial(getattr(self, node.op), node.target), list[Tensor]()
        if node.op == "call_module":
            function, own = self._with_fake_state(str(node.target))
        operands = [*tensors_in((args, kwargs)), *own]
        if isinstance(node.target, torch_ops.HigherOrderOperator):
            call.value = function(args, kwargs)
            self._note_writes(call, operands if "mutation" in call.name else [], None)
            return
        floats = {self.env[s].node.expr: self._floats[s] for s in node.all_input_nodes if s in self._floats}
        lowering = Lowering([(tensor, self._terms[id(tensor)]) for tensor in operands], floats, self.by_batch)
        if operands:
            call.value = lowering.run(function, (args, kwargs), {})
        else:  # it may switch autocast, which a lowering would switch back in part
            with lowering:
                call.value = function(args, kwargs)
        results = {tensor: lowering.result(tensor) for tensor in (*tensors_in(call.value), *lowering.written)}
        call.is_query = not results and (args[1] if node.target is getattr else call.name) in _QUERIES
        if not self._note_writes(call, lowering.written, lowering) or not self._is_torchs(node):
            return
        made = [t for t in ancestry(results.values(), self._seen.__contains__) if t not in self._seen]
        is_random = any(term.is_random for term in made)
        unchanged = [t for t in results if id(t) in self._terms and not any(t is w for w in lowering.written)]
        if not results or not lowering.is_exact or is_random or any(results[t] in made for t in unchanged):
            self._forget(call, [t for t in unchanged if t.requires_grad != self._terms[id(t)].requires_grad])
            self._forget(call, lowering.written)
            return
        call.is_movable, call.makes = True, made
        self._seen.update(made)
        for tensor, term in results.items():
            self._set(tensor, term)
        for source, terms in call.reads.items():  # an assignment to an item returns nothing
            if any(self.env[source] is tensor for tensor in lowering.written) and call.value is None:
                self.locations[self._terms[id(self.env[source])]] = self.locations[terms[0]]

    def _note_product(self, call: NodeCall, rows: Tensor, others: Sequence[Any]) -> None:
        call.value = call.node.target(rows, others)  # type: ignore[operator]
        rest = tuple(self._terms[id(arg)] if isinstance(arg, Tensor) else expression(arg) for arg in others)
        arguments = {"rows": self._terms[id(rows)], "others": rest}
        term = Term(call.value, call.node.target, arguments, requires_grad=call.value.requires_grad)
        call.is_movable, call.makes = True, [term]
        self._set(call.value, term)

    def _note_writes(self, call: NodeCall, written: Sequence[Tensor], lowering: Lowering | None) -> bool:
        """Whether the call's terms show all that it writes. If not, what it writes starts afresh."""
        storages = set(map(storage_of, written))
        sharing = [tensor for storage in storages for tensor in self._sharing[storage].values()]
        self.overwritten_at.update({self._terms[id(tensor)]: call for tensor in sharing})
        is_shown = lowering is not None and len(sharing) <= 1 and self._outside.isdisjoint(storages)
        if not is_shown or not self._is_torchs(call.node):
            self._forget(call, sharing)
        return is_shown

    def _forget(self, call: NodeCall, tensors: Sequence[Tensor]) -> None:
        """Give each of `tensors` a new leaf term, because `call` changed it in a way that no term shows."""
        for tensor in tensors:
            old, new = self._terms[id(tensor)], leaf(tensor)
            self.aliased[old] = self.overwritten_at[old] = call
            self._set(tensor, new)
            if old in self.locations:
                self.locations[new] = self.locations[old]

    def _with_fake_state(self, path: str) -> tuple[Any, list[Tensor]]:
        module = self.owner.get_submodule(path)
        state = {name: self._faked(t) for name, t in (*module.named_parameters(), *module.named_buffers())}
        for name, tensor in state.items():
            if id(tensor) not in self._terms:
                self._set(tensor, leaf(tensor))
                self._outside.add(storage_of(tensor))
                self.locations[self._terms[id(tensor)]] = f"{path}.{name}"
        return functools.partial(torch.func.functional_call, module, state), list(state.values())

    def _is_torchs(self, node: fx.Node) -> bool:
        """Whether `node` runs only torch's own code. Other code may do more than call operators."""
        if node.op == "call_method":
            return True
        owner: object = node.target
        if node.op == "call_module":
            module: nn.Module = self.owner.get_submodule(str(node.target))
            if any(map(torch_modules.has_hooks, module.modules())):
                return False
            owner = type(module)
        return (getattr(owner, "__module__", None) or "torch").partition(".")[0] in _TORCH_MODULES


def read(
    module: fx.GraphModule, fakes: Sequence[Any], fake_mode: Any, by_batch: bool = False
) -> GraphReading:
    """Read the graph as terms. `fakes` stand for its placeholders, and are left as they are.

    `by_batch` is as for `Lowering`.
    """

    def own(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        alias = value.detach().requires_grad_(value.requires_grad)
        return alias if value.is_leaf else alias.clone()  # which may be written in place

    reading = GraphReading(module, fake_mode, by_batch=by_batch)
    with torch.set_grad_enabled(torch.is_grad_enabled()), torch_fakes.running_on_fakes(fake_mode):
        reading.run(*map(own, fakes), enable_io_processing=False)
    if reading.failure:
        raise reading.failure
    return reading
