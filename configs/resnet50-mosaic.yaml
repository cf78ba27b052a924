# mpirun -np 8 python train.py --config resnet50-mosaic.yaml --data-dir /data/imagenet
#
# Source: Mosaic's mild recipe, https://github.com/mosaicml/examples, examples/benchmarks/resnet_imagenet
# That recipe trains for 36 epochs. The length, the cost and the result are those of Mosaic's MLPerf 2.0 entry,
# https://github.com/mlcommons/training_results_v2.0, MosaicML/
# Cost: 24 minutes on 8 A100s, with its own trainer.
# Published: 76.1% top-1 on ImageNet at 28 epochs. Not reproduced here.
# Unlike the source, the size changes once an epoch, and images are cropped to it rather than shrunk after the crop.
model: resnet50
blur_pool: all
init: mosaic

start_image_size: 88
image_size: 176
resize_epochs: [11.2, 22.4]
resize_stride: 4
val_image_size: 224
val_resize: 232

epochs: 28
global_batch_size: 2048
max_batch_size: 256
optimizer: sgdw
optimizer_options: {decay_at_peak: true}
lr: 2.048
momentum: 0.875
weight_decay: 5e-4
no_decay_on: nothing
loss: bce
label_smoothing: 0.08
warmup_epochs: 8  # the source keeps 8 at any length, so give --warmup-epochs 8 with --epochs
schedule: cosine
ema_half_life: 100
ema_steps: 20
ema_max_lag: 0.05  # for small data sets: on ImageNet, the lag is 0.009
