# A custom model, aggregator and algorithm, on digits with a Dirichlet partition into 20 clients
defaults:
  - override /partition: dirichlet
  - override /model: my_model
  - override /aggregator: my_aggregator
  - override /process: my_algorithm
name: starter
rounds: 30
partition: {clients: 20, alpha: 0.5}
composition: {batch_size: 10, epochs: 2}
client_optimizer: {lr: 0.2}
evaluation: {every: 5}
