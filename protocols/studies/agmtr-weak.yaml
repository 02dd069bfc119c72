title: "Table 12: weak support labels"
quotes: 12
method: agmtr
benchmarks: [isaid, pascal, coco]
headers: [Method, Scheme]
grouped: true
columns: [folds, mean]
rows:
  - {cells: [FPTrans, Dense], method: fptrans}
  - {cells: [AgMTR, Bbox], supports: bbox}
  - {cells: [AgMTR, Scribble], supports: scribble}
  - {cells: [AgMTR, Dense]}
