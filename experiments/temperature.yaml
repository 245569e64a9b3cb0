# @package _global_
# The fraction of sensors with a reading above a threshold that increases each round
defaults:
  - override /dataset: inline
  - override /sampler: all
name: temperature
rounds: 4
dataset: {clients: [[28], [30, 33, 29], [34.5, 31], [36]]}
process: {_target_: fedexp.analytics.examples.temperature}
