# mpirun -np 8 python train.py --config resnet50-v2.yaml --data-dir /data/imagenet
#
# Source: the recipe of torchvision's IMAGENET1K_V2 weights, https://github.com/pytorch/vision/issues/3995
# Published: 80.9% top-1 on ImageNet. Not reproduced here.
model: resnet50

image_size: 176
val_image_size: 224
val_resize: 232
trivial_augment: true
random_erasing: 0.1
repeats: 4
mixup: 0.2
cutmix: 1.0

epochs: 600
global_batch_size: 1024
max_batch_size: 128
lr: 0.5
momentum: 0.9
weight_decay: 2e-5
no_decay_on: norm
label_smoothing: 0.1
warmup_epochs: 5
warmup_from: 0.01
schedule: cosine
lr_by_epoch: true
ema_decay: 0.99998
ema_steps: 32
ema_max_lag: 0.05  # for small data sets: on ImageNet, the lag is 0.039
