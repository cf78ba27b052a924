"""The memory and time of exact mAP and AUROC, beside scikit-learn's. python -m benchmarks.ranking [IMAGES [LABELS]]"""

import sys
import time

import numpy as np
from sklearn.metrics import average_precision_score, roc_auc_score

from hvdtrain.runtime.ranks.resources import process_memory
from hvdtrain.tasks.multilabel import LabelTotals
from hvdtrain.tasks.outputs import Head, Outputs

ROUND = 1000
POSITIVES_AN_IMAGE = 5
PEER_LABELS = 3


def main(images: int = 1_000_000, labels: int = 1000) -> None:
    random = np.random.default_rng(0)
    targets = (random.random((ROUND, labels)) < POSITIVES_AN_IMAGE / labels).astype(float)
    before = process_memory("VmRSS")
    totals = LabelTotals(Head("multilabel", [""] * labels), ranks_images=True)
    for_peer = []
    seconds = 0.0
    for _ in range(images // ROUND):
        logits = random.random((ROUND, labels), np.float32) + targets.astype(np.float32) / 2
        for_peer.append(logits[:, :PEER_LABELS].copy())
        began = time.process_time()
        totals.add(Outputs.of(np.zeros(ROUND, int), targets, logits))
        seconds += time.process_time() - began
    began = time.process_time()
    totals.finish()
    seconds += time.process_time() - began
    print(f"hvdtrain, all metrics: {seconds:.0f} s of CPU, {(process_memory('VmHWM') - before) / 2**30:.2f} GiB")

    truth = np.tile(targets[:, :PEER_LABELS], (images // ROUND, 1))
    began = time.process_time()
    expected = [
        score(truth, np.concatenate(for_peer), average=None) for score in (roc_auc_score, average_precision_score)
    ]
    seconds = (time.process_time() - began) * labels / PEER_LABELS
    assert totals.areas
    difference = np.abs(np.array(totals.areas)[:, :PEER_LABELS] / 100 - expected).max()
    print(f"scikit-learn, scaled from {PEER_LABELS} labels: {seconds:.0f} s of CPU; it differs by {difference:.0e}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
