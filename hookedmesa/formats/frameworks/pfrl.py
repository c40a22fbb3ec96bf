"""The IMPALA agent of train-procgen-pfrl, on which much work on Procgen builds."""

from hookedmesa.formats.frameworks.checkpoint import Checkpoint
from hookedmesa.formats.frameworks.images import pixel_encoder, procgen_trunk
from hookedmesa.formats.frameworks.networks import Trunk
from hookedmesa.formats.layers import take_linear
from hookedmesa.policy.hooked_policy import HookedMesaPolicy


def wrote(file: Checkpoint) -> bool:
    return all(map(file.has, (r"conv_seqs\.2\.res_block1\.", r"hidden_fc\.", r"logits_fc\.")))


def read(file: Checkpoint) -> HookedMesaPolicy:
    state, activation = file.state, file.activation(usual="IMPALA's network has relu")
    layers, image = procgen_trunk(state, "conv_seqs", take_linear(state, "hidden_fc"), activation)
    trunk, logits = Trunk(layers), take_linear(state, "logits_fc")
    critic = trunk.shared_by(take_linear(state, "value_fc"))
    return file.policy(trunk, [logits], file.argmax(), pixel_encoder(file, image), critic)
