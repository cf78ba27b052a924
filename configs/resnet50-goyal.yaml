# mpirun -np 256 python train.py --config resnet50-goyal.yaml --data-dir /data/imagenet
#
# Source: Goyal et al., Accurate, Large Minibatch SGD: Training ImageNet in 1 Hour, arXiv:1706.02677
# Published: 76.3% top-1 on ImageNet at a batch of 8,192. Not reproduced here.
model: resnet50
zero_gamma: true
head_std: 0.01
image_size: 224

epochs: 90
global_batch_size: 8192
max_batch_size: 32  # BatchNorm sees one micro-batch, so this is part of the loss
lr: 0.1
reference_batch_size: 256
momentum: 0.9
nesterov: true
weight_decay: 1e-4
no_decay_on: norm
warmup_epochs: 5
warmup_from: reference
schedule: step
lr_milestones: [30, 60, 80]
precision: fp32
