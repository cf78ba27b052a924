# mpirun -np 64 python train.py --config resnet50-lars.yaml --data-dir /data/imagenet
#
# Source: MLPerf Training's reference point for a batch of 8,192, https://github.com/mlcommons/logging
# Published: 75.9% top-1 on ImageNet after 41 to 44 epochs. Not reproduced here.
# One of the source's ten runs needed all 44 epochs, so there is no margin.
# Unlike the source, crops are torchvision's, with areas from 0.08 and not 0.05, and resizing is antialiased.
model: resnet50
image_size: 224

epochs: 44  # 5 of warm-up, and 6,095 steps of decay
global_batch_size: 8192
max_batch_size: 64
optimizer: lars
lr: 17
scale_lr: false  # the learning rate was tuned for each batch size, and is not linear in it
momentum: 0.9
weight_decay: 2e-4
no_decay_on: norm_and_bias
label_smoothing: 0.1
warmup_epochs: 5
schedule: quadratic
final_lr: 1e-4
