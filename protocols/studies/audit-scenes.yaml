title: How far it moves a score when support and query may come from the same scene
method: agmtr
headers: [Model, Supports]
columns: [folds, mean, gain]
rows:
  - {cells: ["{method}", from any scene]}
  - {cells: ["{method}", from other scenes than the query's], set: {test.protocol.scenes: different}}
