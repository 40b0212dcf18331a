"""Patches of torch live beside those of other libraries."""

import types

import torch

from fxstruct._compat import patches, torch_autograd


def patched():
    calls = []
    owner = types.SimpleNamespace(run=lambda: calls.append("torch"))
    return owner, calls, patches.notifying(lambda: owner, "run", lambda: calls.append("ours"))


def cover(owner, calls):
    """Patch as another library would, and return what it would put back."""
    below = owner.run
    owner.run = lambda: (calls.append("theirs"), below())
    return below


def calls_of(owner, calls):
    calls.clear()
    owner.run()
    return calls


def test_a_later_patch_stays_and_ours_is_silent_under_it():
    owner, calls, patch = patched()
    with patches.holding(patch):
        cover(owner, calls)
        theirs = owner.run
        assert calls_of(owner, calls) == ["theirs", "ours", "torch"]
    assert owner.run is theirs and calls_of(owner, calls) == ["theirs", "torch"]
    with patches.holding(patch):
        assert calls_of(owner, calls) == ["ours", "theirs", "torch"]
    assert owner.run is theirs


def test_patches_that_were_covered_do_not_pile_up():
    owner, calls, patch = patched()
    original = owner.run
    for _ in range(3):
        with patches.holding(patch):
            assert owner.run.__wrapped__ is original
            ours = cover(owner, calls)
        owner.run = ours
    with patches.holding(patch):
        assert calls_of(owner, calls) == ["ours", "torch"]
    assert owner.run is original


def test_an_earlier_patch_that_was_undone_does_not_come_back():
    owner, calls, patch = patched()
    original = cover(owner, calls)
    with patches.holding(patch):
        owner.run = original
    assert owner.run is original
    with patches.holding(patch):
        assert calls_of(owner, calls) == ["ours", "torch"]


def test_a_function_is_intercepted_once_and_passes_another_librarys_patch(monkeypatch):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

    def intercept(function, apply, args, kwargs):
        calls.append("ours")
        return apply(*args, **kwargs)

    def theirs(cls, *args):
        calls.append("theirs")
        return ours.__get__(None, cls)(*args)

    # A patch of its own, since a deferred tensor of an earlier test may hold the usual one.
    fresh = patches.SharedPatch(torch_autograd.owner_of_apply, "apply", patches._intercepted)
    monkeypatch.setattr(patches, "_APPLY", fresh)
    owner, calls = torch_autograd.owner_of_apply(), []
    before = vars(owner).get("apply")
    with patches.intercepting_functions(intercept):
        ours, owner.apply = vars(owner)["apply"], classmethod(theirs)
    try:
        assert Double.apply(torch.ones(())) == 2 and calls == ["theirs"]
        with patches.intercepting_functions(intercept):
            assert Double.apply(torch.ones(())) == 2 and calls == ["theirs", "ours", "theirs"]
    finally:
        owner.apply = ours
    with patches.intercepting_functions(None):
        pass
    assert vars(owner).get("apply") is before


def test_an_override_serves_every_instance_and_leaves_the_class_as_it_was():
    class Base:
        def scaled(self, x):
            return 2 * x

    class Derived(Base):
        pass

    patch = patches.overriding(Derived, "scaled", lambda cls, method, args, kwargs: method(*args) + 1)
    with patches.holding(patch):
        assert (Derived().scaled(1), Base().scaled(1)) == (3, 2)
        Base.scaled = lambda self, x: 4 * x
        assert Derived().scaled(1) == 5
    assert "scaled" not in vars(Derived)


def test_compiling_does_not_bring_back_an_override_that_was_covered():
    class Layer(torch.nn.Module):
        def forward(self, x):
            return x.sin()

    def override(cls, method, args, kwargs):
        return method(*args)

    lower, upper = (
        patches.overriding(Layer, "forward", each) for each in (override, lambda *a: override(*a))
    )
    holder = patches.PatchHolder(lower)
    with patches.holding(upper):
        del holder
        placed, seen, layer = Layer.forward, [], Layer()
        torch.compile(lambda x: layer(x), backend=lambda graph, _: seen.append(Layer.forward) or graph)(
            torch.ones(2)
        )
    assert seen == [placed]
