title: The attention of APM's DCAM
method: apm
benchmarks: [pascal]
headers: [Attention, IDR]
columns: [folds, mean, gain]
rows:
  - {cells: [VA, no], set: {dcam_attention: vanilla}}
  - {cells: [MA, no], set: {dcam_attention: masked}}
  - {cells: [DSAA, no], set: {offsets: 0}}
  - {cells: [DSAA, yes]}
