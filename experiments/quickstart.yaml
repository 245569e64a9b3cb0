# @package _global_
# FedAvg on handwritten digits, with a Dirichlet partition into 20 clients; needs no download
defaults:
  - override /partition: dirichlet
name: quickstart
rounds: 40
partition: {clients: 20, alpha: 0.5}
composition: {batch_size: 10, epochs: 2}
model: {hidden: [64]}
sampler: {clients: 10}
client_optimizer: {lr: 0.2}
evaluation: {every: 5}
