# @package _global_
# Predicts any medical expense in a year, at the six sites of the RAND Health Insurance Experiment
defaults:
  - override /dataset: table
name: rand_health
rounds: 20
dataset:
  path: ${package:statsmodels}/datasets/randhie/src/randhie.csv
  client: site
  label: binexp
  group: zper # all rows of one person are in the same split
  types: {plan: category}
  ignore: [outpdol, drugdol, suppdol, mentdol, inpdol, meddol, lnmeddol, totadm, inpmis, mentvis,
           mdvis, notmdvis] # spending and visit counts would leak the label
model: {hidden: [32]}
evaluation: {every: 5}
