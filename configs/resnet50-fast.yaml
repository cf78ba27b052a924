# mpirun -np 8 python train.py --config resnet50-fast.yaml --data-dir /data/imagenet
#
# Source: the 32-epoch ResNet-50 of https://github.com/libffcv/ffcv-imagenet
# Published: 76.6% top-1 on ImageNet. Not reproduced here; that result also owes something to BlurPool
# and to averaging over flips, which this recipe leaves out so that the weights fit stock torchvision.
# resnet50-ffcv.yaml has both.
model: resnet50

start_image_size: 160
image_size: 192
resize_epochs: [23, 27]
val_image_size: 256
val_resize: 293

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
