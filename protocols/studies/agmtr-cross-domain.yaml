title: Trained on PASCAL, tested in other domains
quotes: 13
benchmarks: [pascal2fss1000, pascal2xray, pascal2deepglobe]
shots: [1, 5]
headers: [Method]
columns: [benchmarks]
rows:
  - {cells: [PFENet], method: pfenet}
  - {cells: [HSNet], method: hsnet}
  - {cells: [HDMNet], method: hdmnet}
  - {cells: [AgMTR], method: agmtr}
