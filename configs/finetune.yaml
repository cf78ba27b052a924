# python train.py --config finetune.yaml --data-dir my-classes/
#
# Source: none; these are cautious defaults for a few hundred to a few thousand images in class folders.
# Published: no result. Any --pretrained model will do, and brings its own architecture.
pretrained: timm/resnet50.a1_in1k
crop_min_area: 0.5

epochs: 10
global_batch_size: 32
max_batch_size: 32
optimizer: adamw
lr: 2e-3
scale_lr: false
weight_decay: 0.01
no_decay_on: norm_and_bias
label_smoothing: 0.1
warmup_epochs: 1
schedule: cosine
final_lr: 1e-6
