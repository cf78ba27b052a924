# horovodrun -np 4 python train.py --config mnist-gossip.yaml
#
# Source: Pramod, Elastic Gossip (2018), https://github.com/sidps/dist_training
# Published test accuracy at 100 epochs: 98.5% by gossip, 98.6% by allreduce. Not reproduced here.
dataset: mnist
val_holdout: 8800
model: mlp

image_size: 28
mean: 0.1307
std: 0.3081
random_crop: false
flip: false

epochs: 100
global_batch_size: 128
lr: 0.001
momentum: 0.99
nesterov: true
schedule: constant
precision: fp32

sync: gossip
gossip_period: 2

num_workers: 0
log_steps: 100
