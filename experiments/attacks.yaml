# @package _global_
# Five attacks against five defences, with 20% of the clients corrupt; writes outcomes.png
defaults:
  - override /partition: dirichlet
  - override /model: linear
  - override /sampler: all
name: attacks
rounds: 30
partition: {clients: 20, alpha: 1.0}
client_optimizer: {lr: 0.5}
evaluation: {every: 5}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      aggregator: mean,clipped,median,trimmed_mean,multi_krum
      attack: none,label_flip,sign_flip,noise,little_is_enough
      attack.factor: 5
      attack.z: 3
