# mpirun -np 4 python train.py --config resnet50-a3.yaml --data-dir /data/imagenet
#
# Source: procedure A3 of Wightman et al., ResNet strikes back, arXiv:2110.00476, as set out in
# https://github.com/open-mmlab/mmpretrain, configs/resnet
# The loss is timm's, which gave the published result, and not mmpretrain's.
# Cost: a twelfth of the arithmetic of A1, which takes 4.6 days on 4 V100s with timm's script.
# Published: 78.1% top-1 on ImageNet. Not reproduced here.
model: timm/resnet50  # starts each block's last BatchNorm at zero; its weights also fit torchvision's

image_size: 160
val_image_size: 224
val_resize: 235
interpolation: bicubic
rand_augment: rand-m6-mstd0.5-inc1
mixup: 0.1
cutmix: 1.0

epochs: 100
global_batch_size: 2048
max_batch_size: 512
optimizer: lamb  # timm's, which clips the whole gradient to a norm of 1
lr: 8e-3
scale_lr: false  # LAMB's learning rate is not linear in the batch size
weight_decay: 0.02
no_decay_on: norm_and_bias
loss: bce
loss_options: {sum_classes: false, threshold: 0.2}  # timm's: targets over 0.2 count as 1, and the rest as 0
warmup_epochs: 5
warmup_from: 1e-4
schedule: cosine
final_lr: 1e-6
