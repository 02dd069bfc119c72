title: Weak support labels
quotes: 12
benchmarks: [isaid, pascal, coco]
headers: [Method, Scheme]
grouped: true
columns: [folds, mean]
rows:
  - {cells: [DCPNet, Dense], method: dcpnet}
  - {cells: [FPTrans, Dense], method: fptrans}
  - {cells: [AgMTR, Bbox], method: agmtr, supports: bbox}
  - {cells: [AgMTR, Scribble], method: agmtr, supports: scribble}
  - {cells: [AgMTR, Dense], method: agmtr}
