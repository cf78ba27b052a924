# mpirun -np 8 python train.py --config resnet50.yaml --data-dir /data/imagenet
#
# Source: NVIDIA's ResNet-50 v1.5, https://github.com/NVIDIA/DeepLearningExamples
# Published: 77.1% top-1 on ImageNet. Not reproduced here.
# Unlike the source, the four BatchNorms of the shortcuts are excluded from weight decay too.
model: resnet50
init: he_fan_in
image_size: 224

epochs: 90
global_batch_size: 2048
max_batch_size: 256
lr: 0.256
reference_batch_size: 256
momentum: 0.875
weight_decay: 3.0517578125e-5  # 1/32768
no_decay_on: norm
label_smoothing: 0.1
warmup_epochs: 8
schedule: cosine
