"""The same maths on any number of ranks, passes and workers, and the same as plain PyTorch."""

import numpy as np
import pytest
import torch

from hvdtrain.runtime.gradients.gossip import peers
from tests.support import models, reference
from tests.support.jobs import assert_same, metrics, summary, train_many, weights
from tests.support.marks import slow
from tests.support.reference import SETTINGS, cnn
from tests.support.samples import digit_arrays


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.ci), slow(2), 3])
def test_any_topology_gives_the_weights_of_a_plain_loop(ranks, digits):
    base = SETTINGS | {"data_dir": digits}
    branching = base | {"own_model": ("Branching", {}), "global_batch_size": 6, "batch_size": 1}
    runs = {
        "workers": base | {"num_workers": 2, "batch_size": 7},
        "whole": base,
        "nchw": base | {"channels_last": False, "batch_size": 7},
        "clipped": base | {"clip_grad_norm": 0.1, "batch_size": 7},
        "half-wire": base | {"fp16_allreduce": True, "clip_grad_norm": 0.1},
        "bf16": base | {"precision": "bf16", "clip_grad_norm": 0.1, "batch_size": 7, "max_steps": 4},
        "fp16": base | {"precision": "fp16", "clip_grad_norm": 0.1, "batch_size": 7, "max_steps": 4},
        "branching-sgd": branching,
        "branching-adamw": branching | {"optimizer": "adamw", "lr": 0.0005},
    }
    train_many(ranks, [settings | {"run_dir": name} for name, settings in runs.items()])

    plain = reference.train(cnn)
    assert max((plain[name] - value).abs().max() for name, value in reference.seeded(cnn).state_dict().items()) > 0.01
    for name in ("workers", "whole", "nchw"):
        assert_same(weights(name), plain, 1e-5)
        assert summary(name)["world_size"] == ranks
    for name in ("clipped", "half-wire"):
        assert_same(weights(name), reference.train(cnn, clip=0.1), 1e-4)
    for name in ("bf16", "fp16"):
        assert_same(weights(name), reference.train(cnn, steps=4, clip=0.1), 2e-4)

    def adamw(model):
        return torch.optim.AdamW(model.parameters(), weight_decay=0.01)

    def branches():
        return models.Branching(10)

    assert_same(weights("branching-sgd"), reference.train(branches, size=6), 1e-4)
    assert_same(weights("branching-adamw"), reference.train(branches, adamw, size=6, lr_factor=0.01), 1e-4)
    assert torch.equal(weights("branching-sgd")["branches.3.weight"], reference.seeded(branches).branches[3].weight)

    # 101 images do not divide among 2 or 3 ranks.
    model, (images, labels) = cnn().eval(), digit_arrays(101, seed=101)
    model.load_state_dict(weights("whole"))
    scores = model((torch.tensor(images)[:, None] / 255 - 0.1307) / 0.3081)
    assert summary("whole")["val_samples"] == 101
    assert summary("whole")["val_top1"] == pytest.approx(100 * (scores.argmax(1).numpy() == labels).mean())
    loss = torch.nn.functional.cross_entropy(scores, torch.tensor(labels)).item()
    assert summary("whole")["val_loss"] == pytest.approx(loss, abs=1e-5)


@pytest.mark.ci
def test_an_overflow_on_one_rank_skips_the_step_on_all(digits):
    base = SETTINGS | {"data_dir": digits, "own_model": ("Spiking", {}), "fp16_allreduce": True}
    train_many(2, [base | {"run_dir": f"after-{steps}", "max_steps": steps} for steps in (2, 3, 4)])
    assert_same(weights("after-2"), weights("after-3"))
    assert summary("after-4")["checksum"] != summary("after-3")["checksum"]
    scales = [torch.load(f"after-{n}/checkpoints/step-00000000{n}.pt")["scaler"]["scale"] for n in (2, 3)]
    assert scales[1] == scales[0] / 2


@pytest.mark.parametrize("ranks", [slow(2), 3, slow(4), slow(5)])
@pytest.mark.ci
def test_gossip_matches_one_process_that_plays_every_rank(ranks, digits):
    base = SETTINGS | {"data_dir": digits, "sync": "gossip", "max_steps": 9, "batch_size": 8}
    resumed = base | {"run_dir": "resumed"}
    train_many(ranks, [base | {"run_dir": "run"}, resumed | {"max_steps": 5}, resumed])

    copies = [reference.seeded(cnn) for _ in range(ranks)]
    optimizers = [reference.sgd(model) for model in copies]
    for step, (inputs, labels) in enumerate(reference.batches(9)):
        for rank, (model, optimizer) in enumerate(zip(copies, optimizers, strict=True)):
            own = slice(50 * rank // ranks, 50 * (rank + 1) // ranks)
            reference.update(model, optimizer, inputs[own], labels[own], reference.rate(step))
        if step % 2:
            picks = (np.arange(ranks) + np.random.RandomState([0, step, 2]).randint(1, ranks, ranks)) % ranks
            groups = [{rank, picks[rank], *np.flatnonzero(picks == rank)} for rank in range(ranks)]
            averages = [mean([copies[member] for member in group]) for group in groups]
            for model, average in zip(copies, averages, strict=True):
                model.load_state_dict(average)

    saved = torch.load("run/checkpoints/step-000000009.pt")
    for state, model in zip(saved["ranks"], copies, strict=True):
        assert_same(state["model"], model.state_dict(), 1e-5)
    assert_same(weights(), mean(copies), 1e-5)
    assert metrics(having="gossip_distance")[-1]["gossip_distance"] > 0
    assert_same(weights("resumed"), weights())
    if ranks == 3:
        job = train_many(2, [resumed | {"max_steps": 12}])
        assert "resumes from the average of the 3 ranks" in job.output
        assert summary("resumed")["step"] == 12


def mean(copies):
    return {name: sum(model.state_dict()[name] for model in copies) / len(copies) for name in copies[0].state_dict()}


@pytest.mark.parametrize("size", [2, 3, 17, 64])
def test_gossip_peers_expect_each_other(size):
    for step in range(5):
        lists = [peers(7, step, rank, size) for rank in range(size)]
        assert all(
            own and rank not in own and all(rank in lists[peer] for peer in own) for rank, own in enumerate(lists)
        )
