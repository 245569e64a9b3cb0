# @package _global_
# NIID-Bench (Li et al., 2022): LeNet on Fashion-MNIST, with 10 clients and a Dirichlet partition
defaults:
  - override /dataset: fashion_mnist
  - override /partition: dirichlet
  - override /model: lenet
  - override /sampler: all
name: niid_bench
rounds: 50
partition: {clients: 10, alpha: 0.5, balanced: true}
composition: {batch_size: 64, epochs: 10}
client_optimizer: {lr: 0.01, momentum: 0.9, weight_decay: 1.0e-5}
