"""Image agents whose layout is known from their keys alone."""

import pytest
import torch
from torch import nn
from torch.nn.functional import max_pool2d

from hookedmesa import InputError
from tests.formats.checkpoints import close, keyed, last_step, layer, load, mlp, seeded
from tests.helpers import normal

FRAMES = (255 * normal(2, 16, 16, 3).sigmoid()).byte()
HIDDEN, LOGITS, VALUE = layer(16, 8), layer(8, 3), layer(8, 1)
BLOCKS = [f"res_block{block}.conv{index}" for block in range(2) for index in range(2)]
STAGES = {
    f"{stage}.{name}": seeded(
        nn.Conv2d, 4 if stage or n else 3, 4, 3, padding=1, seed=5 * stage + n
    )
    for stage in range(3)
    for n, name in enumerate(["conv", *BLOCKS])
}
PFRL = {"conv_seqs": STAGES, "hidden_fc": HIDDEN, "logits_fc": LOGITS, "value_fc": VALUE}
CLEANRL = {"network": STAGES | {"5": HIDDEN}, "actor": LOGITS, "critic": VALUE}


@pytest.mark.parametrize("parts", [PFRL, CLEANRL], ids=["PFRL", "CleanRL"])
def test_impala(parts):
    x = FRAMES.permute(0, 3, 1, 2) / 255
    for stage in range(3):
        entry, a, b, c, d = (STAGES[f"{stage}.{name}"] for name in ["conv", *BLOCKS])
        x = max_pool2d(entry(x), 3, 2, 1)
        x = x + b(a(x.relu()).relu())
        x = x + d(c(x.relu()).relu())
    features = HIDDEN(x.flatten(1).relu()).relu()
    torch.save(keyed(parts), "model.pt")
    step = load("model.pt", activation="relu").step(FRAMES, None)
    close(step.distribution.logits, LOGITS(features).log_softmax(1))
    close(step.value, VALUE(features))


def test_a_small_file_cannot_claim_a_huge_image():
    wide = {"weight": torch.zeros(1).expand(1, 2**22)}
    torch.save(keyed(PFRL | {"hidden_fc": wide}), "model.pt")
    with pytest.raises(InputError, match="limit"):
        load("model.pt", activation="relu")


def test_torch_ac_with_memory():
    first, second, third = (seeded(nn.Conv2d, inputs, 4, 2) for inputs in (3, 4, 4))
    image = nn.Sequential(first, nn.ReLU(), nn.MaxPool2d(2), second, nn.ReLU(), third, nn.ReLU())
    cell, actor = seeded(nn.LSTMCell, 4, 4), mlp(4, 8, 3, activation=nn.Tanh)
    parts = {"image_conv": image, "memory_rnn": cell, "actor": actor, "critic": mlp(4, 8, 1)}
    torch.save({"model_state": keyed(parts), "vocab": {"go": 1}}, "status.pt")
    views, state = [FRAMES[:, :7, :7] // 25, FRAMES[:, 7:14, :7] // 25], None
    for view in views:
        state = cell(image(view.permute(0, 3, 1, 2).float()).flatten(1), state)
    close(last_step(load("status.pt"), views).distribution.logits, actor(state[0]).log_softmax(1))

    torch.save({"model_state": keyed(parts | {"word_embedding": nn.Embedding(5, 2)})}, "status.pt")
    with pytest.raises(InputError, match="word_embedding"):
        load("status.pt")
