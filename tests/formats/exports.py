"""Small actors of many shapes, and every way of exporting them."""

import warnings
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional


def _onnx(module, example, path, **settings):
    torch.onnx.export(module, example, path, **settings)


def _traced(module, example):
    return torch.jit.trace(module, example, strict=False, check_trace=False)


EXPORTERS = {
    "script": lambda module, _, path: torch.jit.script(module).save(path),
    "trace": lambda module, example, path: _traced(module, example).save(path),
    "frozen": lambda module, example, path: torch.jit.freeze(_traced(module, example)).save(path),
    "onnx 11": lambda *args, **names: _onnx(*args, dynamo=False, opset_version=11, **names),
    "onnx 20": lambda *args, **names: _onnx(*args, dynamo=False, opset_version=20, **names),
    "onnx dynamo": lambda *args, **names: _onnx(*args, dynamo=True, verbose=False, **names),
    "pt2": lambda module, example, path: torch.export.save(
        torch.export.export(module, example), path
    ),
}


def export(exporter, module, *example, **names):
    path = Path("export.pt2" if exporter == "pt2" else "export")
    with warnings.catch_warnings(action="ignore"):
        EXPORTERS[exporter](module.eval(), example, str(path), **names)
    return path


def seeded(make, *args):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module = make(*args).eval()
        for name, tensor in module.state_dict().items():
            if "running" in name or (tensor.ndim == 1 and "weight" in name):
                tensor.uniform_(0.5, 1.5)
    return module


def mlp(*middle, inputs=6, outputs=2):
    return nn.Sequential(nn.Linear(inputs, 8), *middle, nn.Linear(8, outputs))


class Normalised(nn.Module):
    def __init__(self, *middle):
        super().__init__()
        self.actor = mlp(*middle)
        self.register_buffer("mean", torch.randn(1, 6))
        self.register_buffer("std", torch.rand(1, 6) + 0.1)

    def forward(self, x):
        x = torch.clamp((x - self.mean) / (self.std + 0.01), -5, 5)
        return 2 * torch.tanh(self.actor(x)) + 1


class Branched(nn.Module):
    def __init__(self):
        super().__init__()
        self.estimator, self.skip = mlp(nn.ELU(), outputs=5), nn.Linear(7, 7)
        self.actor = mlp(nn.Tanh(), inputs=7)

    def forward(self, x):
        speed, latent = self.estimator(x).split([2, 3], dim=-1)
        x = torch.cat([x[:, :2], speed, functional.normalize(latent, dim=-1)], dim=1)
        return self.actor(x + self.skip(x).relu())


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.relu, self.last = nn.Linear(6, 8), nn.ReLU(inplace=True), nn.Linear(8, 2)

    def forward(self, x):
        x = x.clone()
        early = x[:, 1:3]
        x[:, :2] *= 3.0
        x[:, 5] = 0.5
        hidden = self.first(x)
        self.relu(hidden)
        return self.last(hidden) + early


class Dueling(nn.Module):
    def __init__(self):
        super().__init__()
        self.state, self.advantage = mlp(nn.ReLU(), outputs=1), mlp(nn.ReLU(), outputs=4)

    def forward(self, x):
        advantage = self.advantage(x.view(x.size(0), -1))
        return (self.state(x) + advantage - advantage.mean(1, keepdim=True)).argmax(1)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.last = nn.Linear(2, 12), nn.Linear(4, 2)

    def forward(self, x):
        query, key, value = self.embed(x.reshape(-1, 3, 2)).chunk(3, -1)
        weights = torch.softmax(query @ key.transpose(1, 2) / 2, -1)
        return self.last((weights @ value).max(1)[0])


class History(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(2, 4, batch_first=True, bidirectional=True)
        self.conv, self.last = nn.Conv1d(2, 3, 2), nn.Linear(14, 2)

    def forward(self, x):
        frames = x.view(x.shape[0], 3, 2)
        local = self.conv(frames.permute(0, 2, 1)).flatten(1)
        return self.last(torch.cat([self.rnn(frames)[0][:, -1], local], -1))


class Pixels(nn.Module):
    def __init__(self):
        super().__init__()
        self.cnn = nn.Sequential(
            *(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(4, 4, 2, groups=2), nn.GroupNorm(2, 4), nn.SiLU(), nn.AvgPool2d(2, 1)),
            *(nn.Flatten(), nn.Linear(16, 2)),
        )

    def forward(self, x):
        return self.cnn(x / 255.0)


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.actor = nn.LSTM(6, 4, 2), mlp(nn.ELU(), inputs=4)

    def start(self):
        return torch.zeros(2, 1, 4), torch.zeros(2, 1, 4)

    def forward(self, x, a, b):
        output, (a, b) = self.rnn(x.unsqueeze(0), (a, b))
        return self.actor(output.squeeze(0)), a, b


class GruCell(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.actor = nn.GRUCell(6, 4), nn.Linear(4, 2)

    def start(self):
        return (torch.zeros(1, 4),)

    def forward(self, x, a):
        a = self.rnn(x, a)
        return self.actor(a), a


class Buffered(nn.Module):
    """Its memory is in buffers, as in Isaac Lab's exports."""

    def __init__(self):
        super().__init__()
        self.rnn, self.actor = nn.GRU(12, 4), nn.Linear(4, 2)
        self.register_buffer("hidden_state", torch.zeros(1, 1, 4))
        self.register_buffer("history", torch.zeros(1, 2, 6))

    def start(self):
        self.hidden_state.zero_()
        self.history.zero_()
        return ()

    def forward(self, x):
        self.history[:, 0] = self.history[:, 1].clone()
        self.history[:, 1] = x
        output, state = self.rnn(self.history.view(1, 1, -1), self.hidden_state)
        self.hidden_state[:] = state
        return self.actor(output[0])


class ActorCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(6, 8), nn.Tanh())
        self.pi, self.vf = nn.Linear(8, 3), nn.Linear(8, 1)

    def forward(self, x):
        hidden = self.trunk(x)
        return self.pi(hidden), self.vf(hidden)
