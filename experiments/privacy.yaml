# @package _global_
# Accuracy against epsilon, for 2,000 clients of Fashion-MNIST; writes outcomes.png
defaults:
  - override /dataset: fashion_mnist
  - override /model: linear
  - override /sampler: poisson
  - override /aggregator: dp
name: privacy
rounds: 60
partition: {clients: 2000}
composition: {batch_size: 10}
sampler: {rate: 0.1}
aggregator: {clip: 0.5}
evaluation: {every: 20}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      aggregator.target_epsilon: 0.1,0.3,1,3,10
      seed: 0,1,2
