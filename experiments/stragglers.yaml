# @package _global_
# FedProx (Li et al., 2020) on Synthetic(1, 1), where 90% of the clients are stragglers
defaults:
  - override /dataset: synthetic
  - override /model: linear
  - override /process: fedprox
  - override /conditions: realistic
name: stragglers
rounds: 200
composition: {batch_size: 10, epochs: 20}
sampler: {clients: 10}
process: {mu: 1.0}
client_optimizer: {lr: 0.01}
conditions: {stragglers: 0.9}
evaluation: {every: 5}
