# The primary config. docs/config.md describes each key, and fedexp/experiment/config/options
# declares the built-in options of each group.
defaults:
  - dataset: digits
  - partition: auto
  - composition: batches
  - model: mlp
  - process: fedavg
  - client_optimizer: sgd
  - server_optimizer: sgd
  - aggregator: mean
  - attack: none
  - sampler: uniform
  - conditions: ideal
  - executor: local
  - _self_
  - override hydra/sweeper: grid

name: default
seed: 0
rounds: 20
output_dir: outputs
precision: float32
evaluation:
  every: 1
  metrics: []
  fine_tune: 0
checkpoint:
  every: null
client_memory_gb: 2.0
