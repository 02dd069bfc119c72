title: The cosine between the mean target agent and the query's true prototype
quotes: 6
method: agmtr
headers: [Support (ALE), Unlabelled (AAD), Query (SAD)]
columns: [similarity]
rows:
  - {cells: [no, no, no], method: baseline}
  - {cells: [yes, no, no], set: {aad: false, sad: false}}
  - {cells: [yes, yes, no], set: {sad: false}}
  - {cells: [yes, yes, yes]}
