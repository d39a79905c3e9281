# The GCN of Kipf and Welling (2017), for Cora or CiteSeer with their public splits.
# Copy this beside edges.parquet (src, dst) and nodes.parquet (id, features, label, split).
name: cora
data:
  edges: {path: edges.parquet, src: src, dst: dst}
  nodes: {path: nodes.parquet, id: id, features: [features], label: label, split: split}
  normalize: row
model: {type: gcn, layers: 2, hidden: 16, dropout: 0.5}
train: {mode: full, epochs: 200, lr: 0.01, weight_decay: 5e-4}
