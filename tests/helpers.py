import json
from pathlib import Path

import torch
from torch import nn
from typer.testing import CliRunner

from hookedmesa import HookedMesaPolicy
from hookedmesa.mesa.training.ppo import build_mlp
from hookedmesa_cli.main import app

DATA = Path(__file__).parent / "data"
REFERENCE = DATA / "reference"


def random_policy(sizes=(6, 16, 16, 2), activation=nn.Tanh, seed=0, **options):
    net = build_mlp(list(sizes), torch.Generator().manual_seed(seed), activation)
    return HookedMesaPolicy(net, **options)


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def cli_json(*arguments):
    result = cli(*arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
