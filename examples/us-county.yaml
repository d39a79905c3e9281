# Regression: each US county's margin in a presidential election, from six census figures and its neighbours'.
# Copy this beside borders.parquet (src, dst) and county.parquet (id, the features, label, split).
name: us-county
task: node_regression
data:
  edges: {path: borders.parquet, undirected: true}
  nodes: {path: county.parquet, features: [median_income..unemployment_rate], label: label, split: split}
  normalize: standard
  fill: mean
model: {type: sage, layers: 3, hidden: 64, dropout: 0.1}
train: {mode: full, epochs: 300, patience: 50, lr: 0.005}
