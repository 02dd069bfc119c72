title: The graph attention layer
quotes: 9
method: agmtr
headers: ["#", GAT]
rows:
  - {cells: [(a), no], set: {gat: false}}
  - {cells: [(b), yes]}
