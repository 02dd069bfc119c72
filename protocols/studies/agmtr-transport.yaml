title: The agents' initialisation, and optimal transport
quotes: 7
method: agmtr
headers: ["#", Initialisation, OT]
rows:
  - {cells: [(a), Random, yes], set: {agent_init: random}}
  - {cells: [(b), Random+Sup, no], set: {transport: false}}
  - {cells: [(c), Random+Sup, yes]}
