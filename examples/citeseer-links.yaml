# Link prediction: the citations that each paper lacks, from its words and the citations that it has.
# Copy this beside cites.parquet (src, dst, split) and paper.parquet (id, features).
name: citeseer-links
task: link_prediction
data:
  edges: {path: cites.parquet, undirected: true, split: split}
  nodes: {path: paper.parquet, features: [features]}
model: {type: auto}
predict: {top_k: 10}
