"""Random training programs with the habits of ordinary code, each compared with its plain twin.

python -m tests.habits 10000
"""

import contextlib
import copy
import random
import sys
import warnings
from collections import Counter
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxstruct
from fxstruct import _config

WIDTH, ROWS, CLASSES = 32, 128, 512


def running_mean(target):
    def habit(block, x):
        centred = x - block.mean
        with torch.no_grad():
            target(block.mean).lerp_(x.mean(0) + 1, 0.5)
        return centred

    return habit


def logged_entropy(block, x):
    shares = block.side(x).masked_fill(torch.arange(4) == 0, -torch.inf).softmax(-1)
    block.logged = -(shares * shares.log()).nan_to_num().sum(-1)
    return x * shares[:, 1:2]


def unused_head(block, x):
    block.logged = block.side(x).tanh()
    return x


def captured(block, x):
    block.captured = x.sin() * 2
    return block.captured.tanh()


def teacher(block, x):
    with torch.no_grad():
        target = block.teacher(x)
    return (x - target).tanh()


def clipped(block, x):
    block.up.weight.data.clamp_(-0.15, 0.15)
    return x


INSIDE = {
    "running mean": running_mean(lambda buffer: buffer),
    "running mean through .data": running_mean(lambda buffer: buffer.data),
    "queue": lambda block, x: x + (x @ block.queue.clone().T).softmax(-1)[:, :WIDTH],
    "lookup": lambda block, x: (x + block.queue[torch.arange(len(x)) % 7]).tanh(),
    "logged entropy": logged_entropy,
    "unused head": unused_head,
    "captured": captured,
    "teacher": teacher,
    "clipped": clipped,
    "numpy draw": lambda block, x: x * np.random.uniform(0.5, 1.5),
    "dropout": lambda block, x: F.dropout(x, 0.2),
    "flag": lambda block, x: x.tanh() if block.flag else 2 * x,
    "stock checkpoint": lambda block, x: checkpoint(lambda x: x.sin().cos(), x, use_reentrant=False),
}


class Block(nn.Module):
    def __init__(self, habits):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.side, self.teacher = nn.Linear(WIDTH, 4), nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.mean, self.queue = nn.Buffer(torch.zeros(WIDTH)), nn.Buffer(torch.randn(2 * WIDTH, WIDTH))
        self.habits, self.flag, self.captured = habits, True, None

    def forward(self, x):
        hidden = x
        for habit in self.habits:
            hidden = INSIDE[habit](self, hidden)
        return x + self.down(self.up(hidden).tanh())


class Model(nn.Module):
    def __init__(self, habits, depth, clones):
        super().__init__()
        self.blocks = nn.ModuleList(Block(habits) for _ in range(depth))
        self.head, self.clones = nn.Linear(WIDTH, CLASSES), clones

    def forward(self, x):
        for block in self.blocks:
            if self.clones:
                block = copy.copy(block)
                block._modules = block._modules | {"up": copy.copy(block.up)}
                block.up._parameters = {name: weight / 2 for name, weight in block.up._parameters.items()}
            x = block(x)
        return self.head(x)


def each_block(change):
    def habit(model):
        with torch.no_grad():
            for block in model.blocks:
                change(block)

    return habit


def step_the_teachers(block):
    block.teacher.weight.grad = torch.ones(WIDTH, WIDTH).double()
    torch.optim.Adam([block.teacher.weight], 0.1, fused=True).step()
    block.teacher.weight.grad = None


BEFORE_BACKWARD = [
    each_block(lambda block: block.queue[:9].normal_()),
    each_block(lambda block: block.queue.data.mul_(2)),
    each_block(lambda block: setattr(block.queue, "data", block.queue + 1)),
    each_block(lambda block: block.up.bias.add_(1)),
    each_block(lambda block: block.down.bias.data.add_(1)),
    each_block(lambda block: block.teacher.weight.mul_(0.9)),
    each_block(lambda block: block.load_state_dict({"queue": -block.queue}, strict=False)),
    each_block(step_the_teachers),
]
ENTRIES = {
    "marked": fxstruct.mark,
    "plain step": lambda model: fxstruct.limit(model, "1GiB"),
    "recomputed": lambda model: fxstruct.limit(model, 0.7, defer=False),
    "lowest": lambda model: fxstruct.limit(model, "min", defer=False),
    "deferred": lambda model: fxstruct.limit(model, "1MiB"),
    "tiled blocks": lambda model: fxstruct.limit(model, "512KiB"),
}


def train(model, changes, flips, hooked):
    """All that a user could see of four steps."""
    torch.manual_seed(1), np.random.seed(1)
    seen, calls, optimizer = [], [], torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
    for number in range(4):
        hooks = nn.modules.module.register_module_forward_hook
        with hooks(lambda *_: calls.append(1)) if number == hooked else contextlib.nullcontext():
            logits = model(torch.randn(ROWS, WIDTH).double())
        loss = F.cross_entropy(logits, torch.arange(ROWS))
        kept = [block.captured for block in model.blocks if block.captured is not None]
        kept = [tensor for tensor in kept if tensor.requires_grad]
        for change in changes:
            change(model)
        for tensor in kept:
            tensor.retain_grad()
        loss.backward()
        gradients = [tensor.grad for tensor in (*model.parameters(), *kept)]
        seen.append(copy.deepcopy((loss.detach(), gradients, model.state_dict(), len(calls))))
        optimizer.step(), optimizer.zero_grad()
        for block in model.blocks:
            block.flag ^= number == flips
    return seen, torch.get_rng_state()


def check(seed, entry=None):
    """Return "same", or why the program was refused. A silent difference fails."""
    draw = random.Random(seed)
    entry = entry or draw.choices(list(ENTRIES), (8, 4, 8, 8, 8, 1))[0]
    habits = draw.sample(list(INSIDE), draw.randint(1, 3))
    habits.sort(key=lambda habit: habit != "clipped")
    torch.manual_seed(seed)
    plain = Model(habits, draw.randint(2, 4), clones=draw.random() < 0.15).double()
    model = ENTRIES[entry](copy.deepcopy(plain))
    program = draw.sample(BEFORE_BACKWARD, draw.randint(0, 3)), draw.randint(1, 4), draw.randint(1, 12)
    expected = train(plain, *program)
    smallest = {"SMALLEST_TILED_BLOCK": 1024} if entry == "tiled blocks" else {}
    with mock.patch.multiple(_config, LEAST_TILING_BUDGET=1024, **smallest), warnings.catch_warnings():
        warnings.simplefilter("ignore", fxstruct.MemoryUseWarning)
        try:
            found = train(model, *program)
        except fxstruct.Error as error:
            return f"refused: {entry}, {habits}: {error}"
    torch.testing.assert_close(found, expected, msg=lambda text: f"{seed}, {entry}, {habits}: {text}")
    return "same"


if __name__ == "__main__":
    print(*Counter(map(check, range(int(sys.argv[1])))).items(), sep="\n")
