"""Small training jobs with one very wide tensor, written as people write them."""

import torch
import torch.nn.functional as F
from torch import nn


class Job(nn.Module):
    """`scale` multiplies the dimensions that make the tensor wide."""

    width = 16

    def __init__(self, scale=1):
        super().__init__()
        self.scale = scale


class Head(Job):
    def __init__(self, scale=1, bias=False):
        super().__init__(scale)
        self.vocabulary = 1021 * scale
        self.embedding = nn.Embedding(self.vocabulary, self.width)
        self.body = nn.Linear(self.width, self.width)
        self.head = nn.Linear(self.width, self.vocabulary, bias=bias)

    def inputs(self, rows=3, length=67):
        ids = torch.randint(self.vocabulary, (rows, length * self.scale))
        return ids, ids.masked_fill(torch.rand(ids.shape) < 0.3, -100)

    def widest_bytes(self, ids, labels):
        return 4 * ids.numel() * self.vocabulary

    def forward(self, ids, labels):
        return self.loss(self.head(self.body(self.embedding(ids)).tanh()), ids, labels)


class Shifted(Head):
    def loss(self, logits, ids, labels):
        logits = logits.float()[..., :-1, :].contiguous()
        return F.cross_entropy(logits.view(-1, logits.size(-1)), labels[..., 1:].reshape(-1))


class Tied(Shifted):
    def __init__(self, scale=1):
        super().__init__(scale)
        self.head.weight = self.embedding.weight


class SoftCapped(Head):
    def loss(self, logits, ids, labels):
        logits = torch.tanh(logits.div_(3.0)) * 3.0
        return (
            F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum") / labels.ne(-100).sum()
        )


class MaskedWithBias(Head):
    def __init__(self, scale=1):
        super().__init__(scale, bias=True)

    def loss(self, logits, ids, labels):
        return F.cross_entropy(logits.transpose(1, 2), labels)


class Smoothed(Head):
    def __init__(self, scale=1):
        super().__init__(scale)
        self.register_buffer("classes", torch.rand(self.vocabulary) + 0.5)

    def loss(self, logits, ids, labels):
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), self.classes, label_smoothing=0.1)


class WithZLoss(Head):
    def loss(self, logits, ids, labels):
        z = logits.logsumexp(-1).square().mean()
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten()) + 0.1 * z


class Preference(Head):
    def loss(self, logits, ids, labels):
        each = logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:].unsqueeze(2)).squeeze(2)
        scores = (each * (labels[:, 1:] != -100)).sum(-1)
        return -F.logsigmoid(0.01 * (scores[:-1] - scores[1:])).mean()


class Handwritten(Head):
    def loss(self, logits, ids, labels):
        shifted = (logits - logits.max(-1, keepdim=True).values).flatten(0, 1)
        chosen = shifted[torch.arange(ids.numel(), device=ids.device), ids.flatten()]
        return (shifted.exp().sum(-1).log() - chosen).mean()


class Distilled(Head):
    def __init__(self, scale=1):
        super().__init__(scale)
        self.teacher = nn.Sequential(nn.Embedding(self.vocabulary, 24), nn.Linear(24, self.vocabulary))
        self.teacher.requires_grad_(False)

    def loss(self, logits, ids, labels):
        with torch.no_grad():
            wanted = F.softmax(self.teacher(ids) / 2, -1)
        return F.kl_div(F.log_softmax(logits / 2, -1), wanted, reduction="batchmean")


class Transducer(Job):
    def __init__(self, scale=1):
        super().__init__(scale)
        self.encoder, self.predictor = nn.Linear(8, 64), nn.Linear(8, 64)
        self.joint = nn.Linear(64, 131 * scale)

    def inputs(self, rows=2, length=41):
        labels = torch.randint(131, (rows, 19))
        return torch.randn(rows, length * self.scale, 8), torch.randn(rows, 19, 8), labels

    def widest_bytes(self, audio, text, labels):
        return 4 * audio[..., 0].numel() * 19 * self.joint.out_features

    def forward(self, audio, text, labels):
        both = torch.tanh(self.encoder(audio).unsqueeze(2) + self.predictor(text).unsqueeze(1))
        scores = self.joint(both).log_softmax(-1)
        emitted = scores.gather(3, labels[:, None, :, None].expand(-1, audio.size(1), -1, 1)).squeeze(3)
        return -(scores[..., 0].cumsum(1) + emitted.cumsum(2)).logsumexp((1, 2)).mean()


class Retrieval(Job):
    def __init__(self, scale=1):
        super().__init__(scale)
        self.users, self.items = nn.Linear(8, 8), nn.Embedding(1531 * scale, 8)

    def inputs(self, rows=3, length=67):
        count = rows * length * self.scale
        return torch.randn(count, 8), torch.randint(1531, (count,))

    def widest_bytes(self, users, clicked):
        return 4 * len(users) * self.items.num_embeddings

    def forward(self, users, clicked):
        return F.cross_entropy(self.users(users) @ F.normalize(self.items.weight, dim=-1).T, clicked)


class Messages(Job):
    def __init__(self, scale=1):
        super().__init__(scale)
        self.encoder = nn.Linear(8, self.width)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(2 * self.width, 48), nn.ReLU(inplace=True), nn.Linear(48, self.width))
            for _ in range(2)
        )

    def inputs(self, rows=3, length=67):
        return torch.randn(length, 8), torch.randint(length, (2, rows * length * 17 * self.scale**2))

    def widest_bytes(self, nodes, edges):
        return 4 * edges.size(1) * 48

    def forward(self, nodes, edges):
        x = self.encoder(nodes)
        for layer in self.layers:
            summed = torch.zeros_like(x)
            summed.index_add_(0, edges[1], layer(torch.cat([x[edges[0]], x.index_select(0, edges[1])], -1)))
            x = torch.tanh(x + summed / 50)
        return x.square().mean()


class Contrastive(Job):
    def __init__(self, scale=1):
        super().__init__(scale)
        self.images, self.texts = nn.Linear(8, self.width), nn.Linear(8, self.width)
        self.temperature = nn.Parameter(torch.tensor(1.5))

    def inputs(self, rows=3, length=67):
        return tuple(torch.randn(2 * rows * length * self.scale, 8) for _ in range(2))

    def widest_bytes(self, images, texts):
        return 4 * len(images) ** 2

    def forward(self, images, texts):
        logits = (
            F.normalize(self.images(images)) @ F.normalize(self.texts(texts)).t() * self.temperature.exp()
        )
        pairs = torch.arange(images.size(0), device=images.device)
        return (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.t(), pairs)) / 2


JOBS = [
    Shifted, Tied, SoftCapped, MaskedWithBias, Smoothed, WithZLoss, Preference, Handwritten, Distilled,
    Transducer, Retrieval, Messages, Contrastive,
]  # fmt: skip


def outcome(model, run, inputs):
    """The loss, and every gradient."""
    loss = run(*inputs)
    loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad(set_to_none=True)
    return loss.detach(), gradients


def assert_same(model, run, inputs):
    torch.testing.assert_close(
        outcome(model, run, inputs), outcome(model, model, inputs), rtol=1e-4, atol=1e-5
    )
