# Weights each client by its row count raised to `power`; see my_aggregator.py
_target_: my_aggregator.tempered
power: 0.5
inner: mean
