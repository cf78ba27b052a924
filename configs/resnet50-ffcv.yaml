# mpirun -np 8 python train.py --config resnet50-ffcv.yaml --data-dir /data/imagenet
#
# Source: the 32-epoch ResNet-50 of https://github.com/libffcv/ffcv-imagenet
# Cost: 29 minutes on 8 A100s, with its own loader, on images of at most 500 pixels.
# Published: 76.6% top-1 on ImageNet, at 256 pixels and averaged over flips. Not reproduced here.
# Unlike the source, the four BatchNorms of the shortcuts are excluded from weight decay too.
model: resnet50
blur_pool: convolutions

start_image_size: 160
image_size: 192
resize_epochs: [23, 27]
val_image_size: 256
val_resize: 293
test_views: mirror

epochs: 32
global_batch_size: 4096
max_batch_size: 512
lr: 1.7
momentum: 0.9
weight_decay: 1e-4
no_decay_on: norm
label_smoothing: 0.1
warmup_epochs: 2
warmup_from: 1e-4
schedule: linear
