title: The cost of AgMTR's components
quotes: 5
method: agmtr
headers: [Method]
columns: [mean, macs, fps]
rows:
  - {cells: [SCCAN], method: sccan}
  - {cells: [BAM], method: bam}
  - {cells: [Baseline], method: baseline}
  - {cells: [Baseline+ALE], set: {aad: false, sad: false}}
  - {cells: [Baseline+ALE+AAD], set: {sad: false}}
  - {cells: [Baseline+ALE+SAD], set: {aad: false}}
  - {cells: [Baseline+ALE+AAD (1 image)+SAD], set: {test.unlabelled: 1}}
  - {cells: [Baseline+ALE+AAD+SAD]}
