# python train.py --config cifar10.yaml
# For two ranks, add --micro-batch-size 512.
#
# Source: airbench93, of Keller Jordan's https://github.com/KellerJordan/cifar10-airbench (arXiv 2404.00498).
# Published: 93.00% as the mean of 50 runs. docs/performance.md gives what this file reaches.
# The cost is 528 steps, of about 330 GFLOP each. `python -m benchmarks.cifar10` measures these.
dataset: cifar10
model: airbench93

image_size: 32
mean: [0.4914, 0.4822, 0.4465]
std: [0.2470, 0.2435, 0.2616]
random_crop: false
alternate_flip: true
shift: 2
test_views: mirror_shift

epochs: 11
global_batch_size: 1024
max_batch_size: 1024  # the source has one GPU
optimizer: airbench
lr: 1.5  # the source's 11.5, over 1 + 1 / (1 - momentum)
momentum: 0.85
nesterov: true
weight_decay: 0.001330435  # its 0.0153, over that 11.5
no_decay_on: nothing
label_smoothing: 0.2
warmup_epochs: 2.53
warmup_from: 0.2
schedule: linear
final_lr: 0.105  # 7% of the peak; it does not follow --lr or the batch

val_epochs: 11  # six views after every epoch would add two fifths to the work
log_steps: 24
