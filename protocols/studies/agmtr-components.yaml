title: AgMTR's components
quotes: 4
method: agmtr
headers: ["#", Support (ALE), Unlabelled (AAD), Query (SAD)]
columns: [mean, fb_iou, gain]
rows:
  - {cells: [(a), no, no, no], method: baseline}
  - {cells: [(b), yes, no, no], set: {aad: false, sad: false}}
  - {cells: [(c), yes, yes, no], set: {sad: false}}
  - {cells: [(d), yes, no, yes], set: {aad: false}}
  - {cells: [(e), yes, yes, yes]}
