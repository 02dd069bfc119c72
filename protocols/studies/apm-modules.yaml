title: APM's modules
method: apm
benchmarks: [pascal]
headers: [TEM, DCAM, DCM]
columns: [folds, mean, gain]
rows:
  - {cells: [no, no, no], set: {tem: false, dcam: false, dcm: false}}
  - {cells: [yes, no, no], set: {dcam: false, dcm: false}}
  - {cells: [no, yes, no], set: {tem: false, dcm: false}}
  - {cells: [yes, yes, no], set: {dcm: false}}
  - {cells: [yes, yes, yes]}
