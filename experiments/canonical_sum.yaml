# @package _global_
# A minimal process with a sum and a secure sum, which both count the round's clients
defaults:
  - override /dataset: inline
  - override /sampler: all
name: canonical_sum
rounds: 2
dataset: {clients: [1, 2, 3]}
process: {_target_: fedexp.analytics.examples.canonical_sum}
