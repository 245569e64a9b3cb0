# @package _global_
# FedAvg with a small CNN on Fashion-MNIST, with a Dirichlet partition into 100 clients
defaults:
  - override /dataset: fashion_mnist
  - override /partition: dirichlet
  - override /model: cnn
name: fashion_mnist
rounds: 60
partition: {clients: 100, alpha: 0.5}
composition: {batch_size: 20, epochs: 1}
model: {filters: [16], hidden: [64]}
sampler: {clients: 20}
client_optimizer: {lr: 0.05}
server_optimizer: {momentum: 0.7}
evaluation: {every: 10}
