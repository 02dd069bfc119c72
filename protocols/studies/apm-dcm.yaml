title: The branches of APM's DCM
method: apm
benchmarks: [pascal]
headers: [Similarity, Distribution]
columns: [folds, mean, gain]
rows:
  - {cells: [yes, no], set: {dcm_branches: similarity}}
  - {cells: [no, yes], set: {dcm_branches: distribution}}
  - {cells: [yes, yes]}
