"""Small programs in which a checkpointed model must match the plain one in everything observable."""

from tests.cases import autograd, contexts, kernels, memory, state, structure, subclass, tracing

KINDS = {
    "Structures": structure,
    "State": state,
    "Randomness and context": contexts,
    "Autograd": autograd,
    "Subclasses": subclass,
    "Foreign kernels": kernels,
    "Tracing and compiled code": tracing,
    "Memory is freed": memory,
}


def cases_of(module):
    return [f for f in vars(module).values() if isinstance(getattr(f, "flags", None), set)]


CASES = [build for module in KINDS.values() for build in cases_of(module)]
