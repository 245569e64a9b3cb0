# FedAvg with a proximal term and smoothed server updates; see my_algorithm.py
_target_: my_algorithm.anchored
pull: 0.01
smoothing: 0.3
