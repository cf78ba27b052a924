# horovodrun -np 4 python train.py --config mnist.yaml
#
# A small CNN that passes 99.0% on MNIST in two epochs; docs/performance.md has the measurement.
dataset: mnist
model: mnist_cnn

image_size: 28
mean: 0.1307
std: 0.3081
random_crop: false
flip: false

epochs: 2
global_batch_size: 256
max_batch_size: 64  # so that one to four ranks give the same result
optimizer: sgd
lr: 0.15
momentum: 0.9
nesterov: true
weight_decay: 1e-4
label_smoothing: 0.1
clip_grad_norm: 1  # or a spike during the warm-up silences most units, and with some seeds all
warmup_epochs: 0.2
schedule: linear
final_lr: 1e-3
precision: fp32

num_workers: 0  # there is nothing to decode
log_steps: 50
