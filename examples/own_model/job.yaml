# Trains the class in gated.py on the graph that `halograph demo` leaves in the repository's root.
name: gated
data:
  edges: {path: ../../.halograph/demo/edges.parquet, undirected: true}
  nodes: {path: ../../.halograph/demo/nodes.parquet, label: segment}
model: {type: "gated:GatedSage", layers: 2, hidden: 32, dropout: 0.2}
train: {epochs: 50}
