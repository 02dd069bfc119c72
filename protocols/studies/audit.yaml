title: How far each disputed choice of protocol moves the score of one trained model
method: agmtr
headers: [Model, Choice]
grouped: true
columns: [folds, mean, gain]
rows:
  - {cells: ["{method}", the benchmark's rules]}
  - {cells: ["{method}", no small-object rule], set: {test.protocol.min_area: 1}}
  - {cells: ["{method}", class-first sampling], set: {test.protocol.sampler: class}}
  - {cells: ["{method}", scored at 400²], set: {test.protocol.score_size: 400}}
  - {cells: ["{method}", scored at 64²], set: {test.protocol.score_size: 64}}
  - {cells: ["{method}", a tenth of the episodes], episode_factor: 0.1}
  - {cells: ["{method}", five times the episodes], episode_factor: 5}
  - {cells: [AgMTR's unlabelled images, known to hold the class], method: agmtr}
  - {cells: [AgMTR's unlabelled images, from the whole split], method: agmtr, set: {test.unlabelled_source: split}}
  - {cells: [AgMTR's unlabelled images, none], method: agmtr, set: {test.unlabelled: 0}}
